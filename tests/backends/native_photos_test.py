"""The resizing kernels that take sizes and taps as parameters, so that photos share them."""

import functools
from unittest import mock

import forms
import jax
import native_support
import numpy as np
import pytest
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels._src.native import compiler, target

_SIZE = 40, 48


def _photo(height, width, channels, dtype):
    pixels = np.random.default_rng(height).integers(256, size=(height, width, channels))
    return pixels.astype(dtype)


def _pillow(x, resample):
    image = pytest.importorskip("PIL.Image")
    planes = [
        image.fromarray(plane).resize(_SIZE[::-1], resample) for plane in x.transpose(2, 0, 1)
    ]
    return np.stack(planes, -1)


class PhotoTest(support.TestCase):
    @parameterized.parameters(
        ("pillow", np.uint8, 3),
        ("pillow", np.uint8, 0),
        ("pillow", np.float32, 3),
        ("interpolate", np.uint8, "linear"),
        ("interpolate", np.float32, "lanczos"),
    )
    @absltest.skipUnless(target.is_tested(), "Here, None does not choose the native kernels.")
    def test_a_new_size_compiles_no_kernel(self, library, dtype, method):
        if library == "pillow":
            resize = functools.partial(jk.compat.pillow.resize, size=_SIZE[::-1], resample=method)
            oracle = functools.partial(_pillow, resample=method)
        else:
            options = {"size": _SIZE, "method": method, "antialias": True}
            resize = functools.partial(jk.interpolate, **options)
            oracle = functools.partial(jk.reference.interpolate, **options)
        first, *others = (_photo(*size, 3, dtype) for size in [(130, 601), (97, 811), (203, 1000)])
        self.assertLen(native_support.kernels_of(resize, first), 1)
        with mock.patch.object(compiler, "object_code", side_effect=AssertionError):
            jax.jit(resize).lower(others[0])
            y = resize(others[1])
        if (library, dtype) == ("interpolate", np.uint8):
            self.assertLess(abs(np.float32(y) - oracle(others[1].astype(np.float32))).max(), 0.501)
        else:
            support.assert_close(y, oracle(others[1]))

    @parameterized.parameters(
        (16, "permuted", 3, (131, 75), "cubic"),
        (8, "permuted", 1, (19, 163), "lanczos"),
        (4, "buffered", 2, (300, 17), "linear"),
        (8, "direct", 4, (55, 101), "area"),
    )
    def test_value_and_gradient(self, lanes, form, channels, size, method):
        x = support.random((2, *size, channels))
        x[0, 5, 7, 0], x[1, -1, -1, -1] = np.nan, np.inf
        options = {"size": _SIZE, "method": method, "antialias": method != "area"}
        resize = functools.partial(jk.interpolate, **options)
        cotangent = support.random((2, *_SIZE, channels), seed=1)
        with forms.separable(lanes, form):
            y, pullback = jax.vjp(resize, x)
            (gradient,) = pullback(cotangent)
        support.assert_close(y, jk.reference.interpolate(x, **options))
        # The gradient is the transpose, so the two products are equal for any image.
        other = support.random(x.shape, seed=2).astype(np.float64)
        expected = np.vdot(jk.reference.interpolate(other, **options), cotangent)
        self.assertAlmostEqual(np.vdot(other, gradient), expected, delta=1e-3)


if __name__ == "__main__":
    absltest.main()
