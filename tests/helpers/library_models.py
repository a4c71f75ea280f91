"""The same small network in each of five model libraries, written as their users would.

A convolution, a norm and a ReLU; a max pool; a residual block that pads circularly or by
reflection; an average pool; a transposed convolution with a GELU; dropout and a dense head.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
from flax import nnx

IMAGES = (2, 32, 32, 3)
WIDTH, CLASSES = 16, 10
_SIDES = ((0, 0), (1, 1), (1, 1), (0, 0))


class Functional(NamedTuple):
    """`apply(params, state, x, train=...)` gives the logits and the new state."""

    apply: Callable[..., Any]
    params: Any
    state: Any
    channels_first: bool = False


def trained(tree):
    """With random arrays, since a fresh norm does nothing. Vectors are positive, for variances."""
    rng = np.random.default_rng(0)

    def draw(leaf):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.asarray(np.zeros(leaf.shape, leaf.dtype))
        is_vector = leaf.size == max(leaf.shape, default=1)
        values = rng.uniform(0.5, 1, leaf.shape) if is_vector else rng.normal(0, 0.1, leaf.shape)
        return jnp.asarray(values.astype(leaf.dtype))

    return jax.tree.map(lambda leaf: draw(leaf) if hasattr(leaf, "dtype") else leaf, tree)


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, WIDTH, (3, 3), use_bias=False, rngs=rngs)
        self.block = nnx.Conv(WIDTH, WIDTH, (3, 3), padding="CIRCULAR", use_bias=False, rngs=rngs)
        self.norms = nnx.List([nnx.BatchNorm(WIDTH, rngs=rngs) for _ in range(2)])
        self.up = nnx.ConvTranspose(WIDTH, WIDTH, (2, 2), 2, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, x, train=False):
        x = nnx.relu(self.norms[0](self.stem(x), use_running_average=not train))
        x = nnx.max_pool(x, (2, 2), (2, 2))
        x = nnx.relu(x + self.norms[1](self.block(x), use_running_average=not train))
        x = nnx.gelu(self.up(nnx.avg_pool(x, (2, 2), (2, 2))))
        return self.head(self.dropout(x, deterministic=not train).mean((1, 2)))


def nnx_model():
    graph, state = nnx.split(nnx.eval_shape(lambda: NnxNet(nnx.Rngs(0))))
    return nnx.merge(graph, trained(state))


def _nnx():
    graph, params, state = nnx.split(nnx_model(), nnx.Param, ...)

    def apply(params, state, x, train):
        model = nnx.merge(graph, params, state, copy=True)
        return model(x, train), nnx.state(model, nnx.Not(nnx.Param))

    return Functional(apply, params, state)


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        norm = functools.partial(nn.BatchNorm, use_running_average=not train)
        x = nn.relu(norm()(nn.Conv(WIDTH, (3, 3), use_bias=False)(x)))
        x = nn.max_pool(x, (2, 2), (2, 2))
        x = nn.relu(x + norm()(nn.Conv(WIDTH, (3, 3), padding="REFLECT", use_bias=False)(x)))
        x = nn.gelu(nn.ConvTranspose(WIDTH, (2, 2), (2, 2))(nn.avg_pool(x, (2, 2), (2, 2))))
        return nn.Dense(CLASSES)(nn.Dropout(0.25, deterministic=not train)(x).mean((1, 2)))


def _linen():
    model, key = LinenNet(), jax.random.key(0)
    state = trained(jax.eval_shape(lambda: model.init(key, jnp.ones(IMAGES), False)))

    def apply(params, state, x, train):
        return model.apply({"params": params, **state}, x, train, rngs=key, mutable="batch_stats")

    return Functional(apply, state.pop("params"), state)


class EquinoxNet(eqx.Module):
    stem: eqx.nn.Conv2d
    block: eqx.nn.Conv2d
    norms: list
    up: eqx.nn.ConvTranspose2d
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, key):
        convolution = functools.partial(eqx.nn.Conv2d, padding=1, use_bias=False, key=key)
        self.stem = convolution(3, WIDTH, 3)
        self.block = convolution(WIDTH, WIDTH, 3, padding_mode="CIRCULAR")
        self.norms = [eqx.nn.BatchNorm(WIDTH, "batch", mode="ema") for _ in range(2)]
        self.up = eqx.nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2, key=key)
        self.dropout = eqx.nn.Dropout(0.25)
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=key)

    def __call__(self, x, state, key):
        x, state = self.norms[0](self.stem(x), state)
        x = eqx.nn.MaxPool2d(2, 2)(jax.nn.relu(x))
        y, state = self.norms[1](self.block(x), state)
        x = jax.nn.gelu(self.up(eqx.nn.AvgPool2d(2, 2)(jax.nn.relu(x + y))))
        return self.head(self.dropout(x, key=key).mean((1, 2))), state


def _equinox():
    model, state = trained(
        eqx.filter_eval_shape(eqx.nn.make_with_state(EquinoxNet), jax.random.key(0))
    )
    params, rest = eqx.partition(model, eqx.is_array)

    def apply(params, state, x, train):
        model = eqx.nn.inference_mode(eqx.combine(params, rest), not train)
        over_batch = jax.vmap(model, (0, None, 0), (0, None), axis_name="batch")
        return over_batch(x, state, jax.random.split(jax.random.key(0), len(x)))

    return Functional(apply, params, state, channels_first=True)


def _haiku_net(x, train):
    def norm(x):
        return hk.BatchNorm(True, True, 0.9)(x, train)

    x = jax.nn.relu(norm(hk.Conv2D(WIDTH, 3, with_bias=False)(x)))
    x = hk.max_pool(x, (2, 2, 1), (2, 2, 1), "VALID")
    y = hk.Conv2D(WIDTH, 3, padding="VALID", with_bias=False)(jnp.pad(x, _SIDES, "wrap"))
    x = hk.avg_pool(jax.nn.relu(x + norm(y)), (2, 2, 1), (2, 2, 1), "VALID")
    x = jax.nn.gelu(hk.Conv2DTranspose(WIDTH, 2, 2)(x))
    x = hk.dropout(hk.next_rng_key(), 0.25, x) if train else x
    return hk.Linear(CLASSES)(x.mean((1, 2)))


def _haiku():
    model, key = hk.transform_with_state(_haiku_net), jax.random.key(0)
    params, state = trained(jax.eval_shape(lambda: model.init(key, jnp.ones(IMAGES), True)))

    def apply(params, state, x, train):
        return model.apply(params, state, key, x, train)

    return Functional(apply, params, state)


def keras_model():
    layers = keras.layers
    # Keras's own initializers would compile once for each shape.
    zeros = {"kernel_initializer": "zeros"}
    image = keras.Input((None, None, 3))
    x = layers.Conv2D(WIDTH, 3, padding="same", use_bias=False, **zeros)(image)
    x = layers.MaxPooling2D()(layers.ReLU()(layers.BatchNormalization()(x)))
    y = layers.Conv2D(WIDTH, 3, use_bias=False, **zeros)(keras.ops.pad(x, _SIDES, "reflect"))
    x = layers.AveragePooling2D(2)(layers.ReLU()(x + layers.BatchNormalization()(y)))
    x = layers.Conv2DTranspose(WIDTH, 2, 2, activation="gelu", **zeros)(x)
    x = layers.GlobalAveragePooling2D()(layers.Dropout(0.25, seed=0)(x))
    model = keras.Model(image, layers.Dense(CLASSES, **zeros)(x))
    model.set_weights(trained(model.get_weights()))
    return model


def _keras():
    model = keras_model()

    def apply(params, state, x, train):
        return model.stateless_call(params, state, x, training=train)

    groups = model.trainable_variables, model.non_trainable_variables
    return Functional(apply, *([variable.value for variable in group] for group in groups))


LIBRARIES = {"nnx": _nnx, "linen": _linen, "equinox": _equinox, "haiku": _haiku, "keras": _keras}
