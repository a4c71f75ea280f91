"""Paddle-Lite's and MNN's operators as naive float64 loops, with the front ends' argument names.

Nothing here comes from `jaxkernels`, so a misreading in the package is not repeated.
"""

import itertools
import math

import numpy as np


def extent(size, kernel, stride, pads, dilation=1, ceil_mode=False):
    """An output extent, from the total padding of the axis. `int` rounds toward zero, as C does."""
    room = size + pads - (kernel - 1) * dilation - 1
    return int((room + (stride - 1 if ceil_mode else 0)) / stride) + 1


def _sides(paddings):
    return paddings if len(paddings) == 4 else np.repeat(paddings, 2).tolist()


def activation(x, act_type, threshold=6.0, scale=1.0):
    with np.errstate(all="ignore"):
        x = np.asarray(x).astype(np.float64)
        return {
            0: lambda: x,
            1: lambda: np.where(x > 0, x, 0),
            2: lambda: np.minimum(np.where(x > 0, x, 0), threshold),
            4: lambda: np.where(x > 0, x, scale * x),
            5: lambda: 1 / (1 + np.exp(-x)),
            6: lambda: np.tanh(x),
            7: lambda: np.where(x == -np.inf, 0, x / (1 + np.exp(-scale * x))),
            8: lambda: np.exp(x),
        }[act_type]()


def _bilinear_samples(images, rows, columns):
    """`(N, C, H, W)` at positions of `(N, out_h, out_w)`, as `(N, out_h, out_w, C)`."""
    batch, _, height, width = images.shape
    n = np.arange(batch)[:, None, None]
    total = 0
    for below, right in itertools.product((0, 1), repeat=2):
        row, column = np.floor(rows).astype(int) + below, np.floor(columns).astype(int) + right
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        share = (1 - abs(rows - row)) * (1 - abs(columns - column)) * inside
        total = total + share[..., None] * images[n, :, row % height, column % width]
    return total


def deformable_conv(
    x,
    offset,
    mask,
    filter,
    bias=None,
    strides=(1, 1),
    paddings=(0, 0),
    dilations=(1, 1),
    groups=1,
    deformable_groups=1,
    modulated=True,
    act_type=0,
    leaky_relu_alpha=1.0,
):
    top, bottom, left, right = _sides(paddings)
    out_channels, group_channels, kernel_h, kernel_w = filter.shape
    out_h = extent(x.shape[2], kernel_h, strides[0], top + bottom, dilations[0])
    out_w = extent(x.shape[3], kernel_w, strides[1], left + right, dilations[1])
    rows, columns = np.indices((out_h, out_w))
    y = np.zeros((len(x), out_h, out_w, out_channels))
    for i, j in np.ndindex(kernel_h, kernel_w):
        parts = []
        for group, images in enumerate(np.split(x, deformable_groups, axis=1)):
            tap = (group * kernel_h + i) * kernel_w + j
            part = _bilinear_samples(
                images,
                rows * strides[0] - top + i * dilations[0] + offset[:, 2 * tap],
                columns * strides[1] - left + j * dilations[1] + offset[:, 2 * tap + 1],
            )
            parts.append(part * mask[:, tap, ..., None] if modulated else part)
        samples = np.concatenate(parts, axis=-1)
        for out in range(out_channels):
            first = out // (out_channels // groups) * group_channels
            y[..., out] += samples[..., first : first + group_channels] @ filter[out, :, i, j]
    y = y if bias is None else y + bias
    return activation(np.moveaxis(y, -1, 1), act_type, scale=leaky_relu_alpha)


def pool2d(
    x,
    pooling_type,
    ksize,
    strides=(1, 1),
    paddings=(0, 0),
    global_pooling=False,
    exclusive=True,
    ceil_mode=False,
    adaptive=False,
):
    def windows(size, kernel, stride, low, high):
        if global_pooling:
            return [slice(0, size)]
        if adaptive:
            edges = [i * size / kernel for i in range(kernel + 1)]
            return [slice(math.floor(a), math.ceil(b)) for a, b in itertools.pairwise(edges)]
        count = extent(size, kernel, stride, low + high, ceil_mode=ceil_mode)
        starts = [i * stride - low for i in range(count)]
        return [slice(max(start, 0), max(start + kernel, 0)) for start in starts]

    top, bottom, left, right = _sides(paddings)
    rows = windows(x.shape[2], ksize[0], strides[0], top, bottom)
    columns = windows(x.shape[3], ksize[1], strides[1], left, right)
    y = np.zeros((*x.shape[:2], len(rows), len(columns)))
    for i, j in np.ndindex(y.shape[2:]):
        window = x[:, :, rows[i], columns[j]].astype(np.float64)
        real = math.prod(window.shape[2:])
        if real and pooling_type == "max":
            y[:, :, i, j] = window.max(axis=(2, 3))
        elif real:
            count = real if exclusive or global_pooling or adaptive else math.prod(ksize)
            y[:, :, i, j] = window.sum(axis=(2, 3)) / count
    return y


def resized_extents(sizes, out_h=-1, out_w=-1, scale=0.0, out_size=None):
    if out_size is not None:
        return tuple(out_size)
    if scale > 0:
        return tuple(int(np.float32(size) * np.float32(scale)) for size in sizes)
    return out_h, out_w


def interp(x, method, align_corners=True, align_mode=1, **size):
    def resize_rows(x, out):
        n = len(x)
        if out == 1:
            ratio = np.float32(0)
        elif align_corners:
            ratio = np.float32(n - 1) / np.float32(out - 1)
        else:
            ratio = np.float32(n) / np.float32(out)
        rows = []
        for i in range(out):
            source = float(ratio * np.float32(i))
            if method == "nearest":
                rows.append(x[int(source + 0.5) if align_corners else int(source)])
                continue
            if align_mode == 0 and not align_corners:
                source = float(np.float32(max(float(ratio) * (i + 0.5) - 0.5, 0)))
            low = int(source)
            rows.append(x[low] * (low + 1 - source) + x[min(low + 1, n - 1)] * (source - low))
        return np.stack(rows)

    x = x.astype(np.float64)
    for axis, out in zip((2, 3), resized_extents(x.shape[2:], **size), strict=True):
        x = resize_rows(x.swapaxes(0, axis), out).swapaxes(0, axis)
    return x


def conv3d(
    x,
    weight,
    bias=None,
    pad_mode="CAFFE",
    pads=(0, 0, 0),
    strides=(1, 1, 1),
    dilates=(1, 1, 1),
    group=1,
    relu=False,
    relu6=False,
):
    weight = weight.astype(x.dtype).astype(np.float64)
    bias = np.zeros(len(weight)) if bias is None else bias.astype(x.dtype).astype(np.float64)
    outs, starts = [], []
    for n, k, p, s, d in zip(x.shape[2:], weight.shape[2:], pads, strides, dilates, strict=True):
        if pad_mode == "SAME":
            out = math.ceil(n / s)
            front = int(((out - 1) * s + (k - 1) * d + 1 - n) / 2)
        else:
            front = p if pad_mode == "CAFFE" else 0
            out = extent(n, k, s, 2 * front, d)
        outs.append(out)
        starts.append(np.arange(out) * s - front)
    y = np.zeros((len(x), group, len(weight) // group, *outs))
    # Every position outside the input reads the zero that this appends to each axis.
    images = np.pad(x.astype(np.float64), [(0, 0)] * 2 + [(0, 1)] * 3)
    images = images.reshape(len(x), group, -1, *images.shape[2:])
    weight = weight.reshape(group, -1, *weight.shape[1:])
    for tap in np.ndindex(weight.shape[3:]):
        places = [start + t * d for start, t, d in zip(starts, tap, dilates, strict=True)]
        places = [
            np.where((p >= 0) & (p < n), p, n) for p, n in zip(places, x.shape[2:], strict=True)
        ]
        y += np.einsum("ngidhw,goi->ngodhw", images[..., *np.ix_(*places)], weight[..., *tap])
    y = y.reshape(len(x), -1, *outs) + bias[:, None, None, None]
    return activation(y, 2 if relu6 else 1 if relu else 0)
