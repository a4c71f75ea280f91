"""NC4HW4 and the OpenCL image layout."""

import engine_signatures
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_X = support.random((2, 5, 3, 2))


def _naive_nc4hw4(x, unused=0):
    packed = np.full((len(x), (x.shape[1] + 3) // 4, *x.shape[2:], 4), unused, x.dtype)
    for n, c, *place in np.ndindex(x.shape):
        packed[n, c // 4, *place, c % 4] = x[n, c, *place]
    return packed


def _naive_image2d(x, unused=0):
    batch, channels, height, width = x.shape
    image = np.full((batch * height, (channels + 3) // 4 * width, 4), unused, x.dtype)
    for n, c, h, w in np.ndindex(x.shape):
        image[n * height + h, c // 4 * width + w, c % 4] = x[n, c, h, w]
    return image


class LayoutTest(support.TestCase):
    def assert_same(self, actual, expected):
        np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)

    def test_signatures(self):
        self.assertEqual(
            engine_signatures.of(jk.layout),
            {
                "to_nc4hw4": "(x)",
                "from_nc4hw4": "(x, channels)",
                "to_image2d": "(x)",
                "from_image2d": "(image, shape)",
            },
        )

    @parameterized.parameters(
        ((2, 1, 3), "float16"),
        ((1, 4, 2, 3), "int8"),
        ((2, 7, 2, 3, 5), "bfloat16"),
        ((0, 5, 2, 3), "float32"),
    )
    def test_nc4hw4(self, shape, dtype):
        x = support.random(shape, dtype)
        self.assert_same(jk.layout.to_nc4hw4(x), _naive_nc4hw4(x))
        self.assert_same(jk.layout.from_nc4hw4(_naive_nc4hw4(x, 9), np.int64(shape[1])), x)

    @parameterized.parameters(
        ((1, 3, 2, 5), "uint8"),
        ((2, 8, 3, 2), "bfloat16"),
        ((3, 9, 2, 5), "float16"),
        ((0, 5, 2, 3), "float32"),
    )
    def test_image2d(self, shape, dtype):
        x = support.random(shape, dtype)
        self.assert_same(jk.layout.to_image2d(x), _naive_image2d(x))
        self.assert_same(jk.layout.from_image2d(_naive_image2d(x, 9), np.array(shape)), x)

    @parameterized.named_parameters(
        ("nc4hw4", jk.layout.to_nc4hw4, _naive_nc4hw4),
        ("image2d", jk.layout.to_image2d, _naive_image2d),
    )
    def test_the_gradient_unpacks(self, pack, naive):
        cotangent = support.random(_X.shape, seed=1)
        _, gradients = support.value_and_gradients(pack, {"x": _X}, naive(cotangent, 9))
        self.assert_same(gradients["x"], cotangent)

    def test_exports_with_a_symbolic_batch(self):
        def there_and_back(x):
            x = jk.layout.from_nc4hw4(jk.layout.to_nc4hw4(x), x.shape[1])
            return jk.layout.from_image2d(jk.layout.to_image2d(x), x.shape)

        like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5, 3, 2"), _X.dtype)
        self.assert_same(jax.export.export(jax.jit(there_and_back))(like).call(_X), _X)

    @parameterized.parameters(
        ("to_nc4hw4", ([1.0],), TypeError, "x must be a JAX or NumPy array"),
        ("to_nc4hw4", (_X[0, 0],), ValueError, r"x has shape \(3, 2\).*1 to 3 spatial axes"),
        ("to_image2d", (_X[0],), ValueError, r"x has shape \(5, 3, 2\).*2 spatial axes"),
        ("from_nc4hw4", (_X, 5), ValueError, r"must be \(N, ceil\(channels/4\), \*spatial, 4\)"),
        ("from_nc4hw4", (_naive_nc4hw4(_X), 4), ValueError, "channels=4 fill 1 blocks.* has 2"),
        ("from_nc4hw4", (_naive_nc4hw4(_X), 9), ValueError, "channels=9 fill 3 blocks.* has 2"),
        ("from_nc4hw4", (_naive_nc4hw4(_X), 5.0), TypeError, "channels must be an int"),
        ("from_image2d", (_naive_image2d(_X), (5, 3, 2)), ValueError, r"shape must be \(N, C, H"),
        ("from_image2d", (_naive_image2d(_X), (2, 5, 2, 3)), ValueError, r"packs as \(4, 6, 4\)"),
        (
            "from_image2d",
            (_naive_image2d(_X), (-2, 5, -3, 2)),
            ValueError,
            "shape must be at least",
        ),
    )
    def test_refuses(self, name, args, error, pattern):
        self.assert_refused(error, pattern, [getattr(jk.layout, name)], *args)


if __name__ == "__main__":
    absltest.main()
