"""What `implementation=None` asks of an H100 and of a TPU, beside plain JAX. Nothing is run.

As a script, `defaults.py gpu` prints each form's memory, and needs JAX's CUDA plugin.
`defaults.py tpu` prints each form's heavy operations.
"""

import collections
import dataclasses
import functools
import re
import sys
from collections.abc import Callable

import gpu_compiler
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkernels as jk


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """Both functions take the arrays and `data_format`. Shapes are channels-last."""

    ours: Callable
    plain: Callable | None
    x: tuple
    # For each further array, its shape and whether it is a "weight", an "image" or neither.
    others: tuple = ()
    x_kind: str | None = "image"
    # Of a transposed convolution, the convolution whose gradient it is.
    mirror: "Case | None" = None
    # For the GPU compiler, on the plain function.
    options: dict = dataclasses.field(default_factory=dict)

    def types(self, dtype, data_format):
        def moved(shape, kind):
            if data_format == "channels_last" or kind is None:
                return shape
            if kind == "weight":
                return (shape[-1], shape[-2], *shape[:-2])
            return (shape[0], shape[-1], *shape[1:-1])

        shapes = [(self.x, self.x_kind), *self.others]
        return [jax.ShapeDtypeStruct(moved(*shape), dtype) for shape in shapes]

    def program(self, function, dtype, data_format="channels_last", train=True):
        """A function to compile, followed by the types of its arguments."""
        forward = functools.partial(function, data_format=data_format)
        types = self.types(dtype, data_format)

        def step(cotangent, *arrays):
            y, pull = jax.vjp(forward, *arrays)
            return y, pull(cotangent)

        return (step, jax.eval_shape(forward, *types), *types) if train else (forward, *types)

    def input_bytes(self, dtype):
        return np.prod(self.x) * jnp.dtype(dtype).itemsize


def _per_axis(values, other, data_format):
    first = data_format == "channels_first"
    return (other, other, *values) if first else (other, *values, other)


def _lax_conv(x, weight, bias=None, *, stride, padding, groups, data_format):
    axes = "DHW"[2 - x.ndim :]
    first = data_format == "channels_first"
    image, kernel = (f"NC{axes}", f"OI{axes}") if first else (f"N{axes}C", f"{axes}IO")
    y = lax.conv_general_dilated(
        x,
        weight,
        [stride] * len(axes),
        [(padding, padding)] * len(axes),
        dimension_numbers=(image, kernel, image),
        feature_group_count=groups,
    )
    if bias is None:
        return y
    return jax.nn.relu(y + bias.reshape(1, *_per_axis([1] * len(axes), -1, data_format)[1:]))


def _conv(x, out, kernel, stride=1, groups=1, fused=False):
    rank, options = len(x) - 2, {"stride": stride, "padding": (kernel - 1) // 2, "groups": groups}
    weight = (*[kernel] * rank, x[-1] // groups, out), "weight"
    ours = functools.partial(getattr(jk, f"conv{rank}d"), activation="relu" if fused else None)
    pair = (functools.partial(f, **options) for f in (ours, _lax_conv))
    return Case(*pair, x, (weight, ((out,), None)) if fused else (weight,))


def _conv_transpose(x, out, kernel):
    """It doubles each extent. `lax.conv_transpose` would multiply zeros, so it is no rival."""
    rank, padding = len(x) - 2, (kernel - 1) // 2
    options = {"stride": 2, "padding": padding}
    ours = getattr(jk, f"conv_transpose{rank}d")
    ours = functools.partial(ours, **options, output_padding=kernel % 2)

    def plain(x, weight, data_format):
        y = jax.eval_shape(functools.partial(ours, data_format=data_format), x, weight)
        conv = functools.partial(_lax_conv, **options, groups=1, data_format=data_format)
        return jax.linear_transpose(lambda y: conv(y, weight), y)(x)[0]

    mirror = _conv((x[0], *(2 * size for size in x[1:-1]), out), x[-1], kernel, stride=2)
    return Case(ours, plain, x, mirror.others, mirror=mirror)


def _lax_pool(x, *, average, window, stride, padding, data_format):
    y = lax.reduce_window(
        x,
        0.0 if average else -np.inf,
        lax.add if average else lax.max,
        _per_axis(window, 1, data_format),
        _per_axis([stride] * len(window), 1, data_format),
        _per_axis([(padding, padding)] * len(window), (0, 0), data_format),
    )
    return y / np.prod(window).item() if average else y


def _pool(ours, x, extent, stride):
    options = {"window": (extent,) * (len(x) - 2), "stride": stride, "padding": (extent - 1) // 2}
    plain = functools.partial(_lax_pool, average=ours is jk.avg_pool, **options)
    return Case(functools.partial(ours, **options), plain, x)


def _global_pool(ours, reduce, x):
    def plain(x, data_format):
        return reduce(x, (2, 3) if data_format == "channels_first" else (1, 2), keepdims=True)

    return Case(functools.partial(ours, rank=2), plain, x)


def _resize(x, size, method, antialias=False):
    def plain(x, data_format):
        shape = [o or n for o, n in zip(_per_axis(size, 0, data_format), x.shape, strict=True)]
        return jax.image.resize(x, shape, method, antialias)

    ours = functools.partial(jk.interpolate, size=size, method=method, antialias=antialias)
    # With its own matrix kernels, XLA 0.10.2 fails to compile the plain one in half types.
    return Case(ours, plain, x, options={"xla_gpu_enable_triton_gemm": False} if antialias else {})


def _deformable(x):
    def ours(x, offset, weight, mask, data_format):
        return jk.deform_conv2d(x, offset, weight, mask=mask, padding=1, data_format=data_format)

    offset, mask = (((*x[:-1], channels), "image") for channels in (18, 9))
    return Case(ours, None, x, (offset, ((3, 3, x[-1], x[-1]), "weight"), mask))


def _attention(batch):
    levels = (100, 167), (50, 84), (25, 42), (13, 21)
    start = batch, int(np.prod(levels, axis=1).sum()), 8

    def ours(value, locations, weights, data_format):
        return jk.deformable_attention(value, levels, locations, weights)

    points = ((*start, 4, 4, 2), None), ((*start, 4, 4), None)
    return Case(ours, None, (*start, 32), points, x_kind=None)


def _roi_align(x, boxes, data_format):
    images = jnp.arange(len(boxes)) % len(x)
    return jk.roi_align(x, boxes, images, (7, 7), sampling_ratio=2, data_format=data_format)


_MAP, _STEM, _VOLUME = (32, 56, 56, 128), (128, 112, 112, 64), (2, 32, 32, 32, 64)
CONVOLUTIONS = {
    "3x3 convolution": _conv(_MAP, 128, 3),
    "3x3 convolution, bias and ReLU": _conv(_MAP, 128, 3, fused=True),
    "3x3 convolution, stride 2": _conv(_MAP, 256, 3, stride=2),
    "7x7 depthwise convolution": _conv(_MAP, 128, 7, groups=128),
    "3x3x3 convolution": _conv(_VOLUME, 64, 3),
    "3x3 transposed convolution": _conv_transpose(_MAP, 64, 3),
    "4x4 transposed convolution": _conv_transpose(_MAP, 64, 4),
    "2x2x2 transposed convolution": _conv_transpose(_VOLUME, 32, 2),
}
POOLS = {
    "3x3 max pool, stride 2": _pool(jk.max_pool, _STEM, 3, 2),
    "2x2 max pool, stride 2": _pool(jk.max_pool, _STEM, 2, 2),
    "5x5 max pool": _pool(jk.max_pool, _MAP, 5, 1),
    "3x3 average pool, stride 2": _pool(jk.avg_pool, _STEM, 3, 2),
    "3x3 average pool": _pool(jk.avg_pool, _MAP, 3, 1),
    "global max pool": _global_pool(jk.global_max_pool, jnp.max, _MAP),
    "global average pool": _global_pool(jk.global_avg_pool, jnp.mean, _MAP),
    "adaptive max pool to 6x6": Case(
        functools.partial(jk.adaptive_max_pool, size=(6, 6)), None, _MAP
    ),
    "adaptive average pool to 6x6": Case(
        functools.partial(jk.adaptive_avg_pool, size=(6, 6)), None, _MAP
    ),
}
RESIZES = {
    "nearest resize to 112x112": _resize(_MAP, (112, 112), "nearest"),
    "nearest resize to 75x75": _resize(_MAP, (75, 75), "nearest"),
    "linear resize to 112x112": _resize(_MAP, (112, 112), "linear"),
    "cubic resize to 112x112": _resize(_MAP, (112, 112), "cubic"),
    "antialiased resize to 224x224": _resize((32, 720, 1280, 3), (224, 224), "linear", True),
}
SAMPLERS = {
    "deformable convolution, 8x200x336x64": _deformable((8, 200, 336, 64)),
    "deformable convolution, 8x50x84x256": _deformable((8, 50, 84, 256)),
    "deformable attention, 8x22,223 queries": _attention(8),
    "grid sample, 8x200x336x64": Case(
        jk.grid_sample, None, (8, 200, 336, 64), (((8, 200, 336, 2), None),)
    ),
    "RoI align, 4,096 boxes": Case(_roi_align, None, (8, 100, 168, 256), (((4096, 4), None),)),
}


@dataclasses.dataclass(frozen=True)
class OnGpu:
    # Each call's name, result type, window and dimension labels, in sorted order.
    cudnn: list
    # The operand types of the matrix products, whether cuBLAS or XLA runs them.
    products: set
    temporaries: int
    # The trips of all loops, added up.
    steps: int


def on_gpu(*program, **compiler_options):
    compiled = gpu_compiler.build(*program, **{gpu_compiler.NO_SPILLS: False}, **compiler_options)
    text = compiled.as_text()
    # Up to JAX 0.12.1 cuDNN is reached by a custom call, and later by a fusion.
    call = r"= \(?(\w+\[[\d,]*]).*(window={[^}]*}, dim_labels=[^,]*)"
    kind = r".*(?:target=\"__cudnn\$|convolution_kind=)(\w+)"
    cudnn = sorted((name, result, window) for result, window, name in re.findall(call + kind, text))
    types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", text))
    operands = re.findall(r"(?: dot| custom-call(?=.*__cublas))\((%[\w.-]+), (%[\w.-]+)", text)
    steps = sum(map(int, re.findall(r'"known_trip_count":{"n":"(\d+)"', text)))
    products = {types[name] for pair in operands for name in pair}
    return OnGpu(cudnn, products, compiled.memory_analysis().temp_size_in_bytes, steps)


@functools.cache
def both_on_gpu(case, *variant):
    """Our compiled program, and the plain one if there is one."""
    ours = on_gpu(*case.program(case.ours, *variant))
    return ours, case.plain and on_gpu(*case.program(case.plain, *variant), **case.options)


def lowered_for_tpu(function, *types):
    return jax.jit(function).trace(*types).lower(lowering_platforms=("tpu",)).as_text()


def on_tpu(*program):
    """How often each StableHLO operation is written in the lowered program."""
    return collections.Counter(re.findall(r"stablehlo\.(\w+)\b(?!<)", lowered_for_tpu(*program)))


def _gpu_table():
    yield "| Training step | cuDNN calls | Loop steps | float32 | `lax` | bfloat16 | `lax` |"
    yield "|---|---|--:|--:|--:|--:|--:|"
    for name, case in (CONVOLUTIONS | POOLS | RESIZES | SAMPLERS).items():
        single, half = (
            both_on_gpu(case, t, "channels_last", True) for t in ("float32", "bfloat16")
        )
        sizes = [f"{p.temporaries / 2**20:.0f}" if p else "" for p in (*single, *half)]
        cells = name, len(half[0].cudnn) or "", half[0].steps or "", *sizes
        yield f"| {' | '.join(map(str, cells))} |"


def _tpu_table():
    def summary(case, function):
        found = on_tpu(*case.program(function, "bfloat16")) if function else {}
        heavy = ("convolution", "dot_general", "reduce_window", "select_and_scatter", "reduce")
        names = [name for name in (*heavy, "gather", "scatter") if name in found]
        return ", ".join(f"{found[name]} `{name}`" for name in names)

    yield "| Training step, bfloat16 | jaxkernels | `lax` |"
    yield "|---|---|---|"
    for name, case in (CONVOLUTIONS | POOLS | RESIZES).items():
        yield f"| {name} | {summary(case, case.ours)} | {summary(case, case.plain)} |"


if __name__ == "__main__":
    print(*{"gpu": _gpu_table, "tpu": _tpu_table}[sys.argv[1]](), sep="\n")
