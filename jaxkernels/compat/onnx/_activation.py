"""ONNX's activations, with its names for their inputs and attributes."""

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array
from jaxkernels._src.ops.activation import api as core


def relu(X: Array) -> jax.Array:
    is_integer = jnp.issubdtype(arguments.array_type("X", X, integers=True), jnp.integer)
    return jnp.maximum(X, 0) if is_integer else core.relu(X)


def leaky_relu(X: Array, *, alpha: object = 0.01) -> jax.Array:
    return core.leaky_relu(X, negative_slope=arguments.real("alpha", alpha))


def swish(X: Array, *, alpha: object = 1.0) -> jax.Array:
    return core.swish(X, beta=arguments.real("alpha", alpha))


def sigmoid(X: Array) -> jax.Array:
    return core.sigmoid(X)


def tanh(input: Array) -> jax.Array:
    return core.tanh(input)


def exp(input: Array) -> jax.Array:
    return core.exp(input)
