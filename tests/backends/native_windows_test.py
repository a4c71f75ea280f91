"""The native pools and resizes, in their checked build, at each vector width."""

import functools
import itertools

import forms
import jax
import native_support
import numpy as np
import pytest
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_FORMS = ("direct", "buffered", "permuted")
# The spatial extents, and the call. Each case meets every form.
_WINDOWS = {
    "3x3 stride 2": ((21, 43), {"window": (3, 3), "stride": 2, "padding": 1}),
    "2x2 with ceil_mode": ((9, 37), {"window": (2, 2), "stride": 2, "ceil_mode": True}),
    "large window": ((20, 23), {"window": (13, 19), "stride": 1, "padding": (6, 9)}),
    "empty windows": ((7, 19), {"window": (2, 2), "stride": 1, "padding": 4, "dilation": 3}),
    "gaps and cropping": ((14, 70), {"window": (2, 3), "stride": (3, 4), "padding": (-1, -2)}),
    "signal": ((333,), {"window": (21,), "stride": 3, "padding": 5}),
    "volume": ((5, 6, 35), {"window": (2, 3, 2), "stride": (2, 1, 2), "padding": 1}),
}
_SIZES = {"shrinks": ((23, 50), (7, 19)), "grows": ((5, 11), (8, 27)), "one": ((31, 40), (1, 1))}
_RESIZES = {
    "nearest up": ((7, 13), (14, 39), {"method": "nearest"}),
    "nearest down": ((20, 70), (7, 23), {"method": "nearest"}),
    "linear up": ((6, 21), (12, 42), {"method": "linear"}),
    "corners": ((9, 30), (17, 59), {"method": "linear", "coordinates": "align_corners"}),
    "cubic": ((11, 40), (8, 53), {"method": "cubic"}),
    "antialias": ((60, 190), (9, 31), {"method": "cubic", "antialias": True}),
    "area": ((23, 50), (7, 19), {"method": "area"}),
    "signal": ((200,), (477,), {"method": "linear"}),
    "volume": ((4, 5, 18), (7, 3, 36), {"method": "linear"}),
}


def _variants(cases):
    """Each case in each form, with the other choices taken in turn."""
    channels = {"direct": (37, 3, 16, 1), "buffered": (1, 19, 3, 70), "permuted": (1, 3, 2, 3)}
    lanes, types = (16, 8, 4, 16, 8), ("float32", "bfloat16", "float32", "float16")
    return parameterized.named_parameters(
        (
            f" {name} {form}",
            cases[name],
            functools.partial(forms.separable, lanes[i % 5], form),
            channels[form][i // 3 % 4],
            types[(i + i // 4) % 4],
            support.DATA_FORMATS[i % 7 == 2],
        )
        for i, (name, form) in enumerate(itertools.product(cases, _FORMS))
    )


def _image(sizes, channels, dtype, data_format):
    """With ties, a large mean in one image, and values that are not finite in the other."""
    x = np.round(2 * support.random((2, *sizes, channels)))
    x[0] += 100
    x[1].flat[5::97] = np.resize([np.nan, np.inf, -np.inf], x[1].flat[5::97].size)
    return support.image_in(data_format, x.astype(jax.numpy.dtype(dtype)))


class _Case(support.TestCase):
    def check(self, name, x, form, **options):
        """The result against the reference, and the gradient against XLA's."""
        function, expected = (
            functools.partial(getattr(m, name), **options) for m in (jk, jk.reference)
        )
        with np.errstate(invalid="ignore"):
            expected = expected(x)
        cotangent = support.random(expected.shape, x.dtype, seed=1)
        with form():
            y, gradients, kernels = native_support.run_with_gradients(function, {"x": x}, cotangent)
            alone = function(x)
        self.assertLen(kernels, 2)
        support.assert_close(y, expected)
        np.testing.assert_array_equal(support.widen(alone), support.widen(y))
        with forms.cpu():
            wide = {"x": x.astype(np.float32)}
            on_xla = native_support.run_with_gradients(function, wide, cotangent)
        support.assert_close(gradients["x"], on_xla[1]["x"])


class PoolTest(_Case):
    @_variants(_WINDOWS)
    def test_maximum(self, case, form, channels, dtype, data_format):
        x, options = _image(case[0], channels, dtype, data_format), case[1]
        self.check("max_pool", x, form, **options, data_format=data_format)
        with form():
            _, indices = jk.max_pool_with_indices(x, **options, data_format=data_format)
        _, expected = jk.reference.max_pool_with_indices(x, **options, data_format=data_format)
        np.testing.assert_array_equal(indices, expected)

    @_variants(_WINDOWS)
    def test_average(self, case, form, channels, dtype, data_format):
        x = _image(case[0], channels, dtype, data_format)
        divisor = "valid" if channels % 2 else "padded"
        self.check("avg_pool", x, form, **case[1], divisor=divisor, data_format=data_format)

    @_variants(_SIZES)
    def test_adaptive(self, case, form, channels, dtype, data_format):
        x = _image(case[0], channels, dtype, data_format)
        for name in ("adaptive_max_pool", "adaptive_avg_pool"):
            self.check(name, x, form, size=case[1], data_format=data_format)

    @parameterized.parameters(
        (16, (13, 19), "float32"),
        (8, (7, 7), "bfloat16"),
        (4, (5, 3, 17), "float16"),
        (8, (3,), "float32"),
    )
    def test_global_pools_of_planes(self, lanes, sizes, dtype):
        x, form = _image(sizes, 5, dtype, "channels_first"), functools.partial(forms.native, lanes)
        for name in ("global_max_pool", "global_avg_pool"):
            self.check(name, x, form, rank=len(sizes), data_format="channels_first")

    @parameterized.parameters(
        (16, 1, "float32", False), (8, 64, "bfloat16", False), (4, 7, "float16", True)
    )
    def test_unpool_keeps_the_last_of_equal_indices(self, lanes, channels, dtype, channels_first):
        data_format = support.DATA_FORMATS[channels_first]
        x = support.image_in(data_format, support.random((1, 9, 13, channels), dtype))
        indices = np.random.default_rng(0).integers(-1, 77, x.shape, np.int32)
        form = functools.partial(forms.native, lanes)
        self.check("max_unpool", x, form, indices=indices, size=(7, 11), data_format=data_format)

    def test_unpool_drops_traced_indices_that_are_outside(self):
        x, indices = support.row([1, 2, 3, 4]), support.row([-(2**31), 2, 3, 2**31 - 1], "int32")
        with forms.native():
            y = jax.jit(functools.partial(jk.max_unpool, size=(3,)))(x, indices)
        np.testing.assert_array_equal(y.ravel(), [0, 0, 2])

    @parameterized.parameters(1, 3, 40)
    def test_agrees_with_pytorch(self, channels):
        torch = pytest.importorskip("torch")
        x = np.maximum(support.random((2, channels, 45, 51)), 0)
        options = {"window": (3, 3), "stride": 2, "padding": 1, "data_format": "channels_first"}
        cotangent = support.random((2, channels, 23, 26), seed=1)
        for name in ("max_pool", "avg_pool"):
            pool = functools.partial(getattr(jk, name), **options)
            with forms.native():
                y, gradients, _ = native_support.run_with_gradients(pool, {"x": x}, cotangent)
            tensor = torch.tensor(x, requires_grad=True)
            expected = getattr(torch.nn.functional, f"{name}2d")(tensor, 3, 2, 1)
            expected.backward(torch.tensor(cotangent))
            support.assert_close(y, expected.detach())
            support.assert_close(gradients["x"], tensor.grad)


class ResizeTest(_Case):
    @_variants(_RESIZES)
    def test_values_and_gradient(self, case, form, channels, dtype, data_format):
        sizes, size, options = case
        x = _image(sizes, channels, dtype, data_format)
        self.check("interpolate", x, form, size=size, **options, data_format=data_format)


class ChoiceTest(support.TestCase):
    @parameterized.parameters(
        ((1, 64, 64, 64), (3, 3), "direct"),
        ((1, 64, 64, 64), (9, 9), "buffered"),
        ((1, 256, 256, 1), (3, 3), "permuted"),
    )
    def test_each_form_is_chosen_where_it_is_fastest(self, shape, window, form):
        pool = functools.partial(jk.max_pool, window=window, stride=2)
        with forms.native():
            kernels = native_support.kernels_of(pool, jax.ShapeDtypeStruct(shape, np.float32))
        self.assertEqual(kernels, [f"max_pool {form}"])

    @parameterized.parameters(
        ((1, 8, 1), "int32", "take no int32"), ((1, 2**21, 1), "float32", "too many taps")
    )
    def test_refusals(self, shape, dtype, message):
        pool = functools.partial(jk.max_pool, window=(2,), stride=2, implementation="native")
        with self.assertRaisesRegex(NotImplementedError, message):
            jax.eval_shape(pool, jax.ShapeDtypeStruct(shape, dtype))


if __name__ == "__main__":
    absltest.main()
