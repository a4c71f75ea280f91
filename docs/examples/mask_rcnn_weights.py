"""Weights for mask_rcnn.py, with the names and layouts of torchvision's `state_dict`."""

import math

import numpy as np
from safetensors.numpy import load_file

from docs.examples import resnet

Weights = dict[str, np.ndarray]


def load(path: str) -> Weights:
    """From a safetensors file, or from one that `torch.save` wrote, which needs PyTorch."""
    if path.endswith(".safetensors"):
        return {name: array.astype(np.float32) for name, array in load_file(path).items()}
    import torch

    saved = torch.load(path, map_location="cpu", weights_only=True)
    return {name: tensor.float().numpy() for name, tensor in saved.items()}


def seeded(classes: int = 91) -> Weights:
    """timm's trained backbone under random heads, which find nothing real."""
    weights = {
        f"backbone.body.{name}": array
        for name, array in resnet.checkpoint().items()
        if not name.startswith("fc.") and not name.endswith("num_batches_tracked")
    }
    rng = np.random.default_rng(0)

    def add(name: str, *shape: int, gain: float = 1.0) -> None:
        deviation = gain / math.sqrt(math.prod(shape[1:]))
        weights[f"{name}.weight"] = deviation * rng.standard_normal(shape, np.float32)
        weights[f"{name}.bias"] = 0.01 * rng.standard_normal(shape[0], np.float32)

    for i in range(4):
        add(f"backbone.fpn.inner_blocks.{i}.0", 256, 64 * 2**i, 1, 1)
        add(f"backbone.fpn.layer_blocks.{i}.0", 256, 256, 3, 3)
        add(f"roi_heads.mask_head.{i}.0", 256, 256, 3, 3, gain=1.4)
    # These gains spread the scores and move the boxes by a fraction of their size.
    add("rpn.head.conv.0.0", 256, 256, 3, 3)
    add("rpn.head.cls_logits", 3, 256, 1, 1)
    add("rpn.head.bbox_pred", 3 * 4, 256, 1, 1, gain=0.1)
    add("roi_heads.box_head.fc6", 1024, 256 * 7 * 7)
    add("roi_heads.box_head.fc7", 1024, 1024)
    add("roi_heads.box_predictor.cls_score", classes, 1024)
    add("roi_heads.box_predictor.bbox_pred", classes * 4, 1024, gain=0.5)
    add("roi_heads.mask_predictor.conv5_mask", 256, 256, 2, 2, gain=2)
    add("roi_heads.mask_predictor.mask_fcn_logits", classes, 256, 1, 1)
    return weights
