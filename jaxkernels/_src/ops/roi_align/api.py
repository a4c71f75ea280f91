"""RoI align, from one image or from a feature pyramid."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal

import jax

from jaxkernels._src import arguments, dispatch
from jaxkernels._src import data_format as formats
from jaxkernels._src.arguments import Array, Bool, DataFormat, Float, Int, Ints
from jaxkernels._src.native.operator import Kernels
from jaxkernels._src.ops.roi_align import levels as level_choice
from jaxkernels._src.ops.roi_align import native, xla
from jaxkernels._src.ops.roi_align import spec as specs
from jaxkernels._src.pallas import backends


def _align(
    name: str,
    implementation: str | None,
    pyramid: tuple[specs.RoiSpec, ...],
    features: Sequence[jax.Array],
    boxes: jax.Array,
    batch_indices: jax.Array,
    levels: jax.Array | int,
) -> jax.Array:
    spec, x = pyramid[0], features[0]
    batch = x.shape[0]

    def in_format(pool: xla.Pool, *arrays: jax.Array) -> jax.Array:
        *features, boxes, sources = arrays
        features = [formats.to_channels_last(x, spec.channels_first) for x in features]
        y = xla.align(pool, pyramid, features, boxes, sources)
        return formats.from_channels_last(y, spec.channels_first)

    points = boxes, level_choice.sources(boxes, batch_indices, batch, levels)
    if backends.is_pallas(implementation):
        from jaxkernels._src.ops.roi_align import gpu

        pool = functools.partial(backends.run, name, implementation, {"gpu": gpu}, xla.pool_bins)
        return in_format(pool, *features, *points)
    shape = formats.resized((boxes.shape[0], *x.shape[1:]), spec.outs, spec.channels_first)
    return Kernels(name, implementation, native, pyramid, batched=False).sampler(
        functools.partial(in_format, xla.pool_bins),
        jax.ShapeDtypeStruct(shape, x.dtype),
        features,
        points,
        refusal="the kernels only average" if spec.reduction == "max" else None,
        has_point_gradients=False,
    )


def _compute(
    static: tuple[specs.RoiSpec, str | None], x: jax.Array, *boxes: jax.Array
) -> jax.Array:
    spec, implementation = static
    return _align("roi_align", implementation, (spec,), [x], boxes[0], boxes[1], 0)


def _compute_pyramid(
    static: tuple[specs.PyramidSpec, str | None],
    boxes: jax.Array,
    features: Sequence[jax.Array],
    batch_indices: jax.Array,
    levels: jax.Array | None,
) -> jax.Array:
    spec, implementation = static
    placed = boxes, batch_indices, level_choice.of_boxes(spec, boxes, levels)
    return _align("multiscale_roi_align", implementation, spec.levels, features, *placed)


_multiscale_roi_align = dispatch.operator("multiscale_roi_align", _compute_pyramid)
_roi_align = dispatch.operator("roi_align", _compute, batched_like=1)


def run(spec: specs.RoiSpec, *arrays: Array, implementation: str | None = None) -> jax.Array:
    """Takes a parsed spec, in which a front end may have set `max_of_corners`."""
    backend = dispatch.parse_implementation("roi_align", implementation, "native", "pallas")
    return _roi_align((spec, backend), *arrays)


@arguments.unwrapping
def roi_align(
    x: Array,
    boxes: Array,
    batch_indices: Array,
    size: Ints,
    *,
    spatial_scale: Float = 1.0,
    sampling_ratio: Int | None = None,
    aligned: Bool = True,
    reduction: Literal["avg", "max"] = "avg",
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native", "pallas", "interpret_gpu"] | None = None,
) -> jax.Array:
    """Divides each box into bins, and pools a regular grid of bilinear samples in each bin.

    This is RoIAlign, from [Mask R-CNN](https://arxiv.org/abs/1703.06870).

    As in torchvision, a sample up to a pixel beyond the centres of the outer pixels reads the
    edge, and one further out is 0. A box gives NaN if it holds one, or if its traced batch index
    is out of range. It gives zeros if a scaled coordinate is infinite or 2**24 and beyond. Either
    way it passes no gradient. The gradient of `boxes` holds the number of samples fixed.

    Args:
      x: `(N, H, W, C)`.
      boxes: `(K, 4)`, as x1, y1, x2, y2, of any float dtype.
      batch_indices: `(K,)` integers: each box's image, or -1 for a padding box, which gives zeros.
        Any other known index outside `[0, N)` is an error.
      size: the bins along each axis, `(height, width)`.
      spatial_scale: the factor that takes `boxes` to pixels of `x`.
      sampling_ratio: the samples of a bin along each axis, or `None` for the bin's extent in
        pixels, rounded up.
      aligned: whether pixel `i` has its centre at `i + 0.5`. If not, the centre is at `i`, and
        boxes are at least one pixel wide and high. torchvision's default is `False`.
      reduction: `"avg"`, or `"max"`, which propagates NaN and sends its gradient to the first of
        equal samples.
      data_format: `"channels_last"`, or `"channels_first"` for `x` and the result.
      implementation: `"native"` for the compiled CPU kernel, `"pallas"` for the GPU's,
        `"interpret_gpu"` for that in an interpreter, or `"xla"`. `None` takes the CPU kernel where
        it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      `(K, *size, C)`, in `x`'s dtype and format.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.arange(12.0).reshape(1, 3, 4, 1)
      >>> boxes, images = jnp.array([[0.0, 0, 4, 2]]), jnp.array([0])
      >>> jk.roi_align(x, boxes, images, (1, 2)).ravel().tolist()
      [2.5, 4.5]
    """
    options = spatial_scale, sampling_ratio, aligned, reduction, data_format
    spec = specs.parse(x, boxes, batch_indices, size, *options)
    return run(spec, x, boxes, batch_indices, implementation=implementation)


@arguments.unwrapping
def multiscale_roi_align(
    features: Sequence[Array],
    boxes: Array,
    batch_indices: Array,
    size: Ints,
    *,
    spatial_scales: Sequence[Float] | Array,
    levels: Array | None = None,
    sampling_ratio: Int | None = None,
    aligned: Bool = True,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native", "pallas", "interpret_gpu"] | None = None,
) -> jax.Array:
    """`roi_align` from a feature pyramid. Each box is sampled at its own level alone.

    With `aligned=False`, this is torchvision's `MultiScaleRoIAlign`. Levels are chosen as in
    [Feature Pyramid Networks](https://arxiv.org/abs/1612.03144).

    Args:
      features: a sequence of `(N, H, W, C)`, finest first, that differ only in `H` and `W`.
      boxes: `(K, 4)`, as x1, y1, x2, y2, of any float dtype, in pixels of the input image.
      batch_indices: `(K,)` integers: each box's image, or -1 for a padding box, which gives zeros.
      size: the bins along each axis, `(height, width)`.
      spatial_scales: for each level, the factor that takes `boxes` to its pixels.
      levels: `(K,)` integers: each box's place in `features`, or -1 for zeros. `None` takes it from
        the box's area: from 224 x 224 it is pooled at a scale of 1/16, from 448 x 448 at 1/32, and
        so on both ways, as far as there are levels. Among several levels, a negative area has none.
      sampling_ratio: as in `roi_align`.
      aligned: as in `roi_align`.
      data_format: `"channels_last"`, or `"channels_first"` for `features` and the result.
      implementation: as in `roi_align`.

    Returns:
      `(K, *size, C)`, in the features' dtype and format.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> features = [jnp.full((1, 32, 32, 1), 8.0), jnp.full((1, 16, 16, 1), 16.0)]
      >>> boxes, images = jnp.array([[0.0, 0, 64, 64], [0, 0, 224, 224]]), jnp.array([0, 0])
      >>> options = dict(spatial_scales=(1 / 8, 1 / 16), sampling_ratio=2)
      >>> jk.multiscale_roi_align(features, boxes, images, (1, 1), **options).ravel()
      Array([ 8., 16.], dtype=float32)
    """
    arrays = specs.pyramid(features)
    options = size, spatial_scales, sampling_ratio, aligned, data_format
    spec = specs.parse_pyramid(arrays, boxes, batch_indices, levels, *options)
    backend = dispatch.parse_implementation(
        "multiscale_roi_align", implementation, "native", "pallas"
    )
    return _multiscale_roi_align((spec, backend), boxes, arrays, batch_indices, levels)
