"""GridSample, AffineGrid and RoiAlign."""

import dataclasses

import jax

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array, Bool, Float
from jaxkernels._src.ops.grid_sample import api as grids
from jaxkernels._src.ops.roi_align import api as regions
from jaxkernels._src.ops.roi_align import spec as region_spec
from jaxkernels.compat import _grids
from jaxkernels.compat.onnx._attributes import FORMAT


def grid_sample(
    X: Array,
    grid: Array,
    *,
    align_corners: Bool = 0,
    mode: object = "linear",
    padding_mode: object = "zeros",
) -> jax.Array:
    return grids.grid_sample(
        X,
        grid,
        method=arguments.choice("mode", mode, ("linear", "nearest", "cubic")),
        boundary=arguments.choice("padding_mode", padding_mode, _grids.BOUNDARIES),
        align_corners=align_corners,
        data_format=FORMAT,
    )


def grid_sample_16(
    X: Array,
    grid: Array,
    *,
    align_corners: Bool = 0,
    mode: object = "bilinear",
    padding_mode: object = "zeros",
) -> jax.Array:
    arguments.array_type("X", X)
    arguments.image_shape("X", X, 2, channels_first=True, why=" before opset 20")
    method = arguments.choice("mode", mode, ("bilinear", "nearest", "bicubic")).removeprefix("bi")
    return grid_sample(X, grid, align_corners=align_corners, mode=method, padding_mode=padding_mode)


def affine_grid(theta: Array, size: object, *, align_corners: Bool = 0) -> jax.Array:
    outs = _grids.spatial_size(theta, size)
    # ONNX gives the grid the type of theta.
    return grids.affine_grid(theta, outs, align_corners=align_corners, dtype=theta.dtype)


@arguments.known_as(size="(output_height, output_width)")
def roi_align(
    X: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: object = "half_pixel",
    mode: object = "avg",
    output_height: object = 1,
    output_width: object = 1,
    sampling_ratio: object = 0,
    spatial_scale: Float = 1.0,
) -> jax.Array:
    coordinates = arguments.choice(
        "coordinate_transformation_mode",
        coordinate_transformation_mode,
        ("half_pixel", "output_half_pixel"),
    )
    height = arguments.integer("output_height", output_height)
    spec = region_spec.parse(
        X,
        rois,
        batch_indices,
        (height, arguments.integer("output_width", output_width)),
        spatial_scale=spatial_scale,
        sampling_ratio=arguments.integer("sampling_ratio", sampling_ratio, minimum=0) or None,
        aligned=coordinates == "half_pixel",
        reduction=arguments.choice("mode", mode, ("avg", "max")),
        data_format=FORMAT,
    )
    spec = dataclasses.replace(spec, max_of_corners=spec.reduction == "max")
    return regions.run(spec, X, rois, batch_indices)


def roi_align_10(
    X: Array,
    rois: Array,
    batch_indices: Array,
    *,
    mode: object = "avg",
    output_height: object = 1,
    output_width: object = 1,
    sampling_ratio: object = 0,
    spatial_scale: Float = 1.0,
) -> jax.Array:
    return roi_align(
        X,
        rois,
        batch_indices,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )
