"""No value is computed in two ways and then compared with itself, and special values are XLA's."""

import contextlib
import functools

import forms
import jax
import jax.numpy as jnp
import leaves
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk

_SPECIAL = np.float32(
    [0, -0.0, 1, -1, 0.5, -0.5, 2.5, 1e-40, -1e-40, 3e9, -3e9, np.inf, -np.inf, np.nan]
)
# Each compares what it is given with something that is computed from it.
_COMPARISONS = {
    "clip": lambda y: jnp.clip(y, -10, 10),
    "maximum": lambda y: jnp.maximum(y, 1e-3),
    "minimum": lambda y: jnp.minimum(y, 6),
    "row maximum": lambda y: y + y.max(-1, keepdims=True),
    "column minimum": lambda y: y + y.min((0, 1), keepdims=True),
    "top_k": lambda y: jnp.where(y >= lax.top_k(y, 3)[0][..., 2:], y, 0),
    "sort": lambda y: y * (y == jnp.sort(y)[..., -1:]).astype(y.dtype),
}
_SMOOTH = {
    "gelu": jax.nn.gelu,
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
}


def conv(x, weight):
    return lax.conv_general_dilated(x, weight, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def _weighted_sum(y):
    return (y * support.random(y.shape, seed=3)).sum()


class ComparisonTest(support.TestCase):
    def check(self, fast, plain, *args):
        leaves.assert_same(jax.jit(fast)(*args), jax.jit(plain), *args)

    # Which values are stored, and by whom, depends on the size.
    @support.sampled(
        14,
        comparison=[*_COMPARISONS],
        smooth=[*_SMOOTH],
        side=(6, 14, 24),
        is_inside=(True, False),
        then=(jnp.sin, lambda y: lax.reduce_window(y, 0.0, lax.add, *[(1, 2, 2, 1)] * 2, "VALID")),
    )
    def test_no_gradient_is_lost(self, comparison, smooth, side, is_inside, then):
        def loss(first, second, x):
            y = _COMPARISONS[comparison](_SMOOTH[smooth](conv(x, first)))
            return _weighted_sum(conv(then(y), second))

        weights = (support.random((3, 3, 16, 16), seed=i, scale=0.1) for i in (1, 2))
        gradient = functools.partial(jax.grad, argnums=(0, 1, 2))
        fast = jk.accelerate(gradient(loss)) if is_inside else gradient(jk.accelerate(loss))
        self.check(fast, gradient(loss), *weights, support.random((2, side, side, 16)))

    def test_a_floor_under_softplus_and_a_gate(self):
        def loss(weight, x):
            return _weighted_sum(
                jnp.multiply(*jnp.split(jnp.maximum(jax.nn.softplus(x @ weight), 1e-3), 2, 1))
            )

        gradient = jax.grad(loss, (0, 1))
        self.check(
            jk.accelerate(gradient),
            gradient,
            support.random((64, 128), scale=0.1),
            support.random((256, 64)),
        )

    @parameterized.parameters(*_COMPARISONS)
    def test_the_activation_of_our_convolution(self, comparison):
        def activation(y):
            return _COMPARISONS[comparison](jax.nn.silu(y))

        def ours(weight, x):
            return _weighted_sum(jk.conv2d(x, weight, padding=1, activation=activation))

        plain = jax.grad(lambda weight, x: _weighted_sum(activation(conv(x, weight))), (0, 1))
        arrays = support.random((3, 3, 16, 16), scale=0.1), support.random((2, 24, 24, 16))
        self.check(jax.grad(ours, (0, 1)), plain, *arrays)

    @parameterized.parameters(6, 24)
    def test_results_agree_with_each_other(self, side):
        def model(weight, x):
            y = jax.nn.gelu(conv(x, weight)) * 3
            return (
                y,
                jnp.maximum(y, 0.1),
                jnp.floor(y),
                y.max((1, 2)),
                conv(jnp.sign(y - 1), weight),
            )

        arrays = support.random((3, 3, 16, 16), scale=0.1), support.random((2, side, side, 16))
        y, *others, _ = map(np.asarray, jax.jit(jk.accelerate(model))(*arrays))
        for found, expected in zip(
            others, (np.maximum(y, np.float32(0.1)), np.floor(y), y.max((1, 2))), strict=True
        ):
            np.testing.assert_array_equal(found, expected)


class SpecialValuesTest(support.TestCase):
    @parameterized.product(dtype=("float32", "bfloat16"), lanes=(None, 4))
    def test_they_have_the_bits_that_xla_gives(self, dtype, lanes):
        def results(a, b):
            return {
                "zeros": a * 0.0 + 1 / (b * -0.0),
                "relu": jax.nn.relu(a),
                "against zeros": [
                    f(a, zero)
                    for f in (lax.max, lax.min)
                    for zero in map(a.dtype.type, (0.0, -0.0))
                ],
                "against each other": [lax.max(a, b), lax.min(a, b), lax.clamp(-abs(b), a, abs(b))],
                "steps": [f(a) for f in (jnp.sign, jnp.floor, jnp.ceil, jnp.round, lax.round, abs)],
                "integers": [a.astype(own) for own in ("int32", "int8", "uint8", "bool")],
            }

        def model(zeros, a, b):
            # A product of zeros is +0, so that taking it away changes no bit.
            return results(a - jk.conv1d(zeros, np.zeros((1, 1, 14), dtype), groups=14), b)

        a, b = (
            np.ascontiguousarray(x)[None].astype(jnp.dtype(dtype))
            for x in np.meshgrid(_SPECIAL, _SPECIAL)
        )
        a, b = (np.tile(x, (100, 1, 1)) for x in (a, b))
        with forms.native(lanes) if lanes else contextlib.nullcontext():
            ours = jax.jit(jk.accelerate(model))(np.zeros_like(a), a, b)
            self.assertNotRegex(
                jax.jit(jk.accelerate(model)).lower(a, a, b).as_text(), "hlo.(sign|maximum)"
            )
        theirs = jax.jit(lambda zeros, a, b: results(a - zeros, b))(np.zeros_like(a), a, b)
        for (path, x), y in zip(
            jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True
        ):
            x, y = support.widen(x), support.widen(y)
            np.testing.assert_array_equal(x, y, str(path))
            np.testing.assert_array_equal(np.signbit(x)[x == x], np.signbit(y)[x == x], str(path))

    def test_the_sign_of_a_subnormal_number(self):
        def model(x, weight, tiny):
            return jnp.sign(jnp.where(conv(x, weight) < np.inf, tiny, 1))

        x = support.random((2, 12, 12, 16))
        arrays = x, support.random((3, 3, 16, 16)), (x * 1e-40).astype("f4")
        np.testing.assert_array_equal(
            jax.jit(jk.accelerate(model))(*arrays), jax.jit(model)(*arrays)
        )


if __name__ == "__main__":
    absltest.main()
