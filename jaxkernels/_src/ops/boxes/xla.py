"""Greedy suppression in XLA, a tile of boxes at a time.

A tile is first compared with the boxes kept so far, and then settled within itself. No step holds
more than a tile by a tile, and the loops end with the last output or the last candidate.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src.ops.boxes import overlap

_TILE = 256


def sort_keys(boxes: jax.Array, scores: jax.Array, threshold: jax.Array | None) -> jax.Array:
    """Integers that rise as the scores fall. A box that may not be chosen has the largest."""
    allowed = ~jnp.isnan(scores) & ~jnp.isnan(boxes).any(axis=-1)
    if threshold is not None:
        allowed &= scores > threshold.astype(scores.dtype)
    integer = np.iinfo(f"int{8 * scores.dtype.itemsize}")
    magnitude = lax.bitcast_convert_type(abs(scores), integer.dtype)
    return jnp.where(allowed, jnp.where(scores > 0, -magnitude, magnitude), integer.max)


class _Boxes(NamedTuple):
    corners: jax.Array
    classes: jax.Array | None
    # Each one's place in the caller's arrays, or -1 if there is no box.
    origin: jax.Array


def _tile(boxes: _Boxes, start: jax.Array, size: int) -> _Boxes:
    tile: _Boxes = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), boxes)
    return tile


def _clashes(earlier: _Boxes, later: _Boxes, threshold: jax.Array) -> jax.Array:
    """Whether each of `earlier`, if it is kept, suppresses each of `later`."""
    clash = overlap.pairwise("iou", earlier.corners, later.corners) > threshold
    if earlier.classes is not None and later.classes is not None:
        clash &= earlier.classes[:, None] == later.classes[None, :]
    return clash & (earlier.origin >= 0)[:, None]


def _settle(candidates: jax.Array, clashes: jax.Array) -> jax.Array:
    """Keeps each candidate that no earlier kept one clashes with.

    A round fixes at least the first box that was still wrong, so the fixed point is the greedy
    result. It takes as many rounds as the longest chain of clashes, usually a handful.
    """
    clashes = jnp.triu(clashes, 1)

    def improve(state: Any) -> Any:
        kept, _ = state
        better = candidates & ~(clashes & kept[:, None]).any(axis=0)
        return better, (better != kept).any()

    kept: jax.Array = lax.while_loop(lambda s: s[1], improve, (candidates, candidates.any()))[0]
    return kept


def _suppress_one(
    max_outputs: int,
    corners: jax.Array,
    keys: jax.Array,
    threshold: jax.Array,
    classes: jax.Array | None,
) -> jax.Array:
    size = _TILE if jax.export.is_symbolic_dim(keys.shape[0]) else min(_TILE, keys.shape[0])
    keys, order = lax.sort_key_val(keys, lax.iota(np.int32, keys.shape[0]))
    allowed = keys < np.iinfo(keys.dtype).max
    candidates = allowed.sum(dtype=np.int32)
    # A tile more, so that the last one is whole.
    order = jnp.pad(jnp.where(allowed, order, -1), (0, size), constant_values=-1)
    ranked = _Boxes(corners[order], None if classes is None else classes[order], order)
    capacity = -(-max_outputs // size) * size

    def is_unfinished(state: Any) -> Any:
        start, count, _ = state
        return (start < candidates) & (count < max_outputs)

    def take_tile(state: Any) -> Any:
        start, count, kept = state
        tile = _tile(ranked, start, size)

        def survive(i: jax.Array, alive: jax.Array) -> jax.Array:
            return alive & ~_clashes(_tile(kept, i * size, size), tile, threshold).any(axis=0)

        alive = lax.fori_loop(np.int32(0), (count + size - 1) // size, survive, tile.origin >= 0)
        alive = _settle(alive, _clashes(tile, tile, threshold))
        places = jnp.where(alive, count + alive.cumsum(dtype=np.int32) - 1, capacity)
        kept = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), kept, tile)
        return start + size, count + alive.sum(dtype=np.int32), kept

    nothing = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(capacity, *x.shape[1:])), ranked)
    zero = jnp.zeros_like(candidates)
    start = zero, zero, nothing._replace(origin=nothing.origin - 1)
    indices: jax.Array = lax.while_loop(is_unfinished, take_tile, start)[2].origin
    return indices[:max_outputs]


def suppress(
    max_outputs: int,
    boxes: jax.Array,
    keys: jax.Array,
    threshold: jax.Array,
    classes: jax.Array | None = None,
) -> jax.Array:
    """`(batch, max_outputs)` indices, from `(batch, N, 4)` boxes and their `sort_keys`."""
    if 0 in (*keys.shape, max_outputs):
        return jnp.full_like(keys, -1, np.int32, (keys.shape[0], max_outputs))

    def of_image(boxes: jax.Array, keys: jax.Array, classes: jax.Array | None) -> jax.Array:
        return _suppress_one(max_outputs, boxes, keys, threshold, classes)

    return jax.vmap(of_image)(boxes, keys, classes)
