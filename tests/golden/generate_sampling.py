"""Writes the sampling operators' files, in the format of `generate.py` and with its needs.

torchvision has no gradient for boxes, so those of `roi_align` are stored among its options, and
its file lies in a folder of its own.
"""

import functools
import itertools
import pathlib

import numpy as np
import torch
import torchvision
from generate import _files, _random, _record
from torch.nn import functional


def deformable_attention(value, spatial_shapes, locations, weights):
    """The usual PyTorch form: one `grid_sample` for each level."""
    batch, _, heads, depth = value.shape
    levels = value.permute(0, 2, 3, 1).split([h * w for h, w in spatial_shapes], dim=-1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    samples = [
        functional.grid_sample(
            level.reshape(batch * heads, depth, *size), grid, align_corners=False
        )
        for level, size, grid in zip(levels, spatial_shapes, grids, strict=True)
    ]
    factors = weights.transpose(1, 2).flatten(0, 1).flatten(2)[:, None]
    sums = (torch.cat(samples, dim=-1) * factors).sum(-1)
    return sums.reshape(batch, heads * depth, -1).transpose(1, 2)


def _grid_samples():
    boundaries = ("zeros", "border", "reflection")
    planes = itertools.product([(5, 4)], ("nearest", "linear", "cubic"), boundaries)
    volumes = [((2, 4, 3), "linear", "reflection"), ((3, 1, 4), "nearest", "zeros")]
    for i, (size, method, boundary) in enumerate([*planes, *volumes]):
        corners, rank = bool(i % 2), len(size)
        mode = method if method == "nearest" else f"bi{method}"
        _record(
            "grid_sample",
            f"{method}_{boundary}_rank{rank}",
            {"method": method, "boundary": boundary, "align_corners": corners},
            lambda x, grid, options=(mode, boundary, corners): functional.grid_sample(
                x, grid, *options
            ),
            x=_random(1, 2, *size),
            # Coarse, so that samples fall on pixels, halfway between them and on the edges.
            grid=_random(1, *(2, 6, 7)[-rank:], rank, steps=8),
        )


def _affine_grids():
    for size, corners in (((3, 4), True), ((2, 1, 3), False)):
        rank = len(size)
        _record(
            "affine_grid",
            f"rank{rank}",
            {"size": size, "align_corners": corners},
            functools.partial(functional.affine_grid, size=(2, 1, *size), align_corners=corners),
            theta=_random(2, rank, rank + 1),
        )


def _attention():
    levels = {"spatial_shapes": ((4, 3), (1, 2))}
    _record(
        "deformable_attention",
        "two_levels",
        levels,
        functools.partial(deformable_attention, **levels),
        value=_random(2, 14, 2, 3),
        locations=0.5 + _random(2, 4, 2, 2, 3, 2, steps=4) / 2,
        weights=_random(2, 4, 2, 2, 3),
    )


def _roi_aligns():
    # Whole, empty, inverted, tiny, overhanging and far larger than the image.
    boxes = [
        [0, 0, 9, 6],
        [2, 2, 2, 2],
        [6, 5, 1, 2],
        [3.25, 1.5, 3.5, 2],
        [-3, -2.5, 13, 9.25],
        [-50, -41, 60.5, 33],
    ]
    indices = [0, 1, 1, 0, 1, 0]
    rois = torch.tensor([[i, *box] for i, box in zip(indices, boxes, strict=True)]).double()
    for ratio, aligned in itertools.product((None, 2), (True, False)):
        options = {"spatial_scale": 0.5 if ratio else 1.0, "aligned": aligned}
        _record(
            "roi_align/cases",
            f"ratio_{ratio}_aligned_{aligned}",
            options
            | {"boxes": boxes, "batch_indices": indices, "size": (2, 3), "sampling_ratio": ratio},
            lambda x, options=options | {"sampling_ratio": ratio or -1}: torchvision.ops.roi_align(
                x, rois, (2, 3), **options
            ),
            x=_random(2, 2, 6, 9),
        )


if __name__ == "__main__":
    _grid_samples()
    _affine_grids()
    _attention()
    _roi_aligns()
    for name, entries in _files.items():
        np.savez_compressed(
            pathlib.Path(__file__).parent / f"{name}.npz",
            made_by=f"torch {torch.__version__}, torchvision {torchvision.__version__}",
            **entries,
        )
