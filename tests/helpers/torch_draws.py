"""Seeded random calls of every function of `jaxkernels.compat.torch`, some of them invalid."""

import math
import random

import numpy as np
from torch_calls import Call

_MODES = {1: ["linear"], 2: ["bilinear", "bicubic", "lanczos", "inter-area"], 3: ["trilinear"]}


class _Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.dtype = np.float64 if self.chance(0.1) else np.float32

    def chance(self, probability):
        return self.random() < probability

    def normal(self, *shape, scale=1.0):
        return (scale * self.numbers.standard_normal(shape)).astype(self.dtype)

    def ints(self, rank, low, high):
        return tuple(self.randint(low, high) for _ in range(rank))

    def option(self, rank, low, high):
        """An int, a tuple or a list."""
        values = self.ints(rank, low, high)
        return self.choice([values[0], values, list(values)])

    def batch(self):
        return self.choice([(), (1,), (2,)])

    def call(self, name, arrays, *leading, **options):
        """`options` are in the signature's order. Some go by position, and some are left out."""
        count = self.randint(0, len(options))
        words = [*map(str, leading), *map(repr, list(options.values())[:count])]
        words += [f"{k}={v!r}" for k, v in list(options.items())[count:] if self.chance(0.85)]
        return Call(f"{name}({', '.join(words)})", arrays)


def _each(option, rank):
    return (option,) * rank if isinstance(option, int) else tuple(option)


def _interpolate(d):
    rank = d.choice([1, 2, 2, 2, 3])
    mode = d.choice(["nearest", "nearest-exact", "area", *_MODES[rank], *_MODES[rank]])
    longest = d.choice({1: [9, 70], 2: [9, 9, 40, 110], 3: [6, 6, 30]}[rank])
    sizes = [d.randint(1, longest), *d.ints(rank - 1, 1, 7)]
    d.shuffle(sizes)
    factors = [
        d.choice([0.3, 0.5, 0.7, 1, 1.05, 1.2, 1.5, 2, 2.05, 3, d.uniform(0.3, 3)]) for _ in sizes
    ]
    options = {"mode": mode}
    if d.chance(0.5):
        options["size"] = tuple(d.choice([n, 2 * n, *d.ints(4, 1, 2 * n + 2)]) for n in sizes)
    else:
        options["scale_factor"] = d.choice([factors, float(factors[0])])
        options["recompute_scale_factor"] = d.choice([None, False, True])
    if "linear" in mode or mode == "bicubic" or d.chance(0.05):
        options["align_corners"] = d.choice([None, False, True])
    options["antialias"] = d.chance(
        {"bilinear": 0.5, "bicubic": 0.5, "lanczos": 0.95}.get(mode, 0.03)
    )
    x = d.normal(*d.ints(2, 1, 2), *sizes)
    if "nearest" in mode and rank == 2 and d.chance(0.1):
        x = d.numbers.integers(0, 256, x.shape, np.uint8)
    return Call(f"interpolate(x, {', '.join(f'{k}={v!r}' for k, v in options.items())})", {"x": x})


def _pooled(d, rank):
    """An input with ties."""
    return np.round(d.normal(*d.batch(), d.randint(1, 3), *d.ints(rank, 2, 13 - 2 * rank), scale=3))


def _sliding_pool(d):
    rank, kind = d.randint(1, 3), d.choice(["max", "avg"])
    kernel = d.option(rank, 1, 4)
    padding = tuple(d.randint(0, k // 2 + d.chance(0.05)) for k in _each(kernel, rank))
    options = {"stride": d.choice([None, d.option(rank, 1, 3), d.option(rank, 1, 3)])}
    options["padding"] = padding
    if kind == "max":
        options["dilation"] = d.choice([1, d.option(rank, 1, 2)])
    options["ceil_mode"] = d.chance(0.5)
    options["return_indices" if kind == "max" else "count_include_pad"] = d.chance(0.5)
    if kind == "avg" and rank > 1:
        options["divisor_override"] = d.choice([None, None, None, d.randint(-2, 5)])
    return d.call(f"{kind}_pool{rank}d", {"x": _pooled(d, rank)}, "x", kernel, **options)


def _adaptive_pool(d):
    rank, kind = d.randint(1, 3), d.choice(["max", "avg"])
    size = d.option(rank, 1, 7)
    if rank > 1 and isinstance(size, list):
        size[d.randrange(rank)] = None
    options = {"return_indices": d.chance(0.5)} if kind == "max" else {}
    return d.call(f"adaptive_{kind}_pool{rank}d", {"x": _pooled(d, rank)}, "x", size, **options)


def _unpool(d):
    rank = d.randint(1, 3)
    kernel, stride, padding = d.ints(rank, 2, 3), d.ints(rank, 1, 3), d.ints(rank, 0, 1)
    x = d.normal(*d.batch(), 2, *d.ints(rank, 2, 4))
    axes = zip(x.shape[-rank:], kernel, stride, padding, strict=True)
    outs, size = [(n - 1) * s + k - 2 * p for n, k, s, p in axes], None
    if d.chance(0.6):
        outs = [
            max(n + d.randint(1 - s, s - d.chance(0.9)), 1)
            for n, s in zip(outs, stride, strict=True)
        ]
        size = d.choice([outs, (1, 2, *outs)])
    indices = d.numbers.integers(0, math.prod(outs), x.shape, np.int64)
    # With a repeated index, PyTorch gives the overwritten element a gradient too.
    planes = indices.reshape(-1, math.prod(x.shape[-rank:]))
    if planes.shape[1] > math.prod(outs):
        return _unpool(d)
    for plane in planes:
        plane[:] = d.sample(range(math.prod(outs)), len(plane))
    source = f"max_unpool{rank}d(x, i, {kernel}, {stride}, {padding}, output_size={size})"
    return Call(source, {"x": x, "i": indices})


def _convolution(d):
    rank, groups, transposed = d.randint(1, 3), d.randint(1, 2), d.chance(0.5)
    ins, outs = d.ints(2, 1, 3)
    x = d.normal(*d.batch(), groups * ins, *d.ints(rank, 2, 12 - 2 * rank))
    channels = (groups * ins, outs) if transposed else (groups * outs, ins)
    arrays = {"x": x, "w": d.normal(*channels, *d.ints(rank, 1, 3))}
    if d.chance(0.5):
        arrays["b"] = d.normal(groups * outs)
    stride, padding, dilation = d.option(rank, 1, 3), d.option(rank, 0, 2), d.option(rank, 1, 2)
    if transposed:
        extra = tuple(d.randint(0, s - d.chance(0.9)) for s in _each(stride, rank))
        options = (stride, padding, extra, groups, dilation)
    elif d.chance(0.4):
        options = (d.choice([1, 1, 1, stride]), d.choice(["same", "valid"]), dilation, groups)
    else:
        options = (stride, padding, dilation, groups)
    name = f"conv{'_transpose' * transposed}{rank}d"
    return Call(f"{name}(x, w, {'b' if 'b' in arrays else None}, {str(options)[1:]}", arrays)


def _deformable(d):
    groups, offset_groups, batch = d.ints(3, 1, 2)
    sizes, kernel, stride = d.ints(2, 5, 8), d.ints(2, 1, 3), d.ints(2, 1, 2)
    padding, dilation = d.ints(2, 0, 2), d.ints(2, 1, 2)
    axes = zip(sizes, kernel, stride, padding, dilation, strict=True)
    outs = [(n + 2 * p - (k - 1) * gap - 1) // s + 1 for n, k, s, p, gap in axes]
    taps = offset_groups * math.prod(kernel)
    offset = d.normal(batch, 2 * taps, *outs, scale=2)
    arrays = {
        "x": d.normal(batch, 4, *sizes),
        "offset": np.round(offset) if d.chance(0.2) else offset,
        "w": d.normal(2, 4 // groups, *kernel),
    }
    optional = {"b": d.normal(2), "mask": d.normal(batch, taps, *outs)}
    arrays |= {name: array for name, array in optional.items() if d.chance(0.5)}
    bias, mask = (name if name in arrays else None for name in optional)
    return Call(
        f"deform_conv2d(x, offset, w, {bias}, {stride}, {padding}, {dilation}, {mask})", arrays
    )


def _grid_sample(d):
    rank, batch = d.randint(2, 3), d.randint(1, 2)
    x = d.normal(batch, d.randint(1, 3), *d.ints(rank, 1, 6))
    if max(x.shape[2:]) == 1:
        return _grid_sample(d)  # A constant image: the grid's gradient may be rounding alone.
    grid = d.normal(batch, *d.ints(rank, 2, 4), rank, scale=d.choice([0.5, 1, 3]))
    return d.call(
        "grid_sample",
        # Quarters fall on pixels, between two, and on the edges.
        {"x": x, "grid": np.round(4 * grid) / 4 if d.chance(0.3) else grid},
        "x, grid",
        mode=d.choice(["bilinear", "nearest", "bicubic"]),
        padding_mode=d.choice(["zeros", "border", "reflection"]),
        align_corners=d.choice([None, False, True]),
    )


def _affine_grid(d):
    rank, batch = d.randint(2, 3), d.randint(1, 2)
    arrays, size = {"theta": d.normal(batch, rank, rank + 1)}, (batch, 3, *d.ints(rank, 1, 6))
    return d.call("affine_grid", arrays, "theta", size, align_corners=d.choice([None, False, True]))


def _roi_align(d):
    def boxes():
        corner = d.normal(d.randint(1, 3), 2, scale=3) + 2
        corners = np.hstack([corner, corner + abs(d.normal(*corner.shape, scale=5))])
        return np.round(corners) if d.chance(0.3) else corners

    arrays = {"x": d.normal(2, d.randint(1, 3), *d.ints(2, 1, 9)), "boxes": boxes()}
    if as_list := d.chance(0.5):
        arrays["more_boxes"] = boxes()
    else:
        images = d.numbers.integers(0, 2, (len(arrays["boxes"]), 1)).astype(d.dtype)
        arrays["boxes"] = np.hstack([images, arrays["boxes"]])
    return d.call(
        "roi_align",
        arrays,
        "x, [boxes, more_boxes]" if as_list else "x, boxes",
        d.option(2, 1, 4),
        spatial_scale=d.choice([1.0, 0.5, 0.7]),
        sampling_ratio=d.randint(-1, 3),
        aligned=d.chance(0.5),
    )


_FAMILIES = (
    *[_interpolate] * 6,
    *[_sliding_pool] * 3,
    *[_convolution, _grid_sample] * 2,
    *(_adaptive_pool, _unpool, _deformable, _affine_grid, _roi_align),
)


def draw(seed):
    return _FAMILIES[seed % len(_FAMILIES)](_Draw(seed))
