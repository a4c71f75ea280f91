"""What every test file shares: seeded inputs, tolerances, comparisons and the base class."""

import contextlib
import dataclasses
import functools
import itertools
import os
import random as stdlib_random
from typing import NamedTuple
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax._src import compiler

# For the sharding tests. It can only be set before JAX first touches a device.
with contextlib.suppress(RuntimeError):
    jax.config.update("jax_num_cpu_devices", 4)

# Above 1, multiplies the number of sampled cases.
SAMPLES = int(os.environ.get("JAXKERNELS_TEST_SAMPLES", "1"))
FLOAT_TYPES = ("float32", "float16", "bfloat16", "float64")
DATA_FORMATS = ("channels_last", "channels_first")


class Tolerance(NamedTuple):
    rounding: float  # Half a unit in the last place, relative to each element.
    summing: float  # What the sums before that rounding may lose, relative to the largest element.


# The narrow types get float32's allowance for sums, since they must be rounded only once.
TOLERANCES = {
    "float16": Tolerance(2.0**-11, 1e-5),
    "bfloat16": Tolerance(2.0**-8, 1e-5),
    "float32": Tolerance(2.0**-24, 1e-5),
    "float64": Tolerance(2.0**-53, 1e-13),
}

_STEP = 1e-7
# What rounding in float64 leaves of a difference over `_STEP`.
_DIFFERENCE_ERROR = 1e-7


@dataclasses.dataclass
class Wrapper:
    """Stands for an array in `jax.numpy` as `nnx.Param` does."""

    value: np.ndarray

    def __jax_array__(self):
        return jnp.asarray(self.value)


def random(shape, dtype="float32", *, seed=0, scale=1.0):
    """A NumPy array of normal floats, or of integers from the type's whole range."""
    rng, dtype = np.random.default_rng([seed, *shape]), jnp.dtype(dtype)
    if jnp.issubdtype(dtype, jnp.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(scale * rng.standard_normal(shape)).astype(dtype)


def row(values, dtype="float32", rank=1):
    """`values` along the last spatial axis of one channels-last image with one channel."""
    return np.asarray(values).astype(jnp.dtype(dtype)).reshape((1,) * rank + (-1, 1))


def image_in(data_format, x):
    """A channels-last image, offset or mask, moved to `data_format`."""
    return np.moveaxis(x, -1, 1) if data_format == "channels_first" else x


def weight_in(data_format, weight):
    return np.moveaxis(weight, (-1, -2), (0, 1)) if data_format == "channels_first" else weight


def widen(x):
    return np.asarray(x).astype(np.float64)


def assert_close(actual, expected, dtype=None, *, what=""):
    """Equal shapes, NaNs and infinities, and the rest within the tolerance of `actual`'s type."""
    tolerance = TOLERANCES.get(jnp.dtype(dtype or actual.dtype).name, Tolerance(0, 0))
    actual, expected = widen(actual), widen(expected)
    assert actual.shape == expected.shape, f"{what} has shape {actual.shape}, not {expected.shape}"
    largest = abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(
        actual, expected, tolerance.rounding, tolerance.summing * largest, err_msg=what
    )


def value_and_gradients(function, arrays, cotangent):
    """`function(**arrays)` and the gradient of each array, from one compilation."""

    @jax.jit
    def run(arrays, cotangent):
        y, pull = jax.vjp(lambda arrays: function(**arrays), arrays)
        return y, pull(cotangent.astype(y.dtype))[0]

    return run(arrays, cotangent)


def directional_derivative(reference, arrays, directions):
    """The central difference of `reference(**arrays)` in float64, along a dict of directions."""

    def moved(step):
        changed = {name: widen(arrays[name]) + step * widen(d) for name, d in directions.items()}
        return reference(**{name: widen(array) for name, array in arrays.items()} | changed)

    return (moved(_STEP) - moved(-_STEP)) / (2 * _STEP)


def assert_gradients(gradients, reference, arrays, cotangent):
    """Compares each gradient with differences of the reference along random directions."""
    for name, gradient in gradients.items():
        chex.assert_shape(gradient, np.shape(arrays[name]))
        chex.assert_type(gradient, arrays[name].dtype)
        assert np.isfinite(widen(gradient)).all(), f"the gradient of {name} is not finite"
        # An error of e in every element moves a product with a normal direction by about e * norm.
        error = max(TOLERANCES[gradient.dtype.name].rounding, *TOLERANCES[cotangent.dtype.name])
        allowed = (4 * error + _DIFFERENCE_ERROR) * np.linalg.norm(widen(gradient)) + 1e-6
        for seed in (101, 102, 103):
            direction = random(gradient.shape, "float64", seed=seed)
            change = directional_derivative(reference, arrays, {name: direction})
            np.testing.assert_allclose(
                np.vdot(widen(gradient), direction),
                np.vdot(widen(cotangent), change),
                rtol=0,
                atol=allowed,
                err_msg=f"the gradient of {name}",
            )


def sampled(count, **options):
    """Runs a test on `count` seeded choices from `options`, picked to cover the most pairs.

    Every value is used at least once.
    """
    rng = stdlib_random.Random(0)
    covered, cases = set(), []

    def features(picks):
        return {*enumerate(picks), *itertools.combinations(enumerate(picks), 2)}

    def novelty(picks):
        return len(set(enumerate(picks)) - covered), len(features(picks) - covered)

    def draw(position, values):
        unused = [i for i in range(len(values)) if (position, i) not in covered]
        return rng.choice(unused or range(len(values)))

    if count < max(map(len, options.values())):
        raise ValueError(f"{count} cases cannot use every value of {options}")
    for _ in range(count * SAMPLES):
        draws = [list(itertools.starmap(draw, enumerate(options.values()))) for _ in range(20)]
        picks = max(draws, key=novelty)
        covered |= features(picks)
        cases.append({n: values[i] for (n, values), i in zip(options.items(), picks, strict=True)})
    return parameterized.parameters(cases)


def _quick_options(*args, _plain=compiler.get_compile_options, **kwargs):
    """XLA's older emitters for CPU take half the time. On JAX 0.12, the option has no effect."""
    options = _plain(*args, **kwargs)
    options.env_option_overrides = [
        *options.env_option_overrides,
        ("xla_cpu_use_fusion_emitters", False),
    ]
    return options


class TestCase(chex.TestCase):
    """Runs under strict dtype and rank promotion, as some callers do."""

    # In a suite that forces one form on all its tests, its name in `forms`.
    form = "automatic"

    def setUp(self):
        super().setUp()
        self.enter_context(jax.numpy_dtype_promotion("strict"))
        self.enter_context(jax.numpy_rank_promotion("raise"))
        # This form is for a GPU or TPU. The suites of the form "cpu" check a CPU's optimised code.
        if self.form == "portable" and jax.default_backend() == "cpu":
            self.compile_quickly()

    def configure(self, flag, value):
        """Sets one of JAX's flags, in every thread, for the rest of the test."""
        self.addCleanup(jax.config.update, flag, jax.config.values[flag])
        jax.config.update(flag, value)

    def compile_quickly(self):
        """For tests of tracing and of kernels' logic, which XLA's code generation cannot change."""
        self.configure("jax_disable_most_optimizations", True)
        if jax.__version_info__ < (0, 11):
            self.enter_context(mock.patch.object(compiler, "get_compile_options", _quick_options))

    def enable(self, *dtypes):
        """Turns on 64-bit types for the rest of the test, if one of `dtypes` needs them."""
        if any(jnp.dtype(dtype).itemsize == 8 for dtype in dtypes):
            if jax.default_backend() == "tpu":
                self.skipTest("A TPU has no 64-bit types.")
            self.enter_context(jax.enable_x64(True))

    def assert_matches(self, function, reference, arrays, *, gradients=True):
        """Checks the type, the value and every gradient of `function(**arrays)`."""
        expected, dtype = reference(**arrays), arrays["x"].dtype
        if gradients:
            cotangent = random(expected.shape, dtype, seed=100)
            actual, found = value_and_gradients(function, arrays, cotangent)
        else:
            actual = function(**arrays)
        self.assertEqual(actual.dtype, dtype)
        assert_close(actual, expected)
        if gradients:
            assert_gradients(found, reference, arrays, cotangent)

    def assert_refused(self, error, pattern, functions, *args, **kwargs):
        """Each of `functions` raises `error`, with a message that matches `pattern`."""
        for function in functions:
            with self.assertRaisesRegex(error, pattern):
                function(*args, **kwargs)

    def assert_traced_once(self, function, *spellings):
        """`function(**spelling)` reuses one trace of the inner jit for every spelling."""

        def inner_trace(spelling):
            *_, call = jax.make_jaxpr(functools.partial(function, **spelling))().eqns
            return call.params["jaxpr"]

        traces = [inner_trace(spelling) for spelling in spellings]
        for trace, spelling in zip(traces, spellings, strict=True):
            self.assertIs(trace, traces[0], f"traced again for {spelling}")
