"""Deformable DETR's attention as a layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from flax import nnx
from jax.nn import initializers
from jax.typing import DTypeLike

from jaxkernels._src import arguments, batch_axes
from jaxkernels._src.arguments import Array, Int, Ints
from jaxkernels._src.ops.deformable_attention.api import deformable_attention


class DeformableAttention(nnx.Module):
    """Multi-scale deformable attention, from Deformable DETR (Zhu et al., 2021).

    For each head, a query predicts `num_points` offsets from its reference point on each level,
    and a softmax over all of them. The head's result is the weighted sum of bilinear samples of the
    projected `value`. As in the paper, the weights start out equal, and each head's points start on
    a ray of its own, 1 to `num_points` pixels out.

    Args:
      features: the channels of the query, the value and the result.
      num_heads: the number of heads, which divides `features`.
      num_levels: the number of feature maps in `value`.
      num_points: the samples that each head takes on each level.
      dtype: the dtype of the projections. By default it follows from the input and the parameters.
        Sampling locations and the softmax are float32 or wider.
      param_dtype: the dtype of the parameters.
      rngs: the source of the initializers' keys.

    Attributes:
      sampling_offsets: the `nnx.Linear` from a query to its offsets. All four layers are named as
        in the paper's checkpoints and in `transformers`.
      attention_weights: the `nnx.Linear` from a query to the logits of its samples.
      value_proj: the `nnx.Linear` that is applied to `value` before it is sampled.
      output_proj: the `nnx.Linear` that joins the heads.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> from jaxkernels.nnx import DeformableAttention
      >>> layer = DeformableAttention(16, num_heads=2, num_levels=2, rngs=nnx.Rngs(0))
      >>> query, centres = jnp.ones((1, 5, 16)), jnp.full((1, 5, 2, 2), 0.5)
      >>> layer(query, centres, jnp.ones((1, 20, 16)), [(4, 4), (2, 2)]).shape
      (1, 5, 16)
    """

    def __init__(
        self,
        features: Int,
        *,
        num_heads: Int = 8,
        num_levels: Int = 4,
        num_points: Int = 4,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.features = arguments.integer("features", features)
        self.num_heads = arguments.integer("num_heads", num_heads)
        self.num_levels = arguments.integer("num_levels", num_levels)
        self.num_points = arguments.integer("num_points", num_points)
        self.dtype, self.param_dtype = dtype, param_dtype
        if self.features % self.num_heads:
            raise ValueError(f"num_heads={num_heads} must divide features={features}")

        def linear(
            outputs: int, kernel_init: Any, bias_init: Any = initializers.zeros
        ) -> nnx.Linear:
            return nnx.Linear(
                self.features,
                outputs,
                dtype=dtype,
                param_dtype=param_dtype,
                kernel_init=kernel_init,
                bias_init=bias_init,
                rngs=rngs,
            )

        rays = _rays(self.num_heads, self.num_levels, self.num_points).ravel()
        self.sampling_offsets = linear(rays.size, initializers.zeros, initializers.constant(rays))
        self.attention_weights = linear(rays.size // 2, initializers.zeros)
        self.value_proj = linear(self.features, initializers.xavier_uniform())
        self.output_proj = linear(self.features, initializers.xavier_uniform())

    @arguments.unwrapping
    def __call__(
        self,
        query: Array,
        reference_points: Array,
        value: Array,
        spatial_shapes: Sequence[Ints] | Array,
        *,
        value_mask: Array | None = None,
    ) -> jax.Array:
        """Attends from each query to `value`. There may be any number of batch axes.

        Args:
          query: `(..., Q, features)`, with any position embedding already added.
          reference_points: `(..., Q, num_levels, 2)` as x, y, or `(..., Q, num_levels, 4)` as a
            box's centre, width and height. 0 and 1 are the outer edges of a level. Offsets count
            pixels from a point, and `1 / (2 * num_points)` of a box's sides from its centre. An
            axis of size 1 is broadcast.
          value: `(..., S, features)`: the levels one after another, each flattened row by row.
          spatial_shapes: `(H, W)` of each level, known when tracing. Their areas add up to `S`.
          value_mask: `(..., S)` booleans: true for real pixels, and false for padding.

        Returns:
          `(..., Q, features)`.
        """
        levels = self._levels(spatial_shapes)
        self._check_arrays(query, reference_points, value, sum(h * w for h, w in levels))
        values = self.value_proj(jnp.asarray(value))
        if value_mask is not None:
            _check_mask(value_mask, value.shape[:-1])
            values = jnp.where(value_mask[..., None], values, 0)
        values = values.reshape(*value.shape[:-1], self.num_heads, self.features // self.num_heads)

        offsets = self.sampling_offsets(jnp.asarray(query))
        logits = self.attention_weights(jnp.asarray(query))
        # In bfloat16, a location could not tell apart the pixels of a level that is 256 wide.
        wide = arguments.accumulation_dtype(offsets.dtype)
        heads, samples = (*query.shape[:-1], self.num_heads), (self.num_levels, self.num_points)
        locations = _locations(
            jnp.asarray(reference_points, wide),
            offsets.astype(wide).reshape(*heads, *samples, 2),
            levels,
        )
        logits = logits.astype(wide).reshape(*heads, self.num_levels * self.num_points)
        weights = jax.nn.softmax(logits).reshape(*heads, *samples)

        def attend(values: jax.Array, locations: jax.Array, weights: jax.Array) -> jax.Array:
            return deformable_attention(values, levels, locations, weights)

        return self.output_proj(batch_axes.as_one(attend, 3, values, locations, weights))

    def _levels(self, spatial_shapes: object) -> list[tuple[int, ...]]:
        pairs = arguments.static("spatial_shapes", spatial_shapes)
        is_nested = isinstance(pairs, list) and all(isinstance(pair, list) for pair in pairs)
        if not is_nested or len(pairs) != self.num_levels:
            raise ValueError(
                f"spatial_shapes={pairs!r} must have an (H, W) for each of "
                f"num_levels={self.num_levels} levels"
            )
        return [arguments.integers(f"spatial_shapes[{i}]", p, 2) for i, p in enumerate(pairs)]

    def _check_arrays(self, query: Array, points: Array, value: Array, pixels: int) -> None:
        for name, array in (("query", query), ("reference_points", points), ("value", value)):
            arguments.array_type(name, array)
        if query.ndim < 2 or query.shape[-1] != self.features:
            raise ValueError(
                f"query has shape {query.shape}, but must be (..., Q, {self.features})"
            )
        if value.shape != (shape := (*query.shape[:-2], pixels, self.features)):
            raise ValueError(
                f"value has shape {value.shape}, but must be {shape}, with query's batch axes and "
                "the pixels of spatial_shapes"
            )
        leading = (*query.shape[:-1], self.num_levels)
        if (
            points.ndim != len(leading) + 1
            or points.shape[-1] not in (2, 4)
            or any(n not in (1, m) for n, m in zip(points.shape[:-1], leading, strict=True))
        ):
            raise ValueError(
                f"reference_points has shape {points.shape}, but must be {(*leading, 2)} or "
                f"{(*leading, 4)}: a point or a box for each query and level"
            )


def _check_mask(mask: Array, shape: tuple[int, ...]) -> None:
    # A float mask may well be one that is added to logits, where 0 means the opposite.
    if not jnp.isdtype(mask.dtype, ("bool", "integral")):
        raise TypeError(f"value_mask has type {mask.dtype}, but must be bool: true for real pixels")
    if mask.shape != shape:
        raise ValueError(f"value_mask has shape {mask.shape}, but must be {shape}")


def _rays(heads: int, levels: int, points: int) -> npt.NDArray[np.float64]:
    """`(heads, levels, points, 2)`: point `i` lies on the square that is `i + 1` pixels out."""
    angles = np.linspace(0, 2 * np.pi, heads, endpoint=False)
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    # Rounded, so that a quarter turn gives whole pixels exactly.
    directions = np.round(directions / abs(directions).max(axis=-1, keepdims=True), 12)
    rays = directions[:, None, None] * np.arange(1, points + 1)[:, None]
    return np.broadcast_to(rays, (heads, levels, points, 2))


def _locations(
    reference_points: jax.Array, offsets: jax.Array, levels: Sequence[Sequence[int]]
) -> jax.Array:
    """Of the shape of `offsets`, which is `(..., Q, heads, levels, points, 2)`."""
    references = reference_points[..., None, :, None, :]
    if references.shape[-1] == 4:
        return references[..., :2] + offsets * references[..., 2:] / (2 * offsets.shape[-2])
    widths_and_heights = np.array(levels, offsets.dtype)[:, None, ::-1]
    return references + offsets / np.expand_dims(widths_and_heights, tuple(range(offsets.ndim - 3)))
