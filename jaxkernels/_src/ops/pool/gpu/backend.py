"""2-D pooling on the GPU kernels: what they take, and their derivatives."""

import functools
import math

import jax
import jax.numpy as jnp

from jaxkernels._src import autodiff
from jaxkernels._src.ops.pool import argmax
from jaxkernels._src.ops.pool.gpu import kernels
from jaxkernels._src.ops.pool.spec import PoolSpec
from jaxkernels._src.pallas.gpu import launch


def refusal(spec: PoolSpec, x: jax.Array, *, interpret: bool) -> str | None:
    if len(spec.axes) != 2:
        return f"the kernels pool over 2 spatial axes, and this window has {len(spec.axes)}"
    planes = x.shape[0] * x.shape[1 if spec.channels_first else -1]
    result_size = planes * math.prod(axis.out for axis in spec.axes)
    return launch.refusal([x], result_size, interpret=interpret)


def run(spec: PoolSpec, x: jax.Array, *, interpret: bool) -> jax.Array:
    plan = kernels.Plan(spec, interpret)
    reduce = _maximum if spec.divisor is None else _linear
    if not spec.channels_first:
        return reduce(plan, x)
    # Each plane is an image of one channel, so nothing is transposed.
    y = reduce(plan, x.reshape(x.shape[0] * x.shape[1], *x.shape[2:], 1))
    return y.reshape(*x.shape[:2], *y.shape[1:3])


def _linear(plan: kernels.Plan, x: jax.Array, *found: jax.Array) -> jax.Array:
    collect, spread = (functools.partial(f, plan) for f in (kernels.collect, kernels.spread))
    return autodiff.linear(collect, spread, x, *found)


def _maximum(plan: kernels.Plan, x: jax.Array) -> jax.Array:
    def alone(x: jax.Array) -> jax.Array:
        return kernels.maximum(plan, x, find_argmax=False)[0]

    if not jnp.issubdtype(x.dtype, jnp.floating):
        return alone(x)

    def with_argmax(x: jax.Array) -> jax.Array:
        found = kernels.maximum(plan, jax.lax.stop_gradient(x), find_argmax=True)
        return argmax.following(functools.partial(_linear, plan), x, *found)

    y: jax.Array = autodiff.differentiated_as(with_argmax, alone, keep_value=False)(x)
    return y
