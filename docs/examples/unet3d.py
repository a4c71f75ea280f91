"""Trains a small 3-D U-Net to find a ball in noisy volumes, and to ignore a cube as bright.

Usage: python -m docs.examples.unet3d [--dtype=bfloat16] [--upsampling=transposed]
"""

import argparse
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxkernels as jk


class Conv(nnx.Module):
    """Keeps its weight in float32, and computes in `x`'s type."""

    def __init__(self, inputs: int, outputs: int, kernel: int, rngs: nnx.Rngs):
        shape = (kernel, kernel, kernel, inputs, outputs)
        self.weight = nnx.Param(rngs.normal(shape) * math.sqrt(2 / math.prod(shape[:-1])))
        self.bias = nnx.Param(jnp.zeros(outputs))

    def __call__(self, x: jax.Array, activation: str | None = "relu") -> jax.Array:
        weight = self.weight[...].astype(x.dtype)
        return jk.conv3d(x, weight, self.bias[...], padding="SAME", activation=activation)


class Transposed(nnx.Module):
    def __init__(self, channels: int, rngs: nnx.Rngs):
        self.weight = nnx.Param(rngs.normal((2, 2, 2, channels, channels)) / math.sqrt(channels))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jk.conv_transpose3d(x, self.weight[...].astype(x.dtype), stride=2)


class Trilinear(nnx.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        return jk.interpolate(x, scale=(2, 2, 2), method="linear")


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs):
        self.conv1, self.conv2 = Conv(inputs, outputs, 3, rngs), Conv(outputs, outputs, 3, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv2(self.conv1(x))


class UNet(nnx.Module):
    """From `(N, D, H, W, 1)` to a float32 logit for each voxel. Each width is one level."""

    def __init__(self, widths: Sequence[int], upsampling: str, rngs: nnx.Rngs):
        self.encoder = nnx.List(Block(a, b, rngs) for a, b in itertools.pairwise((1, *widths)))
        self.upsample, self.decoder = nnx.List(), nnx.List()
        for wide, narrow in itertools.pairwise(reversed(widths)):
            self.upsample.append(
                Transposed(wide, rngs) if upsampling == "transposed" else Trilinear()
            )
            self.decoder.append(Block(wide + narrow, narrow, rngs))
        self.head = Conv(widths[0], 1, 1, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x, skips = self.encoder[0](x), []
        for block in self.encoder[1:]:
            skips.append(x)
            x = block(jk.max_pool(x, (2, 2, 2), stride=2))
        for upsample, block in zip(self.upsample, self.decoder, strict=True):
            x = block(jnp.concatenate([upsample(x), skips.pop()], axis=-1))
        return self.head(x, activation=None).astype(jnp.float32)


def volumes(rng: np.random.Generator, batch: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The inputs, and the balls as 0 and 1; both `(batch, size, size, size, 1)`."""
    voxels = np.moveaxis(np.indices((size, size, size)), 0, -1) / size
    to_ball, to_cube = voxels - rng.uniform(0.2, 0.8, (2, batch, 1, 1, 1, 3))
    ball = np.linalg.norm(to_ball, axis=-1, keepdims=True) < 0.3
    cube = abs(to_cube).max(axis=-1, keepdims=True) < 0.12
    x = (ball | cube) + rng.normal(0, 0.5, ball.shape)
    return x.astype(np.float32), ball.astype(np.float32)


@nnx.jit
def train_step(model: UNet, optimizer: nnx.Optimizer, x: jax.Array, balls: jax.Array) -> jax.Array:
    def loss(model: UNet) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(model(x), balls).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--upsampling", choices=["trilinear", "transposed"], default="trilinear")
    parser.add_argument("--widths", type=int, nargs="+", default=[8, 16, 32])
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args(argv)
    if args.size % 2 ** (len(args.widths) - 1):
        parser.error(f"--size must halve evenly {len(args.widths) - 1} times")

    model = UNet(args.widths, args.upsampling, nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    rng = np.random.default_rng(0)
    for step in range(args.steps):
        x, balls = volumes(rng, 2, args.size)
        loss = train_step(model, optimizer, jnp.asarray(x, args.dtype), balls)
        print(f"step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
