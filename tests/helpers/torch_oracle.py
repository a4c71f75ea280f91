"""Channels-first calls of the core, computed by PyTorch and torchvision in float64.

Each translation returns `None` for options that PyTorch has no equivalent of.
"""

import functools
import math

import numpy as np
import support
import torch
import torchvision
from torch.nn import functional as F


def _padded(x, pairs, value=0.0):
    """Pads before it crops, since a crop may be wider than `x`."""
    flat = [side for pair in reversed(pairs) for side in pair]
    return F.pad(F.pad(x, [max(n, 0) for n in flat], value=value), [min(n, 0) for n in flat])


def _of_rank(name, x):
    return getattr(F, f"{name}{x.ndim - 2}d")


def _activated(y, activation, negative_slope):
    if activation == "leaky_relu":  # At 0 its derivative is 1 in JAX, and the slope in PyTorch.
        return torch.where(y >= 0, y, y * negative_slope)
    return getattr(F, activation)(y) if activation else y


def _conv(x, weight, bias, stride, padding, dilation, groups, activation, negative_slope, **_):
    y = _of_rank("conv", x)(_padded(x, padding), weight, bias, stride, 0, dilation, groups)
    return _activated(y, activation, negative_slope)


def _conv_transpose(x, weight, bias, stride, padding, output_padding, dilation, groups, **_):
    y = _of_rank("conv_transpose", x)(x, weight, None, stride, 0, output_padding, groups, dilation)
    y = _padded(y, [(-low, -high) for low, high in padding])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(stride))


def _deform_conv(x, offset, weight, bias, mask, stride, padding, dilation, **options):
    # A sample may reach what negative padding would crop, so the offsets do the cropping.
    x = _padded(x, np.maximum(padding, 0).tolist())
    crops = [max(-low, 0) for low, _ in padding]
    offset = offset + offset.new_tensor(crops).repeat(offset.shape[1] // 2).reshape(-1, 1, 1)
    outs, shape = F.conv2d(x[:1, :1], weight[:1, :1], None, stride, 0, dilation).shape, offset.shape
    spare = [(0, out - n) for out, n in zip(outs[2:], shape[2:], strict=True)]
    offset, mask = (None if field is None else _padded(field, spare) for field in (offset, mask))
    y = torchvision.ops.deform_conv2d(x, offset, weight, bias, stride, 0, dilation, mask)
    return _activated(
        y[..., : shape[2], : shape[3]], options["activation"], options["negative_slope"]
    )


def _pooled(pool, x, fill, stride, shape):
    """`pool` of a padded `x`, with room for the last window of `ceil_mode`."""
    y = pool(_padded(x, [(0, step - 1) for step in stride], fill))
    return y[tuple(map(slice, shape))]


def _max_pool(x, window, stride, padding, dilation, shape, **_):
    pool = functools.partial(
        _of_rank("max_pool", x), kernel_size=window, stride=stride, dilation=dilation
    )
    y = _pooled(pool, _padded(x, padding, -math.inf), -math.inf, stride, shape)
    return torch.where(y.isinf(), 0, y)


def _avg_pool(x, window, stride, padding, dilation, divisor, shape, **_):
    # PyTorch's average has no dilation, so the sums are a depthwise convolution.
    options = {"stride": stride, "dilation": dilation, "groups": x.shape[1]}
    add = functools.partial(
        _of_rank("conv", x), weight=x.new_ones(x.shape[1], 1, *window), **options
    )
    if divisor in ("valid", "padded"):
        counted = _padded(torch.ones_like(x), padding, float(divisor == "padded"))
        divisor = _pooled(add, counted, 0.0, stride, shape).clamp(min=1)
    elif divisor == "window":
        divisor = math.prod(window)
    return _pooled(add, _padded(x, padding), 0.0, stride, shape) / divisor


def _adaptive(kind, x, shape, size=1, **_):
    return _of_rank(f"adaptive_{kind}_pool", x)(x, size).reshape(shape)


def _interpolate(x, method, coordinates, antialias, cubic_coefficient, size=None, **_):
    rank = x.ndim - 2
    is_cubic = method == "cubic" and rank == 2 and cubic_coefficient in (None, -0.75)
    # PyTorch's coordinates differ from ours for a scale, and for an axis of one pixel.
    if size is None or 1 in size or antialias or coordinates == "asymmetric":
        return None
    if not (is_cubic or method == "linear"):
        return None
    mode = ("", "bi", "tri")[rank - 1] + method
    return F.interpolate(x, size, mode=mode, align_corners=coordinates == "align_corners")


def _grid_sample(x, grid, method, boundary, fill, align_corners, **_):
    if np.any(fill) or (method == "cubic" and x.ndim == 5):
        return None
    mode = "bi" * (method != "nearest") + method
    return F.grid_sample(x, grid, mode, boundary, align_corners)


def _roi_align(x, boxes, batch_indices, size, spatial_scale, sampling_ratio, aligned, **_):
    rois = torch.tensor(np.column_stack([batch_indices, support.widen(boxes)]))
    return torchvision.ops.roi_align(x, rois, size, spatial_scale, sampling_ratio or -1, aligned)


def _attention(value, spatial_shapes, locations, weights, shape):
    """Deformable DETR's own fallback: one `grid_sample` for each level."""
    levels, total = value.split([h * w for h, w in spatial_shapes], dim=1), 0
    for i, (level, sizes) in enumerate(zip(levels, spatial_shapes, strict=True)):
        images = level.permute(0, 2, 3, 1).flatten(0, 1).unflatten(-1, sizes)
        grid = 2 * locations[:, :, :, i].transpose(1, 2).flatten(0, 1) - 1
        samples = F.grid_sample(images, grid, align_corners=False)
        total += (samples * weights[:, :, :, i].transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return total.reshape(shape[0], shape[2], shape[1]).transpose(1, 2)


_TRANSLATIONS = {
    **{f"conv{rank}d": _conv for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _conv_transpose for rank in (1, 2, 3)},
    **{
        f"{extent}_{kind}_pool": functools.partial(_adaptive, kind)
        for extent in ("adaptive", "global")
        for kind in ("max", "avg")
    },
    "deform_conv2d": _deform_conv,
    "max_pool": _max_pool,
    "max_pool_with_indices": _max_pool,
    "avg_pool": _avg_pool,
    "interpolate": _interpolate,
    "grid_sample": _grid_sample,
    "roi_align": _roi_align,
    "deformable_attention": _attention,
}


def value_and_gradients(name, arguments, differentiated, cotangent):
    """The result and the gradient of each name in `differentiated`, or `None`."""
    if name not in _TRANSLATIONS:
        return None
    tensors = {
        key: torch.tensor(support.widen(arguments[key]), requires_grad=True)
        for key in differentiated
    }
    y = _TRANSLATIONS[name](**arguments | tensors, shape=cotangent.shape)
    if y is None:
        return None
    gradients = torch.autograd.grad(
        y, [*tensors.values()], torch.tensor(support.widen(cotangent)), materialize_grads=True
    )
    return y.detach().numpy(), {key: g.numpy() for key, g in zip(tensors, gradients, strict=True)}
