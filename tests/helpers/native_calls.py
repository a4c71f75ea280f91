"""Drawn calls of the native kernels in their checked build, on hard data.

A program is one operator with its options, shapes, dtype and vector width. It is compiled once, and
called on several inputs. Results are compared with the reference and with PyTorch. Gradients are
compared with PyTorch's, or with those of the XLA form where PyTorch has no equivalent call.
"""

import collections
import functools
import inspect
import itertools
import random

import forms
import jax
import jax.numpy as jnp
import native_support
import numpy as np
import property_draws as draws
import support
import torch_calls

import jaxkernels as jk

if torch_calls.HAS_TORCH:
    import torch_oracle

OPERATORS = [
    name
    for name in draws.FAMILIES
    if "implementation" in inspect.signature(getattr(jk, name)).parameters
]
KINDS = ("zeros", "large mean", "outliers")
# Around one, two and four vectors of 4, 8 and 16 lanes.
_COUNTS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 70)
_LONGEST = {1: (300,), 2: (24, 40), 3: (5, 7, 20)}
_SEPARABLE_FORMS = ("direct", "buffered", "permuted")
# The argument that gets the hard data.
_IMAGES = ("x", "value", "features", "masks", "scores")
# Not boxes: their gradient jumps wherever rounding moves a sample across a pixel.
_DIFFERENTIATED = ("x", "value", "features", "masks", "weight", "bias", "offset", "mask", "grid")
_DIFFERENTIATED += ("locations", "weights")


class LargeDraw(draws.Draw):
    """Sizes that cross the edges of vectors and tiles, with nothing empty and no integers."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        name, number = seed.split()
        self._suits_winograd = name in ("conv2d", "conv3d") and int(number) % 2 == 0
        super().__init__(None)
        self.batch = max(self.batch, 1)

    def int(self, low, high):
        return self._random.randint(low, high)

    def extents(self, rank, high):
        return tuple(self.int(1, longest) for longest in _LONGEST[rank])

    def count(self, *small):
        return self.pick(*_COUNTS)

    def grouped_channels(self):
        dense, depthwise = (1, self.count(), self.count()), (self.count(), 1, 1)
        narrow = self.int(2, 9), self.pick(2, 4, 8), self.pick(1, 2, 3, 4, 8)
        return self.pick(dense, dense, depthwise, narrow, (self.int(2, 4), *self.ints(2, 1, 18)))

    def steps(self, rank, high):
        # Winograd needs a stride of 1.
        return self.pick((1,) * rank, super().steps(rank, high))

    def sliding(self, rank, **options):
        if not self._suits_winograd:
            return super().sliding(rank, **options)
        kernel, sizes = (
            (*[self.pick(1, 3)] * (rank - 2), *[self.pick(3, 3, 5)] * 2),
            self.extents(rank, 5),
        )
        sizes, dilation = tuple(max(n, 2) for n in sizes), (*[1] * (rank - 2), *self.steps(2, 2))
        padding = tuple((k // 2 * gap,) * 2 for k, gap in zip(kernel, dilation, strict=True))
        return (
            sizes,
            kernel,
            sizes,
            {"stride": (1,) * rank, "padding": padding, "dilation": dilation},
        )

    def names_padding(self):
        # A name is resolved before any backend sees it, and PyTorch has other names.
        return False

    def boxes(self, count, sizes):
        rng = np.random.default_rng(self.int(0, 99))
        corners = np.sort(rng.uniform(-0.2, 1.2, (count, 2, 2)), axis=1) * sizes[::-1]
        return corners.reshape(count, 4).astype(np.float32)

    def field(self, *shape, scale=1.0):
        # Multiples of 1/256 give the same coordinates in float32 as in float64.
        values = np.round(256 * self.array(*shape, dtype="float32", scale=scale)) / 256
        return values.astype(jnp.dtype(self.pick(self.dtype, "float32")))

    def image(self, sizes, channels=None, *, integers=False):
        return super().image(sizes, channels)


def hard_data(kind, seed, like):
    """An array of that `kind`, and the same without its outliers."""
    rng, shape = np.random.default_rng(seed), like.shape
    x = rng.standard_normal(shape)
    # The sums must stay finite in float16.
    mean, outlier = (10, 100) if like.dtype == np.float16 else (1000, 1e8)
    if kind == "zeros":
        # As after a ReLU, and outside a patch.
        patch = tuple(slice(rng.integers(n // 2 + 1), n - rng.integers(n // 3 + 1)) for n in shape)
        x, whole = np.zeros(shape), x
        x[patch] = np.maximum(whole[patch], 0)
    elif kind == "large mean":
        x = mean * (1 + x / 20)
    spiked = x.copy()
    if kind == "outliers":
        spiked.flat[rng.integers(x.size, size=2)] = outlier, -outlier
    return spiked.astype(like.dtype), x.astype(like.dtype)


def _largest(arrays):
    return max(abs(support.widen(leaf)).max(initial=0) for leaf in jax.tree.leaves(arrays))


def _assert_close(actual, expected, inputs, what, dtype=None):
    """`support.assert_close`, for sums that may cancel: they lose in proportion to `inputs`."""
    assert actual.shape == expected.shape, f"{what} has shape {actual.shape}"
    flat = (np.append(support.widen(y), _largest(inputs)) for y in (actual, expected))
    support.assert_close(*flat, dtype or actual.dtype, what=what)


def assert_result(actual, expected, unspiked, x, what):
    """`unspiked` is the result without outliers, and `x` the input with and without them."""
    _assert_close(actual, expected, x[0], what)
    # An outlier must not hide an error in the outputs that it does not reach.
    apart = expected == unspiked
    _assert_close(actual[apart], expected[apart], x[1], f"{what}, away from the outliers,")


def _is_common(name, arguments):
    """Whether the call is of a kind that models make often, and that the draws seldom give."""
    if name.startswith("conv"):  # One that Winograd's algorithm takes.
        *kernel, inputs, outputs = arguments["weight"].shape
        is_wide = min(inputs, outputs // arguments["groups"]) > 8 and kernel[-1] > 1
        return is_wide and max(arguments["stride"]) == 1 and not arguments.get("precision")
    if name == "interpolate":
        is_plain = not arguments["antialias"] and arguments["coordinates"] != "asymmetric"
        return is_plain and arguments["method"] == "linear" and "size" in arguments
    return not np.any(arguments.get("fill"))


class Program:
    """The drawn program of operator `name` with that number. Even numbers are common calls."""

    def __init__(self, name, number):
        self.name, self.number = name, number
        d = LargeDraw(f"{name} {number}")
        self.arguments, self.shape = self._draw(d)
        self.image = next(name for name in _IMAGES if name in self.arguments)
        self.dtype, self.lanes = jnp.dtype(d.dtype), d.pick(*forms.TARGETS)
        self._moves_axes = self.name not in draws.WITHOUT_FORMAT
        self._is_channels_first = self._moves_axes and d.int(0, 2) == 0
        self._form = self._draw_form(d)
        self._differentiated = [k for k in _DIFFERENTIATED if self.arguments.get(k) is not None]
        self._reference = draws.reference_of(self.name)

    def _draw(self, d):
        """Channels-first, as PyTorch takes them."""
        while True:
            arguments, shape = draws.FAMILIES[self.name](d)
            is_empty = 0 in shape or np.size(arguments.get("locations", 1)) == 0
            keeps_size = self.name == "interpolate" and tuple(shape) == arguments["x"].shape
            has_kernel = arguments.get("reduction") != "max" and not keeps_size
            if (
                has_kernel
                and not is_empty
                and (self.number % 2 or _is_common(self.name, arguments))
            ):
                break
        if self.name in draws.WITHOUT_FORMAT:
            return arguments, shape
        return draws.channels_first(arguments, shape)

    def _draw_form(self, d):
        """At these sizes, the fastest algorithm would seldom be Winograd's or a buffered one."""
        if self.number % 3 == 2:
            return functools.partial(forms.native, self.lanes)
        if "conv" in self.name:
            return functools.partial(forms.winograd, self.lanes, lambda plan: True)
        return functools.partial(forms.separable, self.lanes, d.pick(*_SEPARABLE_FORMS))

    def __repr__(self):
        call = draws.Call(getattr(jk, self.name), self.arguments, self.shape, None)
        layout = "first" if self._is_channels_first else "last"
        return f"program {self.number}, {call}, run channels-{layout} at {self.lanes} lanes"

    def _call(self, implementation, arrays):
        function, arguments = getattr(jk, self.name), self.arguments | arrays
        if self._is_channels_first or not self._moves_axes:
            return jax.tree.leaves(function(**arguments, implementation=implementation))
        for name in {"x", "features", "offset", "mask", "indices"} & arguments.keys():
            arguments[name] = jax.tree.map(lambda a: jnp.moveaxis(a, 1, -1), arguments[name])
        if "weight" in arguments:
            arguments["weight"] = jnp.moveaxis(arguments["weight"], (0, 1), (-1, -2))
        arguments["data_format"] = "channels_last"
        results = function(**arguments, implementation=implementation)
        return [jnp.moveaxis(y, -1, 1) for y in jax.tree.leaves(results)]

    def _step(self, implementation, arrays, cotangent):
        """The results, and the gradient of each differentiated array."""
        if not self._differentiated:
            return self._call(implementation, arrays), {}

        def first_and_all(arrays):
            results = self._call(implementation, arrays)
            return results[0], results

        y, pull, results = jax.vjp(first_and_all, arrays, has_aux=True)
        return results, pull(cotangent.astype(y.dtype))[0]

    def _arrays(self, arguments):
        return {name: arguments[name] for name in (self.image, *self._differentiated)}

    @functools.cached_property
    def _lowered(self):
        cotangent = np.zeros(self.shape, self.dtype)
        with self._form():
            step = jax.jit(functools.partial(self._step, "native"))
            return step.lower(self._arrays(self.arguments), cotangent)

    @property
    def kernels(self):
        return native_support.kernels(self._lowered)

    @functools.cached_property
    def _native(self):
        return self._lowered.compile()

    @functools.cached_property
    def _xla(self):
        return torch_calls.quick_jit(functools.partial(self._step, "xla"))

    def _before_activation(self, arguments):
        return self._reference(**{k: v for k, v in arguments.items() if k != "activation"})

    def _cotangent(self, arguments, seed, unspiked):
        cotangent = support.random(self.shape, self.dtype, seed=seed)
        if arguments.get("activation"):
            # Within rounding of an activation's kink, either derivative is right.
            before = self._before_activation(arguments)
            width = 1e-4 * _largest(self._before_activation(unspiked))
            at_six = abs(before - 6) < width + 6 * support.TOLERANCES[self.dtype.name].rounding
            cotangent[(before != 0) & (abs(before) < width) | at_six] = 0
        return cotangent

    def check(self, kind, seed):
        """Makes one call. Returns what its gradients were compared with."""
        what = f"{self}, on {kind} {seed}: the"
        leaves, tree = jax.tree.flatten(self.arguments[self.image])
        pairs = [hard_data(kind, [self.number, seed], leaf) for leaf in leaves]
        x = [tree.unflatten(side) for side in zip(*pairs, strict=True)]
        arguments, unspiked = (self.arguments | {self.image: image} for image in x)
        arrays, cotangent = self._arrays(arguments), self._cotangent(arguments, seed, unspiked)
        results, gradients = jax.device_get(self._native(arrays, cotangent))

        expected = jax.tree.leaves(self._reference(**arguments))
        plain = jax.tree.leaves(self._reference(**unspiked)) if kind == "outliers" else expected
        for actual, *wanted in zip(results, expected, plain, strict=True):
            assert_result(actual, *wanted, x, f"{what} result")
        if kind == "zeros" and "weight" in arguments:
            is_zero = self._before_activation(arguments) == 0
            assert not results[0][is_zero].any(), f"{what} exact zeros are lost"
        if not self._differentiated:
            return "no gradient"

        oracle, found = "PyTorch", None
        if torch_calls.HAS_TORCH:
            found = torch_oracle.value_and_gradients(self.name, arguments, gradients, cotangent)
        if found:
            _assert_close(results[0], found[0], x[0], f"{what} result, against PyTorch,")
        else:
            wide = jax.tree.map(lambda a: a.astype(np.float32), (arrays, cotangent))
            oracle, found = "XLA", self._xla(*wide)
        for name, gradient in gradients.items():
            # The image's own gradient does not grow with the image.
            inputs = cotangent if name in (self.image, "bias") else x[0]
            for pair in zip(*map(jax.tree.leaves, (gradient, found[1][name])), strict=True):
                _assert_close(*pair, inputs, f"{what} gradient of {name}, against {oracle},")
        return oracle

    def run(self, calls):
        """Checks that many calls, and counts them by the oracle of their gradients."""
        kinds = itertools.islice(itertools.cycle(KINDS), calls)
        return collections.Counter(self.check(kind, seed) for seed, kind in enumerate(kinds))
