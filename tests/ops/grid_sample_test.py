"""`grid_sample` and `affine_grid`. `golden_test` ties them to PyTorch."""

import functools

import forms
import jax
import numpy as np
import sampling_support
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_BOTH = (jk.grid_sample, jk.reference.grid_sample)
_BOTH_AFFINE = (jk.affine_grid, jk.reference.affine_grid)
_METHODS = ("nearest", "linear", "cubic")
_BOUNDARIES = ("zeros", "border", "reflection")


def _inputs(size=(4, 5), dtypes=("float32", "float32"), data_format="channels_last", batch=2):
    grid = support.random((batch, *[1] * (len(size) - 1), 7, len(size)), dtypes[1])
    if grid.dtype.itemsize == 2:
        # Odd multiples of 1/128 miss the kinks, where a central difference is no derivative.
        grid = ((np.floor(support.widen(grid).clip(-1.9, 1.9) * 64) + 0.5) / 64).astype(grid.dtype)
    x = support.random((batch, *size, 3), dtypes[0])
    return {"x": support.image_in(data_format, x), "grid": grid}


def _along_x(values, coordinates, **options):
    """Samples of a one-row image by the kernel and the reference, and the kernel's gradients."""
    grid = np.float32([[[[x, 0] for x in coordinates]]])
    arrays = {"x": support.row(values, rank=2), "grid": grid}
    cotangent = np.ones((1, 1, len(coordinates), 1), np.float32)
    sample = functools.partial(jk.grid_sample, **options)
    y, gradients = support.value_and_gradients(sample, arrays, cotangent)
    support.assert_close(y, jk.reference.grid_sample(**arrays, **options))
    return y.ravel(), gradients["x"].ravel(), gradients["grid"][0, 0]


class GridSampleTest(sampling_support.TestCase):
    @support.sampled(
        10,
        size=[(4, 5), (1, 3), (3, 2, 4)],
        method=_METHODS,
        boundary=_BOUNDARIES,
        align_corners=[False, True],
        dtypes=sampling_support.TYPES,
        data_format=support.DATA_FORMATS,
        form=forms.BLOCKED,
    )
    def test_values_and_gradients(self, size, dtypes, form, **options):
        self.enable(*dtypes)
        self.check(_BOTH, _inputs(size, dtypes, options["data_format"]), form, **options)

    def test_a_cubic_volume(self):
        self.check(_BOTH, _inputs((3, 2, 4)), method="cubic", boundary="reflection")

    def test_nearest_rounds_halves_to_even(self):
        halves = [-0.75, -0.25, 0.25, 0.75]
        y, *_ = _along_x([1, 2, 3, 4, 5], halves, method="nearest", align_corners=True)
        support.assert_close(y, [1, 3, 3, 5])

    @parameterized.parameters(
        ("nearest", "zeros"), ("linear", "reflection"), ("linear", "border"), ("cubic", "border")
    )
    def test_wild_coordinates(self, method, boundary):
        wild = np.array(sampling_support.WILD)
        y, d_x, d_grid = _along_x([10, 20, 40], wild, method=method, boundary=boundary)
        left, right = ((side & (boundary == "border")) * 1.0 for side in (wild < 0, wild > 0))
        support.assert_close(y, np.where(np.isnan(wild), np.nan, 10 * left + 40 * right))
        support.assert_close(d_x, [left.sum(), 0, right.sum()])
        np.testing.assert_array_equal(d_grid[:, 0], 0)
        np.testing.assert_array_equal(d_grid[0], 0)

    def test_a_non_finite_pixel_reaches_only_samples_beside_it(self):
        y, _, d_grid = _along_x([np.nan, 20, 40, np.inf], [-5, -0.5, -0.25, 5])
        support.assert_close(y, [0, np.nan, 20, 0])
        np.testing.assert_array_equal(d_grid[::3], 0)

    def test_finite_input_makes_no_nan(self):
        arrays = _inputs((1, 3))
        arrays["grid"][0, 0, :2] = [[3e38, -3e38], [0.3, 1e20]]
        with jax.debug_nans(True), jax.disable_jit(), forms.portable():
            self.check(_BOTH, arrays, boundary="reflection", align_corners=True)

    def test_an_empty_batch(self):
        self.check(_BOTH, _inputs(batch=0))

    def test_second_derivatives_over_blocks(self):
        with forms.use("tiny_blocks"):
            self.assert_second_derivatives(*_BOTH, _inputs())

    def test_refusals(self):
        for error, pattern, changes in (
            (ValueError, "method must be one of.*'bilinear'", {"method": "bilinear"}),
            (ValueError, "boundary must be one of.*'wrap'", {"boundary": "wrap"}),
            (TypeError, "align_corners must be True or False", {"align_corners": None}),
            (TypeError, "x has type int32", {"x": np.zeros((2, 4, 5, 3), np.int32)}),
            (TypeError, "grid must be a JAX or NumPy array", {"grid": [[0.0, 0.0]]}),
            (ValueError, r"grid has shape \(2, 2, 4, 5\)", {"grid": np.zeros((2, 2, 4, 5))}),
            (ValueError, r"grid has shape \(2, 4, 1\)", {"grid": np.zeros((2, 4, 1))}),
            (ValueError, "grid has shape.*batch size, 2", {"grid": np.zeros((1, 4, 5, 2))}),
            (ValueError, "grid has shape.*at least 1", {"grid": np.zeros((2, 0, 5, 2))}),
            (ValueError, "x has shape.*3 spatial axes", {"grid": np.zeros((2, 1, 1, 1, 3))}),
        ):
            self.assert_refused(error, pattern, _BOTH, **_inputs() | changes)


class AffineGridTest(sampling_support.TestCase):
    @support.sampled(
        4,
        size=[(3, 4), (1, 5), (2, 1, 3)],
        align_corners=[False, True],
        dtype=support.FLOAT_TYPES,
        batch=[2, 0, 1],
    )
    def test_values_and_gradients(self, batch, dtype, **options):
        self.enable(dtype)
        rank, options["dtype"] = len(options["size"]), dtype
        self.check(
            _BOTH_AFFINE, {"theta": support.random((batch, rank, rank + 1), dtype)}, **options
        )

    @parameterized.parameters(False, True)
    def test_the_identity_samples_the_image_itself(self, align_corners):
        x, theta = support.random((1, 4, 5, 2)), np.eye(2, 3, dtype=np.float32)[None]
        grid = jk.affine_grid(theta, (4, 5), align_corners=align_corners)
        support.assert_close(jk.grid_sample(x, grid, align_corners=align_corners), x)

    def test_refusals(self):
        theta = np.zeros((1, 2, 3), np.float32)
        for error, pattern, *args in (
            (ValueError, r"theta has shape \(3,\)", theta[0, 0], (4, 5)),
            (ValueError, r"theta has shape \(1, 3, 3\)", np.zeros((1, 3, 3)), (4, 5)),
            (TypeError, "theta has type int32", theta.astype(np.int32), (4, 5)),
            (ValueError, "size=.*2 entries.*spatial only", theta, (1, 3, 4, 5)),
            (TypeError, r"write size=\(4, 4\)", theta, 4),
            (ValueError, "size must be at least 1", theta, (4, 0)),
        ):
            self.assert_refused(error, pattern, _BOTH_AFFINE, *args)


if __name__ == "__main__":
    absltest.main()
