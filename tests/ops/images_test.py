"""What preprocessing needs: integer images, Lanczos and area, a fill value, and exact warps."""

import functools

import detection_cases as cases
import forms
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_RESIZES = (jk.interpolate, jk.reference.interpolate)
_SAMPLERS = (jk.grid_sample, jk.reference.grid_sample)
_GRID = support.random((2, 6, 5, 2))


def _assert_rounded(actual, exact, dtype="uint8"):
    """`actual` is the nearest integer, except where float32 cannot tell which that is."""
    assert actual.dtype == dtype
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    allowed = 0.5 + 1e-3 * (high - low) / 255
    np.testing.assert_allclose(actual, exact.clip(low, high), rtol=0, atol=allowed)


class InterpolateTest(support.TestCase):
    def test_linear_doubling_of_bytes(self):
        for resize in _RESIZES:
            y = resize(support.row([0, 100], "uint8"), scale=(2,), method="linear")
            self.assertEqual(y.ravel().tolist(), [0, 25, 75, 100])

    @parameterized.parameters("linear", "cubic", "lanczos", "area")
    def test_bytes_are_rounded_and_clipped_once(self, method):
        x, options = cases.picture((1, 9, 14, 3)), {"size": (13, 6), "method": method}
        exact = jk.reference.interpolate(support.widen(x), **options)
        _assert_rounded(jk.interpolate(x, **options), exact)
        _assert_rounded(jk.reference.interpolate(x, **options).astype(np.uint8), exact)

    @parameterized.product(dtype=("int8", "int16", "uint16"), form=("portable", "native"))
    def test_other_narrow_integers_are_filtered_too(self, dtype, form):
        x, options = support.random((1, 9, 14, 3), dtype), {"size": (13, 6), "method": "cubic"}
        exact = jk.reference.interpolate(support.widen(x), **options)
        with forms.use(form):
            _assert_rounded(jk.interpolate(x, **options), exact, dtype)
        _assert_rounded(jk.reference.interpolate(x, **options).astype(dtype), exact, dtype)

    @parameterized.parameters("automatic", "portable", "tpu_banded")
    def test_nearest_takes_bool(self, form):
        x = support.random((2, 9, 14, 3)) > 0
        with forms.use(form):
            y = jk.interpolate(x, (13, 6), method="nearest")
        expected = jk.reference.interpolate(x, (13, 6), method="nearest")
        np.testing.assert_array_equal(y, expected != 0, strict=True)
        self.assert_refused(TypeError, "bool.*only nearest", _RESIZES, x, (3, 3), method="linear")

    def test_antialiased_cubic_is_pillows(self):
        x = cases.picture((9, 14)).astype(np.float32)[..., None]
        for resize in _RESIZES:
            y = resize(x, (12, 5), method="cubic", antialias=True)
            support.assert_close(y[..., 0], cases.golden("pillow_floats")[3], "float32")

    def test_antialiased_lanczos_is_pillows(self):
        x = cases.picture((9, 14)).astype(np.float32)[..., None]
        for resize in _RESIZES:
            y = resize(x, (12, 5), method="lanczos", antialias=True)
            support.assert_close(y[..., 0], cases.golden("pillow_floats")[1], "float32")

    def test_area_is_the_mean_of_a_finer_image(self):
        x = support.random((1, 7, 3, 2))
        finer = support.widen(x).repeat(3, axis=1).repeat(8, axis=2)
        expected = finer.reshape(1, 3, 7, 8, 3, 2).mean(axis=(2, 4))
        for resize in _RESIZES:
            support.assert_close(resize(x, (3, 8), method="area"), expected, "float32")

    @parameterized.parameters(
        {"method": "area", "scale": (0.3, 2.718)},
        {"method": "area", "size": (1, 5), "antialias": True},
        {"method": "lanczos", "size": (4, 9), "coordinates": "align_corners"},
    )
    def test_values_and_gradients(self, **options):
        functions = (functools.partial(resize, **options) for resize in _RESIZES)
        self.assert_matches(*functions, {"x": support.random((1, 11, 5, 2))})

    @parameterized.parameters(
        {"method": "area", "size": (4, 12)},
        {"method": "lanczos", "size": (22, 3)},
        {"method": "lanczos", "size": (3, 5), "antialias": True},
    )
    def test_as_on_a_very_long_axis(self, **options):
        x = support.random((1, 11, 5, 2))
        with forms.computed_taps():
            support.assert_close(*(resize(x, **options) for resize in _RESIZES))

    def test_area_refuses_other_coordinates(self):
        options = {"method": "area", "coordinates": "align_corners"}
        self.assert_refused(ValueError, "half_pixel", _RESIZES, np.ones((4, 1)), (2,), **options)


class GridSampleTest(support.TestCase):
    @parameterized.parameters(("int8", -7), ("int16", -1024), ("uint16", 0))
    def test_other_narrow_integers_are_filtered_too(self, dtype, fill):
        x, options = support.random((2, 5, 4, 3), dtype), {"method": "cubic", "fill": fill}
        exact = jk.reference.grid_sample(support.widen(x), _GRID, **options)
        _assert_rounded(jk.grid_sample(x, _GRID, **options), exact, dtype)

    @parameterized.parameters(0, False, True)
    def test_nearest_takes_bool(self, fill):
        x = support.random((2, 5, 4, 3)) > 0
        y, expected = (sample(x, _GRID, method="nearest", fill=fill) for sample in _SAMPLERS)
        np.testing.assert_array_equal(y, expected != 0, strict=True)

    @parameterized.parameters(
        *(("float32", method, 3, np.nan) for method in ("nearest", "linear")),
        *((dtype, "nearest", fill, fill) for dtype in ("bool", "int32") for fill in (0, 1)),
        *(("int16", "linear", fill, fill) for fill in (0, -5)),
    )
    def test_a_nan_point_reads_the_fill_only_in_a_type_without_nan(self, dtype, method, fill, y):
        x, grid = np.full((1, 3, 3, 1), 9, dtype), np.float32([[[[np.nan, 0], [0, 0]]]])
        for sample in _SAMPLERS:
            found = sample(x, grid, method=method, fill=fill).ravel()
            np.testing.assert_array_equal(found, [y, x.max()])

    @parameterized.parameters(("linear", 0), ("cubic", (124, 116, 104)))
    def test_bytes_are_rounded_and_clipped_once(self, method, fill):
        x, options = cases.picture((2, 5, 4, 3)), {"method": method, "fill": fill}
        exact = jk.reference.grid_sample(support.widen(x), _GRID, **options)
        _assert_rounded(jk.grid_sample(x, _GRID, **options), exact)

    @parameterized.parameters(
        ("uint8", 255, "channels_last"),
        ("int16", 0, "channels_last"),
        ("int32", -100, "channels_first"),
        ("uint64", 2**64 - 1, "channels_last"),
    )
    def test_nearest_copies_every_bit_of_a_label(self, dtype, fill, data_format):
        self.enable(dtype)
        labels = support.image_in(data_format, support.random((2, 5, 4, 3), dtype))
        options = {"method": "nearest", "data_format": data_format}
        places = np.arange(labels.size, dtype=np.float32).reshape(labels.shape)
        sources = jk.reference.grid_sample(places, _GRID, fill=-1, **options).astype(int)
        expected = np.append(labels, np.array(fill, dtype))[sources]
        y = jk.grid_sample(labels, _GRID, fill=fill, **options)
        np.testing.assert_array_equal(y, expected, strict=True)

    @parameterized.parameters(("linear", False, 2), ("cubic", True, 2), ("nearest", False, 3))
    def test_fill_is_a_border_of_that_value(self, method, align_corners, rank):
        x, fill = support.random((1, *(4,) * rank, 2)), np.float32([3, -0.5])
        arrays = {"x": x, "grid": support.random((1, *(4,) * rank, rank)), "fill": fill}
        options = {"method": method, "align_corners": align_corners}
        ours, reference = (functools.partial(sample, **options) for sample in _SAMPLERS)
        self.assert_matches(ours, reference, arrays)
        shifted = reference(support.widen(x) - fill, arrays["grid"]) + fill
        support.assert_close(reference(**arrays), shifted)

    @parameterized.parameters("linear", "cubic")
    def test_fill_is_exact_outside_and_absent_inside(self, method):
        x = support.random((1, 8, 8, 1))
        grid = np.float32([[[[0.13, -0.21], [1.9, 0.37], [1e20, 0], [0.3, -np.inf]]]])
        plain = jk.grid_sample(x, grid, method=method)
        for fill in (1e30, np.nan, -np.inf):
            y = jk.grid_sample(x, grid, method=method, fill=fill)
            np.testing.assert_array_equal(y.ravel(), np.float32([plain[0, 0, 0, 0], *[fill] * 3]))

    @parameterized.product(dtype=("bfloat16", "float16"), method=("nearest", "linear", "cubic"))
    def test_gradients_with_a_fill_are_rounded_once(self, dtype, method):
        # The image is close to the fill, so their shares of the grid's gradient nearly cancel.
        x = (100 + support.random((1, 3, 3, 2))).astype(jnp.dtype(dtype))
        grid = support.random((1, 60, 60, 2), dtype)
        arrays = {"x": x, "grid": grid, "fill": np.full(2, 100, x.dtype)}
        cotangent = abs(support.random((1, 60, 60, 2), dtype, seed=1))
        sample = functools.partial(jk.grid_sample, method=method)
        _, gradients = support.value_and_gradients(sample, arrays, cotangent)
        wide = jax.tree.map(np.float32, (arrays, cotangent))
        jax.tree.map(support.assert_close, gradients, support.value_and_gradients(sample, *wide)[1])

    def test_a_fill_of_zero_costs_nothing(self):
        sample = functools.partial(jk.grid_sample, support.random((2, 3, 3, 2)), _GRID)
        self.assert_traced_once(sample, {}, {"fill": 0.0}, {"fill": [0, 0]})

    @parameterized.parameters(
        (TypeError, "only nearest", "int32", {}),
        (ValueError, "fit x's type", "uint8", {"fill": -1}),
        (ValueError, "must be whole", "uint8", {"fill": 0.5}),
        (ValueError, "each of x's 2 channels", "float32", {"fill": (1, 2, 3)}),
        (ValueError, "boundary='zeros'", "float32", {"fill": 1, "boundary": "border"}),
    )
    def test_refusals(self, error, pattern, dtype, options):
        self.assert_refused(
            error, pattern, _SAMPLERS, np.ones((2, 3, 3, 2), dtype), _GRID, **options
        )


class GridsTest(support.TestCase):
    def test_a_bfloat16_identity_returns_the_image_through_a_float32_grid(self):
        x, theta = support.row(np.arange(1024) % 2, rank=2), jnp.eye(2, 3, dtype="bfloat16")[None]
        np.testing.assert_array_equal(jk.grid_sample(x, jk.affine_grid(theta, (1, 1024))), x)
        self.assertEqual(jk.affine_grid(theta, (1, 4), dtype=jnp.bfloat16).dtype, jnp.bfloat16)
        torch, x = jk.compat.torch, x.reshape(1, 1, 1, -1).astype(jnp.bfloat16)
        y = torch.grid_sample(x, torch.affine_grid(theta, x.shape))
        self.assertEqual(y.dtype, x.dtype)
        np.testing.assert_allclose(support.widen(y), support.widen(x), atol=1e-3)

    def test_the_horizon_does_not_hide_a_nan(self):
        matrix = np.float32([[np.nan, 0, 0], [0, 1, 0], [0, 0, 0]])
        for make in (jk.perspective_grid, jk.reference.perspective_grid):
            np.testing.assert_array_equal(make(matrix, (1, 1)).ravel(), [np.nan, np.inf])

    def test_a_homography_sends_the_corners_where_it_was_solved_to(self):
        # Solved by hand for the trapezium below, up to a factor.
        matrix = -3 * np.float32([[2, 0, 0], [0, 3, 1], [0, 1, 3]])
        corners = [[[-1, -1], [1, -1]], [[-0.5, 1], [0.5, 1]]]
        for make in (jk.perspective_grid, jk.reference.perspective_grid):
            support.assert_close(make(matrix, (2, 2), align_corners=True), corners, "float32")

    def test_the_horizon_reads_the_fill(self):
        matrix, x = np.float32([[[1, 0, 0], [0, 1, 0], [1, 0, 0]]]), np.ones((1, 3, 3, 1), "f4")

        def warp(matrix):
            return jk.grid_sample(x, jk.perspective_grid(matrix, (1, 3)), fill=7)[0, 0, 1, 0]

        y, gradient = jax.value_and_grad(warp)(matrix)
        self.assertEqual(y, 7)
        np.testing.assert_array_equal(gradient, 0)


if __name__ == "__main__":
    absltest.main()
