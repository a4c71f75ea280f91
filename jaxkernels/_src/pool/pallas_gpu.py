"""2-D pooling on the GPU kernels: what they take, and their derivatives."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._src import autodiff, gpu_launch, twin
from jaxkernels._src.pool import gpu_kernels as kernels
from jaxkernels._src.pool.spec import PoolSpec


def refusal(spec: PoolSpec, x: jax.Array, *, interpret: bool) -> str | None:
    if len(spec.axes) != 2:
        return f"the kernels pool over 2 spatial axes, and this window has {len(spec.axes)}"
    planes = x.shape[0] * x.shape[1 if spec.channels_first else -1]
    result_size = planes * math.prod(axis.out for axis in spec.axes)
    return gpu_launch.refusal([x], result_size, interpret=interpret)


def run(spec: PoolSpec, x: jax.Array, *, interpret: bool) -> jax.Array:
    plan = kernels.Plan(spec, interpret)
    reduce = _maximum if spec.divisor is None else _linear
    if not spec.channels_first:
        return reduce(plan, x)
    # Each plane is an image of one channel, so nothing is transposed.
    y = reduce(plan, x.reshape(x.shape[0] * x.shape[1], *x.shape[2:], 1))
    return y.reshape(*x.shape[:2], *y.shape[1:3])


def _linear(plan: kernels.Plan, x: jax.Array, *winners: jax.Array) -> jax.Array:
    collect, spread = (functools.partial(f, plan) for f in (kernels.collect, kernels.spread))
    return autodiff.linear(collect, spread, x, *winners)


def _maximum(plan: kernels.Plan, x: jax.Array) -> jax.Array:
    def alone(x: jax.Array) -> jax.Array:
        return kernels.maximum(plan, x, find_winners=False)[0]

    if not jnp.issubdtype(x.dtype, jnp.floating):
        return alone(x)

    # `y`, as the function of `x` that it is.
    @jax.custom_jvp
    def attach(x: jax.Array, y: jax.Array, winners: jax.Array) -> jax.Array:
        return y

    @attach.defjvp
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        return attach(*primals), _linear(plan, tangents[0], primals[2])

    def with_winners(x: jax.Array) -> jax.Array:
        return attach(x, *kernels.maximum(plan, jax.lax.stop_gradient(x), find_winners=True))

    y: jax.Array = twin.differentiated_as(with_winners, alone, keep_value=False)(x)
    return y
