"""Classifies a picture with timm's ResNet-18, whose PyTorch weights go in untransposed.

Usage: python -m docs.examples.resnet [PICTURE]
"""

import argparse
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from PIL import Image
from safetensors.numpy import load_file

import jaxkernels as jk

NCHW = "channels_first"
# From the checkpoint's config.json.
_CROP_FRACTION = 0.95
# What PyTorch calls the variables of Flax's batch norm.
_TORCH_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var"}


class Conv(nnx.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int, rngs: nnx.Rngs):
        shape = (outputs, inputs, kernel, kernel)
        self.weight = nnx.Param(rngs.normal(shape) * math.sqrt(2 / math.prod(shape[1:])))
        self.stride, self.padding = stride, kernel // 2

    def __call__(self, x: jax.Array) -> jax.Array:
        return jk.conv2d(
            x, self.weight[...], stride=self.stride, padding=self.padding, data_format=NCHW
        )


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs):
        self.weight = nnx.Param(rngs.normal((outputs, inputs)) / math.sqrt(inputs))
        self.bias = nnx.Param(jnp.zeros(outputs))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.weight[...].T + self.bias[...]


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs):
        self.conv1: nnx.Module = Conv(inputs, outputs, 3, stride, rngs)
        self.bn1 = nnx.BatchNorm(outputs, axis=1, rngs=rngs)
        self.conv2: nnx.Module = Conv(outputs, outputs, 3, 1, rngs)
        self.bn2 = nnx.BatchNorm(outputs, axis=1, rngs=rngs)
        self.downsample = nnx.List()
        if stride > 1:
            self.downsample.append(Conv(inputs, outputs, 1, stride, rngs))
            self.downsample.append(nnx.BatchNorm(outputs, axis=1, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(jk.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return jk.relu(x + y)


class ResNet18(nnx.Module):
    """Takes normalised `(N, 3, H, W)`. Its layers have the checkpoint's names."""

    def __init__(self, rngs: nnx.Rngs):
        def stage(inputs: int, outputs: int, stride: int) -> nnx.List:
            return nnx.List(
                [Block(inputs, outputs, stride, rngs), Block(outputs, outputs, 1, rngs)]
            )

        self.conv1 = Conv(3, 64, 7, 2, rngs)
        self.bn1 = nnx.BatchNorm(64, axis=1, rngs=rngs)
        self.layer1 = stage(64, 64, 1)
        self.layer2 = stage(64, 128, 2)
        self.layer3 = stage(128, 256, 2)
        self.layer4 = stage(256, 512, 2)
        self.fc = Linear(512, 1000, rngs)

    def features(self, x: jax.Array, stages: int = 4) -> jax.Array:
        x = jk.relu(self.bn1(self.conv1(x)))
        x = jk.max_pool(x, (3, 3), stride=2, padding=1, data_format=NCHW)
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4)[:stages]:
            for block in stage:
                x = block(x)
        return x

    def __call__(self, x: jax.Array) -> jax.Array:
        features = self.features(x)
        return self.fc(jk.global_avg_pool(features, rank=2, keepdims=False, data_format=NCHW))


def torch_name(path: tuple[str | int, ...]) -> str:
    return ".".join(_TORCH_NAMES.get(str(part), str(part)) for part in path)


def checkpoint() -> dict[str, np.ndarray]:
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def pretrained() -> ResNet18:
    weights = checkpoint()
    graph, state = nnx.split(nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0))))
    for path, variable in nnx.to_flat_state(state):
        variable.set_value(jnp.asarray(weights[torch_name(path)]))
    model = nnx.merge(graph, state)
    model.eval()
    return model


def read_pixels(path: str | None) -> np.ndarray:
    """uint8 `(height, width, 3)`. By default, Matplotlib's portrait."""
    with Image.open(path or cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)) as file:
        return np.asarray(file.convert("RGB"))


def read_picture(path: str | None, size: int) -> jax.Array:
    """The central square that timm evaluates this checkpoint on: `(1, 3, size, size)` in [0, 1]."""
    pixels, short = read_pixels(path), math.floor(size / _CROP_FRACTION)
    height, width = (short * extent // min(pixels.shape[:2]) for extent in pixels.shape[:2])
    resized = jk.compat.pillow.resize(pixels, (width, height), "bicubic")
    top, left = (round((extent - size) / 2) for extent in (height, width))
    return resized[top : top + size, left : left + size].transpose(2, 0, 1)[None] / 255


def normalise(pictures: jax.Array) -> jax.Array:
    """By ImageNet's mean and deviation, as in training."""
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return (pictures - mean.reshape(1, 3, 1, 1)) / deviation.reshape(1, 3, 1, 1)


@nnx.jit
def predict(model: ResNet18, x: jax.Array) -> jax.Array:
    return model(x)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?")
    parser.add_argument("--size", type=int, default=224)
    args = parser.parse_args(argv)
    logits = predict(pretrained(), normalise(read_picture(args.picture, args.size)))
    for probability, label in zip(*jax.lax.top_k(jax.nn.softmax(logits[0]), 3), strict=True):
        print(f"ImageNet class {label}: {probability:.1%}")


if __name__ == "__main__":
    main()
