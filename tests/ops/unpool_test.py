"""Max pooling with indices, and unpooling."""

import functools

import forms
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

POOLS = (jk.max_pool_with_indices, jk.reference.max_pool_with_indices)
UNPOOLS = (jk.max_unpool, jk.reference.max_unpool)


class IndicesTest(support.TestCase):
    @support.sampled(
        6,
        options=(
            {"window": (3,), "stride": 2, "padding": 4},
            {"window": (2, 2), "stride": 2, "ceil_mode": True},
            {"window": (3, 2), "stride": 1, "padding": ((1, -1), (0, 2)), "dilation": (1, 2)},
            {"window": (2, 3, 3), "stride": 2, "padding": 1},
        ),
        dtype=("float32", "bfloat16", "int8"),
        data_format=support.DATA_FORMATS,
        form=forms.PLAIN,
    )
    def test_matches_the_reference_with_many_ties(self, options, dtype, data_format, form):
        shape = (2, *(4, 7, 9)[-len(options["window"]) :], 8)
        x = support.image_in(
            data_format, support.random(shape).round().astype(jax.numpy.dtype(dtype))
        )
        with forms.use(form):
            actual, expected = (pool(x, data_format=data_format, **options) for pool in POOLS)
        self.assertEqual((actual[0].dtype, actual[1].dtype), (x.dtype, np.int32))
        np.testing.assert_array_equal(support.widen(actual[0]), expected[0])
        np.testing.assert_array_equal(actual[1], expected[1])

    def test_nan_infinity_and_empty_windows(self):
        x = support.row([1, np.nan, -np.inf, -np.inf])
        for pool in POOLS:
            values, indices = pool(x, (2,), stride=2, padding=[(0, 2)])
            np.testing.assert_array_equal(values.ravel(), [np.nan, -np.inf, 0])
            self.assertEqual(indices.ravel().tolist(), [1, 2, -1])

    def test_gradient(self):
        pools = [lambda x, f=f: f(x, (3, 3), stride=2, padding=1)[0] for f in POOLS]
        self.assert_matches(*pools, {"x": support.random((2, 7, 6, 3))})


class UnpoolTest(support.TestCase):
    @parameterized.product(form=forms.PLAIN, data_format=support.DATA_FORMATS)
    def test_matches_the_reference_with_repeated_indices(self, form, data_format):
        x = support.image_in(data_format, support.random((2, 3, 4, 3)))
        indices = np.random.default_rng(0).integers(-1, 20, x.shape)
        options = {"indices": indices, "size": (4, 5), "data_format": data_format}
        with forms.use(form):
            self.assert_matches(*(functools.partial(f, **options) for f in UNPOOLS), {"x": x})

    def test_undoes_pooling(self):
        x = support.row([1, 5, 7, 2, 3], "int32")
        for pool, unpool in zip(POOLS, UNPOOLS, strict=True):
            y = unpool(*pool(x, (2,), stride=2), (5,))
            self.assertEqual(y.ravel().tolist(), [0, 5, 7, 0, 0])

    def test_a_traced_index_outside_the_image_is_dropped(self):
        unpool = jax.jit(functools.partial(jk.max_unpool, size=(3,)))
        y = unpool(support.row([1, 2, 4]), support.row([-2, 1, 3], "int32"))
        self.assertEqual(y.ravel().tolist(), [0, 2, 0])

    @parameterized.parameters(
        (ValueError, "indices holds 3", support.row([0, 3], "int32")),
        (ValueError, "indices holds -2", support.row([0, -2], "int32")),
        (ValueError, "indices has shape", support.row([0], "int32")),
        (TypeError, "indices has type float32", support.row([0, 1])),
    )
    def test_errors(self, error, message, indices):
        self.assert_refused(error, message, UNPOOLS, support.row([1, 2]), indices, (3,))


if __name__ == "__main__":
    absltest.main()
