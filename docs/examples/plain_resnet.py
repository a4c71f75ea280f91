"""Classifies a picture with timm's ResNet-18 in plain Flax, before and after `jk.prepare`.

Usage: python -m docs.examples.plain_resnet [PICTURE]
"""

import argparse

import jax
import jax.numpy as jnp
from flax import nnx

import jaxkernels as jk
from docs.examples import resnet


def _conv(inputs: int, outputs: int, kernel: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    size, padding = (kernel, kernel), kernel // 2
    return nnx.Conv(inputs, outputs, size, stride, padding=padding, use_bias=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs):
        self.conv1 = _conv(inputs, outputs, 3, stride, rngs)
        self.bn1 = nnx.BatchNorm(outputs, rngs=rngs)
        self.conv2 = _conv(outputs, outputs, 3, 1, rngs)
        self.bn2 = nnx.BatchNorm(outputs, rngs=rngs)
        self.downsample = nnx.List()
        if stride > 1:
            self.downsample.append(_conv(inputs, outputs, 1, stride, rngs))
            self.downsample.append(nnx.BatchNorm(outputs, rngs=rngs))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet18(nnx.Module):
    """Takes normalised `(N, H, W, 3)`. Nothing in it is from jaxkernels."""

    def __init__(self, rngs: nnx.Rngs):
        def stage(inputs: int, outputs: int, stride: int) -> nnx.List:
            first = Block(inputs, outputs, stride, rngs)
            return nnx.List([first, Block(outputs, outputs, 1, rngs)])

        self.conv1 = _conv(3, 64, 7, 2, rngs)
        self.bn1 = nnx.BatchNorm(64, rngs=rngs)
        self.layer1 = stage(64, 64, 1)
        self.layer2 = stage(64, 128, 2)
        self.layer3 = stage(128, 256, 2)
        self.layer4 = stage(256, 512, 2)
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), [(1, 1), (1, 1)])
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def pretrained() -> ResNet18:
    weights = resnet.checkpoint()
    graph, state = nnx.split(nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0))))
    for path, variable in nnx.to_flat_state(state):
        weight = weights[resnet.torch_name(path).replace("kernel", "weight")]
        # PyTorch has (outputs, inputs, *window), and Flax (*window, inputs, outputs).
        weight = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
        variable.set_value(jnp.asarray(weight))
    model = nnx.merge(graph, state)
    model.eval()
    return model


def read_picture(path: str | None = None) -> jax.Array:
    return resnet.normalise(resnet.read_picture(path, 224)).transpose(0, 2, 3, 1)


def top_five(logits: jax.Array) -> list[int]:
    return jax.lax.top_k(logits[0], 5)[1].tolist()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?")
    model, x = pretrained(), read_picture(parser.parse_args(argv).picture)
    print("Flax:    ", top_five(resnet.predict(model, x)))
    print("prepared:", top_five(jk.prepare(model)(x)))


if __name__ == "__main__":
    main()
