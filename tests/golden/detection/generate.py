"""Records what torchvision, PyTorch and Pillow return for tests/helpers/detection_cases.py.

PYTHONPATH=tests/helpers python tests/golden/detection/generate.py
"""

import detection_cases as cases
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import ops
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.models.optical_flow.raft import CorrBlock
from torchvision.transforms.v2 import functional as transforms


def _nms(threshold, boxes, scores, classes):
    """Class by class. `batched_nms` may shift the classes apart instead, which rounds the boxes."""
    members = [torch.where(classes == label)[0] for label in classes.unique()]
    kept = torch.cat([m[ops.nms(boxes[m], scores[m], threshold)] for m in members]).sort().values
    kept = kept[scores[kept].sort(descending=True, stable=True).indices]
    return F.pad(kept, (0, len(boxes) - len(kept)), value=-1)


def _suppressions():
    images = list(zip(*map(torch.from_numpy, cases.nms_inputs()), strict=True))
    for name, factor in (("nms", 0), ("nms_by_class", 1)):
        kept = [[_nms(t, b, s, factor * c) for b, s, c in images] for t in cases.NMS_THRESHOLDS]
        yield name, np.int16(kept)


def _overlaps():
    a, b = map(torch.from_numpy, cases.IOU_BOXES)
    yield "iou", ops.box_iou(a, b)
    yield "giou", ops.generalized_box_iou(a, b)


def _pastes():
    masks, boxes = map(torch.from_numpy, cases.PASTE_INPUTS)
    x1, y1, x2, y2 = boxes.double().T[..., None, None]
    height, width = cases.PASTE_SIZE
    across = (torch.arange(width) + 0.5 - x1) / (x2 - x1)
    down = (torch.arange(height)[:, None] + 0.5 - y1) / (y2 - y1)
    grid = (2 * torch.stack(torch.broadcast_tensors(across, down), -1) - 1).clamp(-9, 9)
    yield "paste", F.grid_sample(masks[:, None].double(), grid, align_corners=False)[:, 0].float()
    upright = (boxes[:, 2:] > boxes[:, :2]).all(1) & (boxes[:, :2] < 20).all(1) & (boxes > 0).all(1)
    yield "upright", upright
    pasted = paste_masks_in_image(masks[upright, None], boxes[upright], cases.PASTE_SIZE)
    yield "paste_as_torchvision", pasted[:, 0]


def _pyramids():
    features, boxes, _ = cases.pyramid_inputs()
    levels = {str(i): torch.from_numpy(x).permute(0, 3, 1, 2) for i, x in enumerate(features)}
    for ratio in cases.PYRAMID_RATIOS:
        pool = ops.MultiScaleRoIAlign(list(levels), (3, 2), ratio or 0)
        y = pool(levels, list(torch.from_numpy(boxes).chunk(2)), [cases.PYRAMID_IMAGE] * 2)
        yield f"pyramid_{ratio}", y.permute(0, 2, 3, 1)


def _resizes():
    def pillow(shape, size, resample):
        pixels = cases.picture(shape)
        image = Image.fromarray(pixels[..., 0] if shape[-1] == 1 else pixels)
        return cases.checksum(image.resize(size, resample))

    def pytorch(shape, target, mode):
        return cases.checksum(
            F.interpolate(torch.from_numpy(cases.picture(shape)), **target, **mode)
        )

    filters = range(len(cases.PILLOW_FILTERS))
    yield "pillow", [[pillow(*case, number) for number in filters] for case in cases.PILLOW_SIZES]
    pairs, *options = cases.ALPHA_PAIRS
    yield "pillow_alpha", cases.checksum(Image.fromarray(pairs).resize(*options))
    yield "torch", [[pytorch(*case, m) for m in cases.TORCH_MODES] for case in cases.TORCH_SIZES]
    floats = Image.fromarray(cases.picture((9, 14)).astype(np.float32))
    yield "pillow_floats", [np.asarray(floats.resize((5, 12), number)) for number in filters]


def _recipes():
    x = torch.from_numpy(cases.picture(cases.ROTATED_SHAPE)).permute(0, 3, 1, 2)
    rotated = transforms.rotate(x.float(), cases.ROTATION, Image.Resampling.BILINEAR)
    yield "rotated", rotated.permute(0, 2, 3, 1)
    yield "rotated_labels", transforms.rotate(x[:, :1], cases.ROTATION, fill=255)[:, 0]
    a, b, matches = (torch.from_numpy(np.moveaxis(x, -1, 1).copy()) for x in cases.RAFT_INPUTS)
    block = CorrBlock(num_levels=2, radius=1)
    block.build_pyramid(a, b)
    yield "raft", block.index_pyramid(matches).permute(0, 2, 3, 1)


if __name__ == "__main__":
    parts = _suppressions(), _overlaps(), _pastes(), _pyramids(), _resizes(), _recipes()
    np.savez_compressed(cases.GOLDEN, **{name: np.asarray(y) for part in parts for name, y in part})
