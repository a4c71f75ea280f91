"""Deformable convolution."""

import functools

import jax
from jax import lax

from jaxkernels._src import arguments, backends, dispatch
from jaxkernels._src import data_format as formats
from jaxkernels._src.arguments import Array, Float, Int, Ints, Precision
from jaxkernels._src.conv_spec import Options
from jaxkernels._src.deform_conv import columns, cpu, xla
from jaxkernels._src.deform_conv import spec as specs
from jaxkernels._src.windows import Padding

_KERNELS = {
    "gpu": "jaxkernels._src.deform_conv.pallas_gpu",
    "tpu": "jaxkernels._src.deform_conv.pallas_tpu",
}


def _on_xla(
    spec: specs.DeformSpec, bias: jax.Array | None, slope: jax.Array, *arrays: jax.Array
) -> jax.Array:
    sums = dispatch.by_platform(
        *arrays,
        cpu=functools.partial(cpu.convolve, spec),
        default=functools.partial(xla.convolve, spec),
    )
    return columns.finish(spec, sums, bias, slope, arrays[0].dtype)


def _compute(
    static: tuple[specs.DeformSpec, str | None],
    x: jax.Array,
    offset: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    slope: jax.Array,
) -> jax.Array:
    spec, implementation = static
    conv = spec.conv
    fields = [
        lax.collapse(formats.to_channels_last(field, conv.channels_first), 1, -1)
        for field in (offset, mask)
        if field is not None
    ]
    arrays = (
        formats.to_channels_last(x, conv.channels_first),
        formats.weight_to_channels_last(weight, conv.channels_first),
        *fields,
    )
    if implementation:
        y = backends.run(
            "deform_conv2d", implementation, _KERNELS, _on_xla, spec, bias, slope, *arrays
        )
    else:
        y = _on_xla(spec, bias, slope, *arrays)
    return formats.from_channels_last(y, conv.channels_first)


_deform_conv2d = dispatch.operator("deform_conv2d", _compute)
_deform_conv3d = dispatch.operator("deform_conv3d", _compute)


def deform_conv2d(
    x: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    mask: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: Int = 1,
    activation: str | None = None,
    negative_slope: Float = 0.01,
    precision: Precision = None,
    data_format: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """Deformable convolution: v1 without a mask, v2 with one.

    Each tap samples `x` bilinearly at its usual place plus an offset, with zeros outside the
    image, as in torchvision. At a whole coordinate, an offset's gradient is the difference to the
    right. A NaN, infinite or huge offset samples 0 and gets gradient 0. Padding only places the
    taps: an offset can reach what negative padding crops.

    `stride`, `padding`, `dilation`, `groups`, `activation`, `negative_slope` and `precision` are
    those of `conv3d`.

    Args:
      x: `(N, H, W, in)`.
      offset: `(N, out_h, out_w, G * kh * kw * 2)`, in pixels, of any float type. Channels run
        `[offset group][kernel row][kernel column][dy, dx]`. The number of offset groups `G`
        follows from this shape; it divides `in` and is independent of `groups`.
      weight: `(kh, kw, in/groups, out)`, of `x`'s type.
      bias: `(out,)`, of any float type.
      mask: `(N, out_h, out_w, G * kh * kw)`, of any float type: a factor for each sample.
      data_format: `"channels_last"`, or `"channels_first"` for `x`, `offset` and `mask` with
        channels on axis 1 and `weight` of `(out, in/groups, kh, kw)`.
      implementation: `None` for the fastest on the platform, or a backend's name.

    Returns:
      An array with `out` channels, in `x`'s type and format.
    """
    options = Options(stride, padding, dilation, groups, activation, precision)
    spec = specs.parse(2, x, offset, weight, bias, mask, options, data_format)
    slope = arguments.scalar("negative_slope", negative_slope)
    kernel = backends.parse(implementation)
    return _deform_conv2d((spec, kernel), x, offset, weight, bias, mask, slope)


def deform_conv3d(
    x: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    mask: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: Int = 1,
    activation: str | None = None,
    negative_slope: Float = 0.01,
    precision: Precision = None,
    data_format: str = "channels_last",
) -> jax.Array:
    """`deform_conv2d` with a depth axis: sampling is trilinear, and offsets are `[dz, dy, dx]`."""
    options = Options(stride, padding, dilation, groups, activation, precision)
    spec = specs.parse(3, x, offset, weight, bias, mask, options, data_format)
    slope = arguments.scalar("negative_slope", negative_slope)
    return _deform_conv3d((spec, None), x, offset, weight, bias, mask, slope)
