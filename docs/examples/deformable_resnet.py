"""Makes a trained ResNet-18 deformable, and trains only the offsets to recognise a tilted picture.

Usage: python -m docs.examples.deformable_resnet [PICTURE] [--output=sampling.png]
"""

import argparse
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

import jaxkernels as jk
from docs.examples import resnet
from docs.examples.resnet import NCHW


class OffsetParam(nnx.Param):
    """A type of its own lets the optimiser leave the other parameters alone."""


class DeformConv(nnx.Module):
    """A modulated deformable 3x3 layer that starts out equal to `conv`."""

    def __init__(self, conv: resnet.Conv):
        self.weight, self.stride = conv.weight, conv.stride
        # Two offsets and a mask for each of the nine taps.
        self.offset_weight = OffsetParam(jnp.zeros((27, *conv.weight.shape[1:])))
        self.offset_bias = OffsetParam(jnp.zeros(27))

    def offset_and_mask(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        weight, bias = self.offset_weight[...], self.offset_bias[...]
        y = jk.conv2d(x, weight, bias, stride=self.stride, padding=1, data_format=NCHW)
        # Doubled, so that the mask starts at 1.
        return y[:, :18], 2 * jk.sigmoid(y[:, 18:])

    def __call__(self, x: jax.Array) -> jax.Array:
        offset, mask = self.offset_and_mask(x)
        return jk.deform_conv2d(
            x, offset, self.weight[...], mask=mask, stride=self.stride, padding=1, data_format=NCHW
        )


def make_deformable(*blocks: resnet.Block) -> None:
    for block in blocks:
        block.conv1, block.conv2 = DeformConv(block.conv1), DeformConv(block.conv2)


def tilt(picture: jax.Array, degrees: list[float]) -> jax.Array:
    """A rotated copy for each angle."""
    angles = np.radians(degrees, dtype=np.float32)
    cos, sin, zero = np.cos(angles), np.sin(angles), np.zeros_like(angles)
    theta = np.moveaxis(np.array([[cos, -sin, zero], [sin, cos, zero]]), -1, 0)
    grid = jk.affine_grid(theta, picture.shape[2:])
    copies = picture.repeat(len(degrees), axis=0)
    return jk.grid_sample(copies, grid, boundary="border", data_format=NCHW)


@nnx.jit
def train_step(
    model: resnet.ResNet18, optimizer: nnx.Optimizer, x: jax.Array, labels: jax.Array
) -> jax.Array:
    def loss(model: resnet.ResNet18) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    value, gradients = nnx.value_and_grad(loss, argnums=nnx.DiffState(0, OffsetParam))(model)
    optimizer.update(model, gradients)
    return value


def train(model: resnet.ResNet18, x: jax.Array, labels: jax.Array, steps: int) -> Iterator[float]:
    """Yields the loss before each step."""
    optimizer = nnx.Optimizer(model, optax.adam(1e-4), wrt=OffsetParam)
    for _ in range(steps):
        yield float(train_step(model, optimizer, x, labels))


@nnx.jit
def sample_points(model: resnet.ResNet18, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Where the last stage's first layer samples, in the picture's pixels.

    Returns the usual and the moved points, `(N, 9, [y, x], h, w)`, and the mask, `(N, 9, h, w)`.
    """
    layer = model.layer4[0].conv1
    offset, mask = layer.offset_and_mask(model.features(x, stages=3))
    offset = offset.reshape(len(x), 9, 2, *offset.shape[2:])
    taps = np.indices((3, 3), np.float32).reshape(2, 9, 1, 1).swapaxes(0, 1) - 1
    centres = layer.stride * np.indices(offset.shape[3:], np.float32)
    usual = jnp.broadcast_to(centres + taps, offset.shape)
    # Three stages leave one feature for every 16 pixels.
    return 16 * usual, 16 * (usual + offset), mask


def draw(model: resnet.ResNet18, pictures: jax.Array) -> Figure:
    """The taps of the central output: rings at their usual places, dots sized by the mask."""
    points = sample_points(model, resnet.normalise(pictures))
    central = [np.asarray(a)[..., a.shape[-2] // 2, a.shape[-1] // 2] for a in points]
    figure = Figure((2 * len(pictures), 2), dpi=90, layout="constrained")
    panels = figure.subplots(1, len(pictures), squeeze=False)[0]
    for axes, picture, usual, moved, mask in zip(
        panels, np.asarray(pictures), *central, strict=True
    ):
        axes.imshow(picture.mean(0), cmap="gray", vmin=0, vmax=1.5, interpolation="nearest")
        axes.plot(*np.stack([usual, moved]).transpose(2, 0, 1)[::-1], color="orange", linewidth=1)
        axes.scatter(*usual.T[::-1], s=14, facecolors="none", edgecolors="cyan", linewidths=0.8)
        axes.scatter(*moved.T[::-1], s=14 * mask, color="orange", zorder=3)
        axes.set_axis_off()
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--blocks", type=int, default=4, choices=range(2, 9), help="from the end")
    parser.add_argument("--output", default="sampling.png")
    args = parser.parse_args(argv)

    model, picture = resnet.pretrained(), resnet.read_picture(args.picture, args.size)
    upright = resnet.normalise(picture)
    logits = resnet.predict(model, upright)
    blocks = [*model.layer1, *model.layer2, *model.layer3, *model.layer4]
    make_deformable(*blocks[-args.blocks :])
    change = abs(resnet.predict(model, upright) - logits).max()
    print(f"the swap changed the logits by {change:.1e}")

    pictures = tilt(picture, [-70, -35, 35, 70])
    labels = logits.argmax(-1).repeat(len(pictures))
    for step, loss in enumerate(train(model, resnet.normalise(pictures), labels, args.steps)):
        print(f"step {step}: loss {loss:.4f}")
    draw(model, pictures).savefig(args.output)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
