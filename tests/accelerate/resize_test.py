"""Resizes and pools of bytes run on the tap kernels, and give what plain JAX gives."""

import functools

import jax
import jax.numpy as jnp
import leaves
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk


def _rows(function, x):
    return jk.explain(function, jax.ShapeDtypeStruct(x.shape, x.dtype)).rows


def _with_gradient(function):
    def both(x):
        y, pull = jax.vjp(function, x)
        return y, pull(jnp.asarray(support.random(y.shape, seed=2), y.dtype))[0]

    return both


def _bytes(shape, dtype):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8).view(dtype)


def _gathered(x):
    """Bilinear and channels-first, with both axes indexed at once, as PyTorch decomposes it."""
    ys, xs = jnp.linspace(0, 11, 30)[:, None], jnp.linspace(0, 9, 25)[None]
    top, left = ys.astype(int), xs.astype(int)
    down, across = (ys % 1)[None, None], (xs % 1)[None, None]
    upper, lower = (
        x[:, :, row, left] + (x[:, :, row, jnp.minimum(left + 1, 9)] - x[:, :, row, left]) * across
        for row in (top, jnp.minimum(top + 1, 11))
    )
    return upper + (lower - upper) * down


class ResizeTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()

    def check(self, function, x, *names, steps=16):
        """`steps` is the error allowed, in units of the last place of the largest element."""
        self.assertEqual([row.operation for row in _rows(function, x)], list(names))
        results = (jax.tree.leaves(jax.jit(f)(x)) for f in (jk.accelerate(function), function))
        for ours, theirs in zip(*results, strict=True):
            self.assertEqual(ours.dtype, theirs.dtype)
            unit = float(jnp.finfo(ours.dtype).eps) if steps else 0
            ours, theirs = (np.asarray(y, np.float64) for y in (ours, theirs))
            np.testing.assert_allclose(ours, theirs, 0, steps * unit * abs(theirs).max())

    @parameterized.parameters(
        ("linear", (2, 9, 8, 19), (2, 36, 32, 19), True, "float32"),
        ("nearest", (2, 9, 8, 40), (2, 21, 16, 40), True, "float32"),
        ("cubic", (2, 3, 40, 50), (2, 3, 17, 23), True, "float32"),
        ("lanczos5", (70, 60, 3), (30, 100, 3), False, "float32"),
        ("lanczos3", (14, 15, 16), (20, 9, 33), True, "float32"),
        ("linear", (3, 50, 24), (3, 75, 24), True, "bfloat16"),
        ("nearest", (60, 3, 30), (25, 3, 70), True, "float16"),
        ("linear", (2, 1, 1, 32), (2, 16, 16, 32), True, "float32"),
    )
    def test_values_and_gradients(self, method, shape, size, antialias, dtype):
        resize = functools.partial(jax.image.resize, shape=size, method=method, antialias=antialias)
        x, steps = support.random(shape).astype(dtype), 16 if dtype == "float32" else 3
        self.check(_with_gradient(resize), x, "resize", "resize", steps=steps)

    @parameterized.parameters((24, (1, 1, 1, 24)), (3, (1, 1, 1, 3)), (5, (1, 20, 1, 1)))
    def test_what_follows_is_fused(self, channels, bias_shape):
        bias, other = support.random(bias_shape), support.random((3, 20, 30, channels), seed=1)

        def function(x):
            y = jax.vmap(lambda x: jax.image.resize(x, (20, 30, channels), "linear"))(x)
            return jax.nn.relu(y + bias + other)

        x = support.random((3, 10, 12, channels))
        self.check(function, x, "resize")
        self.assertIn("max", _rows(function, x)[0].note)
        np.testing.assert_allclose(jk.prepare(function)(x), function(x), 0, 1e-5)

    def test_scale_and_translate(self):
        @jax.jit
        def function(x):
            scale, shift = jnp.array([2.3, 0.7]), jnp.array([5.0, -2.5])
            return jax.image.scale_and_translate(x, (40, 20, 8), (0, 1), scale, shift, "cubic")

        self.check(_with_gradient(function), support.random((12, 30, 8)), "resize", "resize")

    def test_gathers_that_are_weighed_and_added_are_one_kernel(self):
        self.check(_gathered, support.random((2, 4, 12, 10)), "resize")

    def test_repeats_before_a_convolution(self):
        weight = support.random((8, 16, 1, 1))

        def function(x):
            return lax.conv(x.repeat(2, 2).repeat(3, 3), weight, (1, 1), "SAME")

        x = support.random((1, 16, 12, 9))
        self.check(_with_gradient(function), x, "conv", "resize", "conv", "resize")

    @parameterized.parameters(
        ("NHWC", "linear", (2, 4), 1),
        ("NCHW", "cubic", (4, 1, 2, 1), 1),
        ("NHWC", "nearest", (3,), 1),
        ("dense", "lanczos3", (1, 4), 1),
        ("NHWC", "linear", (2, 4), 3),
    )
    def test_a_1x1_layer_runs_before_upsampling(self, layout, method, factors, taps):
        channel = 1 if layout == "NCHW" else 3
        weight = support.random((taps, taps, 96 * len(factors), 80))

        def shape(side):
            return np.insert([2, side, 2 * side], channel, 96)

        def function(*levels):
            x = jnp.concatenate([jax.image.resize(x, shape(12), method) for x in levels], channel)
            if layout == "dense":
                return jax.nn.relu(x @ weight[0, 0] + 1)
            numbers = layout, "HWIO", "NHWC"
            return lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=numbers)

        levels = [3 + support.random(shape(12 // n), seed=n + i) for i, n in enumerate(factors)]
        resized = {r.shapes for r in jk.explain(function, *levels).rows if r.operation == "resize"}
        self.assertEqual({shapes[-2:] for shapes in resized}, {"80" if taps == 1 else "96"})
        leaves.assert_same(jk.prepare(function)(*levels), jax.jit(function), *levels)

    def test_a_nan_stays_local(self):
        x = support.random((20, 20, 16))
        x[3, 3, 0] = np.nan
        y = jk.accelerate(lambda x: jax.image.resize(x, (40, 40, 16), "linear"))(jnp.asarray(x))
        self.assertEqual(np.isnan(y).sum(), 4 * 4)

    @parameterized.parameters(((1, 70, 66, 40),), ((3, 7, 7, 300),))
    def test_global_maxima(self, shape):
        x = support.random(shape)
        x[0, 0, 0, 1] = x[-1, -1, -1, -1] = np.nan
        y = jk.global_max_pool(x, rank=2, implementation="native")
        np.testing.assert_array_equal(y, x.max((1, 2), keepdims=True))

    def test_other_constants_are_no_resizes(self):
        def function(x):
            steps = jnp.arange(64)
            return x @ jnp.cos((steps[None] * steps[:, None]).astype("f")), x[steps * 5 % 64]

        self.assertNotIn(
            "resize", [row.operation for row in _rows(function, np.ones((64, 64), "f"))]
        )

    def test_an_axis_too_long_for_a_table_stays_with_xla(self):
        def function(x):
            return x.reshape(-1, 2).sum(1), jnp.zeros_like(x).at[jnp.arange(64)].add(x[:64])

        rows = _rows(function, jax.ShapeDtypeStruct((2**26 + 2,), np.float32))
        self.assertNotIn("resize", [row.operation for row in rows])

    @parameterized.parameters(("int8", 70), ("uint8", 3))
    def test_nearest_bytes(self, dtype, channels):
        resize = functools.partial(jax.image.resize, shape=(2, 40, 37, channels), method="nearest")
        self.check(resize, _bytes((2, 20, 17, channels), dtype), "resize", steps=0)

    @parameterized.parameters(
        ("max", "int8", "int8", 70, 3),
        ("max", "uint8", "uint8", 24, 11),
        ("max", "int8", "int8", 3, 2),
        ("sum", "uint8", "uint8", 20, 3),
        ("sum", "int8", "int32", 3, 3),
    )
    def test_pools_of_bytes(self, name, dtype, wide, channels, size):
        def function(x):
            start = np.array(np.iinfo(dtype).min if name == "max" else 0, wide)
            join = lax.max if name == "max" else lax.add
            y = lax.reduce_window(
                x.astype(wide), start, join, (1, size, size, 1), (1, 2, 2, 1), "SAME"
            )
            return y, y.astype(np.float32) * 0.5

        self.check(function, _bytes((2, 29, 35, channels), dtype), f"{name} pool", steps=0)


if __name__ == "__main__":
    absltest.main()
