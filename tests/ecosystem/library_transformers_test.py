"""A transformer block from each library's own layers, accelerated, against its plain self."""

import extras
import jax
import jax.numpy as jnp
import leaves
import native_support
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

extras.require("equinox", "flax", "haiku", "keras")

import equinox as eqx  # noqa: E402
import flax.linen as nn  # noqa: E402
import haiku as hk  # noqa: E402
import keras  # noqa: E402
import library_models  # noqa: E402
from flax import nnx  # noqa: E402

_TOKENS, _WIDTH, _HEADS = 70, 96, 3
_X = support.random((3, _TOKENS, _WIDTH)) + 3
_MASK = np.tri(_TOKENS, k=5, dtype=bool)


def _linen():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            x += nn.MultiHeadDotProductAttention(_HEADS)(nn.LayerNorm()(x), mask=_MASK)
            return x + nn.Dense(_WIDTH)(nn.gelu(nn.Dense(2 * _WIDTH)(nn.RMSNorm()(x))))

    return Block().apply, jax.eval_shape(Block().init, jax.random.key(0), _X)


def _nnx():
    def layers(rngs):
        attention = nnx.MultiHeadAttention(_HEADS, _WIDTH, decode=False, rngs=rngs)
        return nnx.Sequential(nnx.LayerNorm(_WIDTH, rngs=rngs), attention)

    graph, state = nnx.split(nnx.eval_shape(lambda: layers(nnx.Rngs(0))))
    return lambda state, x: x + nnx.merge(graph, state)(x), state


def _equinox():
    def layers(key):
        return eqx.nn.LayerNorm(_WIDTH), eqx.nn.MultiheadAttention(_HEADS, _WIDTH, key=key)

    model = library_models.trained(eqx.filter_eval_shape(layers, jax.random.key(0)))
    params, rest = eqx.partition(model, eqx.is_array)

    def apply(params, x):
        norm, attention = eqx.combine(params, rest)
        y = jax.vmap(norm)(x)
        return x + attention(y, y, y, _MASK)

    return jax.vmap(apply, (None, 0)), params


def _haiku():
    def block(x):
        y = hk.LayerNorm(-1, True, True)(x)
        attention = hk.MultiHeadAttention(_HEADS, 32, w_init=jnp.zeros)
        return x + attention(y, y, y, _MASK[None, None])

    model = hk.without_apply_rng(hk.transform(block))
    return model.apply, jax.eval_shape(model.init, jax.random.key(0), _X)


def _keras():
    x = keras.Input(_X.shape[1:])
    y = keras.layers.LayerNormalization()(x)
    attention = keras.layers.MultiHeadAttention(_HEADS, 32, kernel_initializer="zeros")
    model = keras.Model(x, x + attention(y, y, use_causal_mask=True))
    state = [variable.value for variable in model.non_trainable_variables]
    return lambda params, x: model.stateless_call(params, state, x)[0], model.get_weights()


class TransformerTest(support.TestCase):
    @parameterized.named_parameters(
        (make.__name__, make) for make in (_linen, _nnx, _equinox, _haiku, _keras)
    )
    def test_attention_is_one_kernel_forward_and_one_backward(self, make):
        self.compile_quickly()
        self.enter_context(jax.numpy_dtype_promotion("standard"))
        self.enter_context(jax.numpy_rank_promotion("allow"))
        apply, shapes = make()
        params = library_models.trained(shapes)

        def step(params, x):
            y, pull = jax.vjp(apply, params, x)
            return y, pull(y * support.random(y.shape, seed=1))

        lowered = jax.jit(jk.accelerate(step)).lower(params, _X)
        leaves.assert_same(lowered.compile()(params, _X), jax.jit(step), params, _X)
        leaves.assert_same(jk.prepare(apply, params)(_X), jax.jit(apply), params, _X)
        if jax.default_backend() == "cpu":
            self.assertNotIn("hlo.dot_general", lowered.as_text())
            names = [name.split()[0] for name in native_support.kernels(lowered)]
            self.assertEqual(names.count("attention"), 2)


if __name__ == "__main__":
    absltest.main()
