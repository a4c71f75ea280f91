"""RoI align."""

import jax

from jaxkernels._src import data_format as formats
from jaxkernels._src import dispatch
from jaxkernels._src.arguments import Array, Bool, Float, Int, Ints
from jaxkernels._src.roi_align import spec as specs
from jaxkernels._src.roi_align import xla


def _compute(
    spec: specs.RoiSpec, x: jax.Array, boxes: jax.Array, batch_indices: jax.Array
) -> jax.Array:
    y = xla.align(spec, formats.to_channels_last(x, spec.channels_first), boxes, batch_indices)
    return formats.from_channels_last(y, spec.channels_first)


# Takes a parsed spec, in which a front end may have set `max_of_corners`.
run = dispatch.operator("roi_align", _compute, batched_like=1)


def roi_align(
    x: Array,
    boxes: Array,
    batch_indices: Array,
    size: Ints,
    *,
    spatial_scale: Float = 1.0,
    sampling_ratio: Int | None = None,
    aligned: Bool = True,
    reduction: str = "avg",
    data_format: str = "channels_last",
) -> jax.Array:
    """Divides each box into bins, and pools a regular grid of bilinear samples in each bin.

    As in torchvision, a sample up to a pixel beyond the centres of the outer pixels reads the
    edge, and one further out is 0. A box gives zeros, with gradient 0, if a scaled coordinate is
    NaN, infinite or 2**24 and beyond, or if its traced batch index is out of range. The gradient
    of `boxes` holds the number of samples fixed.

    Args:
      x: `(N, H, W, C)`.
      boxes: `(K, 4)`, as x1, y1, x2, y2, of any float type.
      batch_indices: `(K,)` integers: each box's image. If known, they must lie in `[0, N)`.
      size: The bins along each axis, `(height, width)`.
      spatial_scale: The factor that takes `boxes` to pixels of `x`.
      sampling_ratio: The samples of a bin along each axis, or `None` for the bin's extent in
        pixels, rounded up.
      aligned: Whether pixel `i` has its centre at `i + 0.5`. If not, the centre is at `i`, and
        boxes are at least one pixel wide and high. torchvision's default is `False`.
      reduction: `"avg"`, or `"max"`, which propagates NaN and sends its gradient to the first of
        equal samples.
      data_format: `"channels_last"`, or `"channels_first"` for `x` and the result.

    Returns:
      `(K, *size, C)`, in `x`'s type and format.
    """
    options = spatial_scale, sampling_ratio, aligned, reduction, data_format
    return run(specs.parse(x, boxes, batch_indices, size, *options), x, boxes, batch_indices)
