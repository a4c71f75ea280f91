"""Finds objects and their masks with torchvision's Mask R-CNN on a ResNet-18 pyramid, in one jit.

Usage: python -m docs.examples.mask_rcnn [PICTURE] [--checkpoint=PATH]
"""

import argparse
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxkernels as jk
from docs.examples import mask_rcnn_weights, resnet
from docs.examples.mask_rcnn_weights import Weights


class Settings(NamedTuple):
    """torchvision's defaults."""

    min_size: int = 800
    max_size: int = 1333
    proposals: int = 1000  # From each level before suppression, and in all after it.
    detections: int = 100
    score_threshold: float = 0.05


class Detections(NamedTuple):
    """By falling score. Rows past the last object have the label -1, and are otherwise zero."""

    labels: jax.Array
    scores: jax.Array
    boxes: jax.Array
    masks: jax.Array


class Conv(nnx.Module):
    """The checkpoint's convolution `name`, with any frozen batch `norm` folded into it."""

    def __init__(self, weights: Weights, name: str, norm: str | None = None, stride: int = 1):
        kernel = weights.pop(f"{name}.weight").transpose(2, 3, 1, 0)
        bias = weights.pop(f"{norm or name}.bias")
        if norm:
            mean, variance = (weights.pop(f"{norm}.running_{part}") for part in ("mean", "var"))
            scale = weights.pop(f"{norm}.weight") / np.sqrt(variance + 1e-5)
            kernel, bias = kernel * scale, bias - mean * scale
        self.kernel, self.bias = nnx.Param(jnp.asarray(kernel)), nnx.Param(jnp.asarray(bias))
        self.stride, self.padding = stride, len(kernel) // 2

    def __call__(self, x: jax.Array, activation: str | None = None) -> jax.Array:
        options = {"stride": self.stride, "padding": self.padding, "activation": activation}
        return jk.conv2d(x, self.kernel, self.bias, **options)


class Linear(nnx.Module):
    """The checkpoint's linear layer `name`. An `image` input is flattened channels-last here."""

    def __init__(self, weights: Weights, name: str, image: tuple[int, ...] = (-1,)):
        weight, bias = weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias")
        kernel = np.moveaxis(weight.reshape(len(bias), *image), 1, -1).reshape(len(bias), -1).T
        self.kernel, self.bias = nnx.Param(jnp.asarray(kernel)), nnx.Param(jnp.asarray(bias))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x.reshape(len(x), -1) @ self.kernel[...] + self.bias[...]


class Block(nnx.Module):
    def __init__(self, weights: Weights, name: str):
        stride = 2 if f"{name}.downsample.0.weight" in weights else 1
        self.conv1 = Conv(weights, f"{name}.conv1", f"{name}.bn1", stride)
        self.conv2 = Conv(weights, f"{name}.conv2", f"{name}.bn2")
        shortcut = f"{name}.downsample.0", f"{name}.downsample.1"
        self.shortcut = Conv(weights, *shortcut, stride) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.conv2(self.conv1(x, "relu"))
        return jk.relu(y + (self.shortcut(x) if self.shortcut else x))


class Backbone(nnx.Module):
    """From one image to a feature pyramid with strides of 4, 8, 16, 32 and 64."""

    def __init__(self, weights: Weights):
        body, fpn = "backbone.body", "backbone.fpn"
        self.stem = Conv(weights, f"{body}.conv1", f"{body}.bn1", stride=2)
        self.stages = nnx.List(
            nnx.List(Block(weights, f"{body}.layer{i + 1}.{j}") for j in range(2)) for i in range(4)
        )
        self.lateral = nnx.List(Conv(weights, f"{fpn}.inner_blocks.{i}.0") for i in range(4))
        self.smooth = nnx.List(Conv(weights, f"{fpn}.layer_blocks.{i}.0") for i in range(4))

    def __call__(self, image: jax.Array) -> list[jax.Array]:
        x, levels = jk.max_pool(self.stem(image[None], "relu"), (3, 3), stride=2, padding=1), []
        for (first, second), lateral in zip(self.stages, self.lateral, strict=True):
            x = second(first(x))
            levels.append(lateral(x))
        for i in (2, 1, 0):
            levels[i] += jk.interpolate(levels[i + 1], scale=(2, 2), method="nearest")
        levels = [smooth(x) for smooth, x in zip(self.smooth, levels, strict=True)]
        return [*levels, levels[-1][:, ::2, ::2]]


def decode(deltas: jax.Array, anchors: jax.Array, size: Sequence[int]) -> jax.Array:
    """Moves and scales each anchor, and clips it to an image of `size`."""
    extent = anchors[..., 2:] - anchors[..., :2]
    centre = deltas[..., :2] * extent + (anchors[..., :2] + extent / 2)
    half = jnp.exp(deltas[..., 2:].clip(max=math.log(1000 / 16))) * extent / 2
    return jnp.concatenate([centre - half, centre + half], -1).clip(0, np.tile(size[::-1], 2))


def choose(
    boxes: jax.Array, scores: jax.Array, classes: jax.Array, least_side: float, **options: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The boxes, scores and classes that suppression keeps, padded with 0, 0 and -1."""
    is_large = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= least_side
    kept = jk.nms(boxes, jnp.where(is_large, scores, jnp.nan), classes=classes, **options)
    found = kept >= 0
    return boxes[kept] * found[:, None], scores[kept] * found, jnp.where(found, classes[kept], -1)


class RegionProposals(nnx.Module):
    def __init__(self, weights: Weights):
        self.conv = Conv(weights, "rpn.head.conv.0.0")
        self.objectness = Conv(weights, "rpn.head.cls_logits")
        self.deltas = Conv(weights, "rpn.head.bbox_pred")

    def __call__(
        self, pyramid: list[jax.Array], size: Sequence[int], count: int
    ) -> tuple[jax.Array, jax.Array]:
        """`count` boxes, and the batch index of each: 0, or -1 for padding."""
        candidates, padded = [], 4 * np.array(pyramid[0].shape[1:3])
        for level, features in enumerate(pyramid):
            hidden = self.conv(features, "relu")
            logits = self.objectness(hidden)[0]
            best, places = jax.lax.top_k(logits.ravel(), min(count, logits.size))
            row, column, ratio = jnp.unravel_index(places, logits.shape)
            centres = (jnp.stack([row, column], 1) * (padded // logits.shape[:2]))[:, ::-1]
            halves = jnp.array(np.round(2 ** (4 + level) * np.sqrt([[2, 0.5], [1, 1], [0.5, 2]])))
            anchors = jnp.hstack([centres - halves[ratio], centres + halves[ratio]])
            boxes = decode(self.deltas(hidden).reshape(-1, 4)[places], anchors, size)
            candidates.append((boxes, jk.sigmoid(best), jnp.full_like(places, level)))
        joined = map(jnp.concatenate, zip(*candidates, strict=True))
        boxes, _, levels = choose(*joined, 1e-3, iou_threshold=0.7, max_outputs=count)
        return boxes, levels.clip(max=0)


def pool(pyramid: list[jax.Array], boxes: jax.Array, images: jax.Array, side: int) -> jax.Array:
    options = {"spatial_scales": (1 / 4, 1 / 8, 1 / 16, 1 / 32), "sampling_ratio": 2}
    return jk.multiscale_roi_align(
        pyramid[:4], boxes, images, (side, side), aligned=False, **options
    )


class BoxHead(nnx.Module):
    def __init__(self, weights: Weights):
        self.fc6 = Linear(weights, "roi_heads.box_head.fc6", image=(-1, 7, 7))
        self.fc7 = Linear(weights, "roi_heads.box_head.fc7")
        self.logits = Linear(weights, "roi_heads.box_predictor.cls_score")
        self.deltas = Linear(weights, "roi_heads.box_predictor.bbox_pred")

    def __call__(self, regions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each region's score and deltas for each class but the background."""
        x = jk.relu(self.fc7(jk.relu(self.fc6(regions))))
        deltas = self.deltas(x).reshape(len(x), -1, 4) / np.float32([10, 10, 5, 5])
        return jax.nn.softmax(self.logits(x))[:, 1:], deltas[:, 1:]


class MaskHead(nnx.Module):
    def __init__(self, weights: Weights):
        self.convs = nnx.List(Conv(weights, f"roi_heads.mask_head.{i}.0") for i in range(4))
        self.upsample = Conv(weights, "roi_heads.mask_predictor.conv5_mask")
        self.logits = Linear(weights, "roi_heads.mask_predictor.mask_fcn_logits")

    def __call__(self, x: jax.Array, labels: jax.Array) -> jax.Array:
        """Each region's mask, for its own label alone."""
        for conv in self.convs:
            x = conv(x, "relu")
        x = jk.relu(jk.conv_transpose2d(x, self.upsample.kernel, self.upsample.bias, stride=2))
        logits = jnp.einsum("kyxc,ck->kyx", x, self.logits.kernel[:, labels])
        return jk.sigmoid(logits + self.logits.bias[labels, None, None])


def paste(masks: jax.Array, boxes: jax.Array, size: Sequence[int]) -> jax.Array:
    """As torchvision does: with a border around each mask, over a box of whole pixels."""
    centre, half = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    half *= 1 + 2 / masks.shape[-1]
    whole = jnp.hstack([jnp.trunc(centre - half), jnp.trunc(centre + half) + 1])
    return jk.paste_masks(jnp.pad(masks, ((0, 0), (1, 1), (1, 1))), whole, size)


class MaskRCNN(nnx.Module):
    """`weights` has the names and layouts of torchvision's `state_dict`."""

    def __init__(self, weights: Weights, settings: Settings):
        # Each layer takes its own weights out of this.
        unused = {name: x for name, x in weights.items() if "num_batches_tracked" not in name}
        self.backbone, self.propose = Backbone(unused), RegionProposals(unused)
        self.box_head, self.mask_head = BoxHead(unused), MaskHead(unused)
        self.settings = nnx.static(settings)
        if unused:
            raise ValueError(f"the checkpoint is of another model: this one has no {min(unused)}")

    def __call__(self, pixels: jax.Array) -> Detections:
        """The objects in a uint8 `(height, width, 3)` picture."""
        settings, original = self.settings, pixels.shape[:2]
        scale = min(settings.min_size / min(original), settings.max_size / max(original))
        size = [int(extent * scale) for extent in original]
        x = resnet.normalise(pixels.transpose(2, 0, 1)[None] / 255)
        x = jk.compat.torch.interpolate(x, size, mode="bilinear")[0].transpose(1, 2, 0)
        pyramid = self.backbone(jnp.pad(x, ((0, -size[0] % 32), (0, -size[1] % 32), (0, 0))))

        proposals, images = self.propose(pyramid, size, settings.proposals)
        scores, deltas = self.box_head(pool(pyramid, proposals, images, 7))
        # A padding proposal decodes to empty boxes, which are too small to be chosen.
        boxes, scores, labels = choose(
            decode(deltas, proposals[:, None], size).reshape(-1, 4),
            scores.ravel(),
            jnp.tile(jnp.arange(scores.shape[1]) + 1, len(scores)),
            least_side=1e-2,
            iou_threshold=0.5,
            score_threshold=settings.score_threshold,
            max_outputs=settings.detections,
        )

        masks = self.mask_head(pool(pyramid, boxes, labels.clip(max=0), 14), labels)
        boxes *= np.tile(np.divide(original, size)[::-1], 2)
        masks = paste(masks * (labels >= 0)[:, None, None], boxes, original)
        return Detections(labels, scores, boxes, masks)


@nnx.jit
def detect(model: MaskRCNN, pixels: jax.Array) -> Detections:
    return model(pixels)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?")
    parser.add_argument("--checkpoint", help="torchvision's state_dict; else the heads are random")
    for name, default in Settings._field_defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    args = vars(parser.parse_args(argv))
    pixels, path = resnet.read_pixels(args.pop("picture")), args.pop("checkpoint")
    weights = mask_rcnn_weights.load(path) if path else mask_rcnn_weights.seeded()
    found = jax.device_get(detect(MaskRCNN(weights, Settings(**args)), pixels))
    for label, score, box, mask in zip(*found, strict=True):
        if label >= 0:
            corners = ", ".join(f"{corner:.1f}" for corner in box)
            print(f"class {label}: {score:.1%} in ({corners}), {(mask > 0.5).sum()} pixels")


if __name__ == "__main__":
    main()
