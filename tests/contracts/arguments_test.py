"""The options that convolution and pooling share, read alike by every function that takes them."""

import functools

import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_IMAGE = np.zeros((1, 7, 8, 2), np.float32)


def _sliding(module):
    """Each 2-D function with a 3x2 window."""
    offset, weight = np.zeros((1, 5, 7, 12), np.float32), np.zeros((3, 2, 2, 1), np.float32)
    return [
        functools.partial(module.max_pool, _IMAGE, (3, 2), stride=1),
        functools.partial(module.avg_pool, _IMAGE, (3, 2), stride=1),
        functools.partial(module.deform_conv2d, _IMAGE, offset, weight),
    ]


class ArgumentsTest(support.TestCase):
    @parameterized.parameters(
        ({"padding": 1}, (7, 9)),
        ({"padding": (1, 0)}, (7, 7)),
        ({"padding": [[1, 2], -1]}, (8, 5)),
        ({"padding": np.array([[0, 1], [1, 2]])}, (6, 10)),
        ({"padding": "Valid"}, (5, 7)),
        ({"padding": "same", "stride": (2, 3)}, (4, 3)),
        ({"padding": "same_lower", "dilation": 5}, (7, 8)),
        ({"stride": range(2, 4)}, (3, 3)),
        ({"stride": np.array(3), "ceil_mode": True}, (3, 3)),
        ({"stride": 100}, (1, 1)),
        # A third window would start beyond the input.
        ({"stride": 4, "padding": 1, "ceil_mode": True}, (2, 3)),
    )
    def test_output_extents(self, options, extents):
        pool = functools.partial(jk.max_pool, window=(3, 2), **{"stride": 1} | options)
        self.assertEqual(jax.eval_shape(pool, _IMAGE).shape, (1, *extents, 2))

    @parameterized.parameters(
        (ValueError, r"padding=\[1, 1, 2, 2\] is a flat list", {"padding": [1, 1, 2, 2]}),
        (ValueError, r"padding.*2 entries.*\(1, 1, 1\)", {"padding": (1, 1, 1)}),
        (ValueError, r"padding.*pair.*\[\[1, 2, 3\], 0\]", {"padding": [[1, 2, 3], 0]}),
        (ValueError, "padding.*'SAME'.*'full'", {"padding": "full"}),
        (TypeError, "padding.*1.0", {"padding": 1.0}),
        (TypeError, "padding.*True", {"padding": True}),
        (TypeError, "padding.*None", {"padding": None}),
        (TypeError, r"padding.*\('SAME', 0\)", {"padding": ("SAME", 0)}),
        (ValueError, r"padding=100000.*2\*\*31", {"padding": 100000}),
        (ValueError, "empty.*padding=-3", {"padding": -3}),
        (ValueError, "stride must be at least 1.*0", {"stride": 0}),
        (ValueError, r"stride=\(1, 1, 1\) must have 2 entries", {"stride": (1, 1, 1)}),
        (TypeError, "stride.*1.5", {"stride": 1.5}),
        (TypeError, "stride.*'2'", {"stride": "2"}),
        (ValueError, r"dilation must be at least 1.*\(1, -1\)", {"dilation": (1, -1)}),
        (ValueError, r"empty.*dilation=\(4, 4\)", {"dilation": 4}),
        (ValueError, "data_format.*'channels_last'.*'NHWC'", {"data_format": "NHWC"}),
        (TypeError, "data_format.*None", {"data_format": None}),
    )
    def test_refuses(self, error, pattern, options):
        self.assert_refused(error, pattern, [*_sliding(jk), *_sliding(jk.reference)], **options)

    @parameterized.parameters("stride", "padding", "dilation")
    def test_refuses_a_traced_option(self, name):
        jitted = [jax.jit(function) for function in _sliding(jk)]
        for value in (1, (1, 1)):
            self.assert_refused(TypeError, f"{name} is a traced value", jitted, **{name: value})

    def test_numpy_float64_follows_jax_unless_it_is_enabled(self):
        x = np.ones((1, 2, 1))
        self.assertEqual(jk.global_avg_pool(x, rank=x.ndim - 2).dtype, np.float32)
        self.enable("float64")
        self.assertEqual(jk.global_avg_pool(x, rank=x.ndim - 2).dtype, np.float64)

    def test_refuses_a_symbolic_extent_other_than_the_batch(self):
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, n, 2"), np.float32)
        with self.assertRaisesRegex(TypeError, "x has shape.*only its batch size may be symbolic"):
            jax.eval_shape(lambda x: jk.global_avg_pool(x, rank=x.ndim - 2), x)


if __name__ == "__main__":
    absltest.main()
