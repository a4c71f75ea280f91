"""Records PyTorch's values and gradients for one call of each function and of each quirk.

It needs a PyTorch that has mode="inter-area", which 2.14 lacks.

PYTHONPATH=tests/helpers python tests/golden/front_ends/generate_torch.py
"""

import pathlib

import numpy as np
import support
import torch_calls

_BOXES = np.float32([[1, 0.5, 1, 6, 4.5], [0, -2, 0, 3.5, 3]])
# Whole-pixel boxes that overhang the image put samples exactly on the cut-off.
_OVERHANGING = np.float32(
    [[0, 0, top, 2, top + tall] for top in range(-8, 4) for tall in range(16)]
)
_WHERE = np.int64([5, 0, 3, 6])

# The shape of `x`, or the array itself, then the call and its other arrays.
_CASES = {
    "nearest_in_float32": ((1, 1, 26), "interpolate(x, 22)"),
    "nearest_small_image_ignores_scale": ((1, 1, 4, 4), "interpolate(x, None, (2.05, 1.2))"),
    "nearest_large_image_uses_scale": ((1, 1, 4, 2), "interpolate(x, None, (2.05, 64))"),
    "nearest_exact_image": ((1, 1, 14, 2), "interpolate(x, (23, 41), mode='nearest-exact')"),
    "nearest_exact_signal": ((1, 1, 2), "interpolate(x, 41, mode='nearest-exact')"),
    "size_from_float64_product": ((1, 1, 90), "interpolate(x, None, 0.7, 'linear')"),
    "bilinear_copies_an_axis": ((1, 1, 4, 5), "interpolate(x, None, 1.2, 'bilinear')"),
    "bicubic_resamples_it": ((1, 1, 4, 5), "interpolate(x, None, 1.2, 'bicubic')"),
    "recomputed_scale": ((1, 1, 5, 3, 3), "interpolate(x, None, 0.7, 'trilinear', None, True)"),
    "antialias_aligned": ((1, 1, 5, 7), "interpolate(x, 3, None, 'bicubic', True, None, True)"),
    "antialias_copies_an_axis": (
        (1, 1, 9, 3),
        "interpolate(x, scale_factor=[1.05, 0.7], mode='bilinear', antialias=True)",
    ),
    "lanczos": ((1, 1, 7, 3), "interpolate(x, 4, mode='lanczos', antialias=True)"),
    "area": ((1, 1, 5, 7), "interpolate(x, None, 0.6, 'area')"),
    "inter_area_shrinks": (
        support.random((1, 1, 5, 3), "float64"),
        "interpolate(x, 2, mode='inter-area')",
    ),
    "inter_area_grows": ((1, 1, 5, 3), "interpolate(x, 4, mode='inter-area')"),
    "inter_area_copies": ((1, 1, 7, 4), "interpolate(x, None, 1.05, 'inter-area')"),
    "max_pool1d": ((2, 7), "max_pool1d(x, 2, 1, 1, 3)"),
    "max_pool2d": ((2, 5, 6), "max_pool2d(x, 3, 2, 1, 1, True, True)"),
    "max_pool3d": ((1, 2, 3, 4, 4), "max_pool3d(x, [2], [], dilation=(1, 2, 1))"),
    "avg_pool1d": ((1, 2, 4), "avg_pool1d(x, 3, 2, 1, True)"),
    "avg_pool2d": ((2, 5, 4), "avg_pool2d(x, 3, 2, 1, True, False)"),
    "avg_pool3d": ((1, 1, 3, 3, 3), "avg_pool3d(x, 2, ceil_mode=True, divisor_override=-3)"),
    "adaptive_max_pool1d": ((2, 5), "adaptive_max_pool1d(x, 3, True)"),
    "adaptive_max_pool2d": ((1, 2, 5, 3), "adaptive_max_pool2d(x, (3, None))"),
    "adaptive_max_pool3d": ((1, 2, 3, 3), "adaptive_max_pool3d(x, 1, return_indices=True)"),
    "adaptive_avg_pool1d": ((1, 2, 2), "adaptive_avg_pool1d(x, 3)"),
    "adaptive_avg_pool2d": ((2, 5, 3), "adaptive_avg_pool2d(x, (None, 2))"),
    "adaptive_avg_pool3d": ((1, 1, 3, 3, 3), "adaptive_avg_pool3d(x, 2)"),
    "max_unpool1d": ((1, 4), "max_unpool1d(x, i, 2)", {"i": _WHERE[None]}),
    "max_unpool2d": (
        (1, 1, 2, 2),
        "max_unpool2d(x, i, 2, output_size=(1, 1, 5, 3))",
        {"i": _WHERE.reshape(1, 1, 2, 2)},
    ),
    "max_unpool3d": (
        (1, 1, 2, 2),
        "max_unpool3d(x, i, 3, 2, 1)",
        {"i": _WHERE.reshape(1, 1, 2, 2)},
    ),
    "conv1d": ((4, 9), "conv1d(x, w, b, 1, 'same', 3, 2)", {"w": (2, 2, 2), "b": (2,)}),
    "conv_transpose1d": ((2, 2, 4), "conv_transpose1d(x, w, None, 3, 1, 2)", {"w": (2, 3, 4)}),
    "conv2d": ((2, 4, 5), "conv2d(x, w, b, 1, 'same', 1, 2)", {"w": (2, 1, 2, 3), "b": (2,)}),
    "conv3d": ((1, 1, 3, 4, 4), "conv3d(x, w, None, [2], (1, 0, 0))", {"w": (2, 1, 2, 2, 2)}),
    "conv_transpose2d": (
        (2, 3, 3),
        "conv_transpose2d(x, w, None, 2, 1, 1, 2)",
        {"w": (2, 1, 3, 2)},
    ),
    "conv_transpose3d": (
        (1, 1, 2, 2, 2),
        "conv_transpose3d(x, w, b, dilation=2)",
        {"w": (1, 2, 2, 1, 2), "b": (2,)},
    ),
    "deform_conv2d": (
        (1, 2, 3, 3),
        "deform_conv2d(x, offset, w, None, 2, (1, 0), mask=mask)",
        {"offset": (1, 4, 2, 2), "w": (2, 1, 2, 1), "mask": (1, 2, 2, 2)},
    ),
    "grid_sample": ((1, 2, 3, 4), "grid_sample(x, grid)", {"grid": (1, 2, 3, 2)}),
    "grid_sample_bicubic": (
        (1, 1, 3, 4),
        "grid_sample(x, grid, 'bicubic', 'reflection', True)",
        {"grid": (1, 2, 3, 2)},
    ),
    "affine_grid": ((2, 2, 3), "affine_grid(x, (2, 5, 3, 2))"),
    "affine_grid_breaks_ties": (
        (1, 1, 28, 28),
        "grid_sample(x, affine_grid(theta, (1, 1, 14, 14)), 'nearest')",
        {"theta": np.eye(2, 3, dtype=np.float32)[None]},
    ),
    "roi_align": ((2, 1, 5, 6), "roi_align(x, boxes, 2)", {"boxes": _BOXES}),
    "roi_align_on_the_cut_off": (
        (1, 1, 5, 3),
        "roi_align(x, boxes, (7, 1), 1.0, 2, True)",
        {"boxes": _OVERHANGING},
    ),
    "roi_align_adaptive_on_the_cut_off": (
        (1, 1, 5, 3),
        "roi_align(x, boxes, (3, 1), aligned=True)",
        {"boxes": _OVERHANGING},
    ),
    "roi_align_list": (
        (2, 1, 5, 6),
        "roi_align(x, [boxes[:1], boxes], (1, 2), 0.5, 2, True)",
        {"boxes": _BOXES[:, 1:]},
    ),
}


def _array(item):
    return support.random(item) if isinstance(item, tuple) else item


def main():
    entries = {}
    for name, (x, source, *others) in _CASES.items():
        arrays = {key: _array(item) for key, item in dict(*others, x=x).items()}
        entries[f"{name}/source"] = np.str_(source)
        entries |= {f"{name}/input/{key}": array for key, array in arrays.items()}
        results = torch_calls.run_torch(torch_calls.Call(source, arrays))
        entries |= {f"{name}/result/{key}": array for key, array in results.items()}
    np.savez_compressed(pathlib.Path(__file__).with_name("torch.npz"), **entries)


if __name__ == "__main__":
    main()
