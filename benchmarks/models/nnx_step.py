"""The training step of a Flax model."""

import time
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from benchmarks.contestant import Contestant
from benchmarks.models import workloads
from docs.examples import resnet


def contestant(
    name: str, model: nnx.Module, workload: workloads.Workload
) -> tuple[Contestant, float]:
    """Also returns the seconds that compiling took. The steps use up `model`'s arrays."""
    optimizer = optax.sgd(workloads.LEARNING_RATE, workloads.MOMENTUM)
    # Split once, as `nnx.jit` would walk the model in Python at every step.
    graph, parameters, statistics = nnx.split(model, nnx.Param, ...)

    def loss(parameters: Any, statistics: Any, x: jax.Array, target: jax.Array) -> Any:
        model = nnx.merge(graph, parameters, statistics, copy=True)
        if isinstance(workload.model, resnet.ResNet18):
            losses = optax.softmax_cross_entropy_with_integer_labels(model(x), target)
        else:
            losses = optax.sigmoid_binary_cross_entropy(model(x), target)
        return losses.mean(), nnx.split(model, nnx.Param, ...)[2]

    def train_step(state: Any, *batch: jax.Array) -> tuple[jax.Array, Any]:
        parameters, statistics, momentum = state
        differentiate = jax.value_and_grad(loss, has_aux=True)
        (value, statistics), gradients = differentiate(parameters, statistics, *batch)
        updates, momentum = optimizer.update(gradients, momentum)
        return value, (optax.apply_updates(parameters, updates), statistics, momentum)

    state = (parameters, statistics, optimizer.init(parameters))
    batch = jax.device_put((workload.x, workload.target))
    start = time.perf_counter()
    compiled = jax.jit(train_step, donate_argnums=0).lower(state, *batch).compile()
    compile_seconds = time.perf_counter() - start

    def run() -> jax.Array:
        nonlocal state
        value, state = compiled(state, *batch)
        return value.block_until_ready()

    def results(value: jax.Array) -> dict[str, Any]:
        gradients = nnx.to_flat_state(state[2][0].trace)
        return {"loss": value} | {resnet.torch_name(k): np.array(v[...]) for k, v in gradients}

    return Contestant(name, run, results), compile_seconds
