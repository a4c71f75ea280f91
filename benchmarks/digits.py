"""Trains a small convnet on scikit-learn's digits in float32 and with `precision="bfloat16"`.

Usage: python -m benchmarks.digits
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from sklearn.datasets import load_digits

import jaxkernels as jk

_SHAPES = (3, 3, 1, 32), (3, 3, 32, 64), (3, 3, 64, 64), (1024, 128), (128, 10)
_SEEDS, _EPOCHS, _BATCH, _HELD_OUT = 5, 12, 64, 517
_RATE, _MOMENTUM = 0.02, 0.9


def _logits(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for weight, stride in zip(weights[:3], (1, 1, 2), strict=True):
        numbers = "NHWC", "HWIO", "NHWC"
        x = lax.conv_general_dilated(x, weight, (stride, stride), "SAME", None, None, numbers)
        x = jax.nn.relu(x)
    return jax.nn.relu(x.reshape(len(x), -1) @ weights[3]) @ weights[4]


def _loss(weights: list[jax.Array], x: jax.Array, labels: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(_logits(weights, x)), labels[:, None], 1).mean()


def _step(weights: Any, speeds: Any, x: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
    gradients = jax.grad(_loss)(weights, x, labels)
    speeds = jax.tree.map(lambda speed, gradient: _MOMENTUM * speed + gradient, speeds, gradients)
    return jax.tree.map(lambda weight, speed: weight - _RATE * speed, weights, speeds), speeds


def _accuracy(step: Any, x: Any, labels: Any, seed: int) -> float:
    """On digits that were held out. The seed draws those, the first weights and the batches."""
    rng = np.random.default_rng(seed)
    held_out, rest = np.split(rng.permutation(len(x)), [_HELD_OUT])
    weights: Any = [rng.normal(0, (2 / np.prod(s[:-1])) ** 0.5, s).astype("f4") for s in _SHAPES]
    speeds = [*map(np.zeros_like, weights)]
    for _ in range(_EPOCHS):
        for batch in rng.permutation(rest).reshape(-1, _BATCH):
            weights, speeds = step(weights, speeds, x[batch], labels[batch])
    return float(np.mean(_logits(weights, x[held_out]).argmax(1) == labels[held_out]))


def main() -> None:
    digits = load_digits()
    x = digits.images[..., None].astype(np.float32) / 16
    for precision in (None, "bfloat16"):
        step = jax.jit(jk.accelerate(_step, precision=precision))
        found = [_accuracy(step, x, digits.target, seed) for seed in range(_SEEDS)]
        each = ", ".join(f"{accuracy:.1%}" for accuracy in found)
        print(f"{precision or 'float32'}: {np.mean(found):.2%} ({each})")


if __name__ == "__main__":
    main()
