"""Each network with random weights and an input. To profile one:

apply, params, x = workloads.load("ResNet-50")
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import contestant
from benchmarks.networks import architectures
from benchmarks.networks import shared_architectures as shared
from benchmarks.networks.layers import Layers, Shape, Weights

Params = list[Weights]
Apply = Callable[[Params, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Network:
    define: Callable[[Layers, jax.Array], jax.Array]
    # torchvision's name for it, if it has one.
    torchvision: str | None = None
    example_shape: Shape = (224, 224, 3)
    train_batch: int = 8


SUITES = {
    "convnets": {
        "ResNet-18": Network(architectures.resnet18, "resnet18"),
        "ResNet-50": Network(architectures.resnet50, "resnet50"),
        "MobileNetV2": Network(architectures.mobilenet_v2, "mobilenet_v2"),
        "EfficientNet-B0": Network(architectures.efficientnet_b0, "efficientnet_b0"),
        "ConvNeXt-T": Network(architectures.convnext_tiny, "convnext_tiny"),
        "R3D-18": Network(architectures.r3d18, "r3d_18", (8, 112, 112, 3), train_batch=2),
        "2-D U-Net": Network(shared.unet2d, None, train_batch=2),
        "3-D U-Net": Network(shared.unet3d, None, (32, 64, 64, 1), train_batch=2),
    },
    "transformers": {
        "ViT-S": Network(shared.vit_small),
        "ViT-S blocks, 1369 tokens": Network(shared.vit_blocks, None, (518, 518, 3), train_batch=2),
        "Swin-T": Network(shared.swin_tiny),
        "SegFormer-B0": Network(shared.segformer_b0, None, (512, 512, 3), train_batch=2),
        "DDPM U-Net": Network(shared.ddpm_unet, None, (64, 64, 3)),
        "Detector": Network(shared.detector, None, (640, 640, 3), train_batch=2),
    },
    "others": {
        "MLP-Mixer-S": Network(shared.mixer_small),
        "MobileViT": Network(shared.mobilevit, None, (256, 256, 3)),
        "MobileNetV3": Network(architectures.mobilenet_v3_large, "mobilenet_v3_large"),
        "RegNetY-800MF": Network(architectures.regnet_y_800mf, "regnet_y_800mf"),
        "DenseNet-121": Network(architectures.densenet121, "densenet121"),
        "ResNeXt-50": Network(architectures.resnext50, "resnext50_32x4d"),
        "VGG-11": Network(architectures.vgg11, "vgg11"),
    },
}
NETWORKS = {name: network for suite in SUITES.values() for name, network in suite.items()}
# Those that are raced in bfloat16 and int8 by default.
NARROW = (
    "ResNet-50",
    "MobileNetV2",
    "EfficientNet-B0",
    "ConvNeXt-T",
    "2-D U-Net",
    "ViT-S",
    "Detector",
)
# Zeros have an error of 1, and an unrelated result one of 1.4.
_GARBAGE = 0.7
_SAMPLES = 16


class Workload(NamedTuple):
    apply: Apply
    params: Params
    x: jax.Array


def load(
    name: str, batch: int = 1, *, train: bool = False, example_shape: Shape | None = None
) -> Workload:
    """With `train`, batch norms use the batch's statistics, and `params` has no stored ones."""
    network, rng, params = NETWORKS[name], np.random.default_rng(0), []

    def draw(**shapes: Shape) -> Weights:
        params.append({kind: _draw(rng, kind, shape) for kind, shape in shapes.items()})
        return {kind: jnp.empty(shape, np.float32) for kind, shape in shapes.items()}

    def apply(params: Params, x: jax.Array) -> jax.Array:
        remaining = iter(params)
        return network.define(Layers(lambda **_: next(remaining), train), x)

    # From a generator of its own, so that the weights are the same at every batch size.
    x = images((batch, *(example_shape or network.example_shape)), seed=1)
    jax.eval_shape(lambda x: network.define(Layers(draw, train), x), x)
    return Workload(apply, *jax.device_put((params, x)))


def images(shape: Shape, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def samples(workload: Workload) -> list[np.ndarray]:
    """Batches for a quantizer to observe, without the one that is raced."""
    count = math.ceil(_SAMPLES / len(workload.x))
    return [images(workload.x.shape, seed=2 + number) for number in range(count)]


def _draw(rng: np.random.Generator, kind: str, shape: Shape) -> np.ndarray:
    """Values with which the signal neither dies out nor overflows."""
    if kind == "split_kernel":
        centre, radius = 0, math.sqrt(3 / shape[0])
    elif kind.endswith("kernel"):
        inputs = shape[-2] if kind == "transposed_kernel" else math.prod(shape[:-1])
        centre, radius = 0, math.sqrt(6 / inputs)
    else:
        centre, radius = (1, 0.5) if kind in ("scale", "variance") else (0, 0.2)
    return (rng.random(shape, np.float32) - 0.5) * (2 * radius) + centre


def labels(workload: Workload) -> jax.Array:
    """A class for each image, or for each pixel of a segmentation."""
    *shape, classes = jax.eval_shape(*workload).shape
    return jax.device_put(np.random.default_rng(1).integers(classes, size=shape, dtype=np.int32))


def training_step(apply: Apply) -> Callable[[Params, jax.Array, jax.Array], Any]:
    """From `params`, `x` and `labels` to the cross-entropy and all its gradients."""

    def loss(params: Params, x: jax.Array, labels: jax.Array) -> jax.Array:
        scores = jax.nn.log_softmax(apply(params, x))
        return -jnp.take_along_axis(scores, labels[..., None], -1).mean()

    return jax.value_and_grad(loss)


def training_results(loss: Any, gradients: list[dict[str, Any]]) -> dict[str, Any]:
    """What contestants must agree on."""
    return {"loss": loss} | {
        f"{kind} of layer {number}": np.asarray(layer[kind])
        for number, layer in enumerate(gradients)
        for kind in sorted(layer)
    }


def distance(entry: contestant.Contestant, expected: dict[str, Any]) -> float:
    """How far a float32 contestant is from ours. It raises if they disagree."""
    return contestant.checked_distance(entry, expected, _tolerance, _floor)


def narrow_error(entry: contestant.Contestant, expected: dict[str, Any]) -> float:
    """The relative L2 distance from float32, of the output or of all gradients together.

    It raises for garbage. Batch statistics magnify roundings, so gradients need only be finite.
    """
    found = entry.results(entry.run())

    def error(names: Sequence[str]) -> float:
        if any(np.shape(found[name]) != np.shape(expected[name]) for name in names):
            return math.inf
        theirs, exact = (np.concatenate([np.ravel(r[n]) for n in names]) for r in (found, expected))
        return math.sqrt(np.square(theirs - exact).sum() / np.square(exact).sum())

    overall = error([name for name in expected if name != "loss"])
    decisive = error(["loss"]) if "loss" in expected else overall
    if not (decisive < _GARBAGE and math.isfinite(overall)):
        raise AssertionError(f"{entry.name} differs from float32 by {max(overall, decisive):.1e}")
    return overall


def _tolerance(result: str) -> float:
    """A rounding can flip a ReLU or a maximum, which moves the gradients but not the loss.

    Through ResNet-50's batch statistics, that alone moves a gradient by several percent.
    """
    return 1e-3 if result in ("y", "loss") else 0.15


def _floor(result: str, results: dict[str, Any]) -> float:
    """The gradient of a bias that a later norm removes is nothing but rounding.

    Those measured up to 2e-6 of their layer's largest gradient, and all others at least 0.08.
    """
    layer = result.rpartition(" of ")[2]
    together = (array for name, array in results.items() if name.rpartition(" of ")[2] == layer)
    return 1e-3 * max(map(contestant.magnitude, together))
