"""Moves an explicit pad into the convolution that reads it.

`jnp.pad` writes its other modes as slices, reversals and concatenations. They are recognised by
where each element comes from, so any other way to write the same padding is too.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, kind, size_of, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import primitive
from jaxkernels._src.ops.conv import layers
from jaxkernels._src.ops.conv.native import regions
from jaxkernels._src.ops.conv.problem import UNIT_WINDOW, Window

# A pad of three axes is about this many equations deep.
_MAX_DEPTH = 32


class _Edge(NamedTuple):
    """How an axis of `size` elements is padded. The rest of its new length lies at the high end."""

    size: int
    low: int
    boundary: str


def _picks(atom: Atom, graph: Graph) -> tuple[Atom, list[Any]]:
    """The source of a view, and its indices along each axis if it only slices and repeats."""
    source, moved = graph.source(atom)
    shape, view = type_of(source).shape, moved.reshaped(type_of(atom).shape)
    if source is atom or not view or len(view.shape) != len(shape):
        return source, []
    picks = []
    starts, places = np.unravel_index(view.offset, shape), View.whole(shape).strides
    for (count, stride), start, place, size in zip(view.axes, starts, places, shape, strict=True):
        step, rest = divmod(stride, place) if place else (0, stride)
        if rest or start + (count - 1) * step >= size:
            return source, []
        picks.append(start + np.arange(count) * step)
    return source, picks


def _gathered(atom: Atom, graph: Graph) -> tuple[Atom, list[Any]]:
    """An earlier array, and for each axis the indices at which `atom` reads it."""
    known: dict[Var, tuple[Atom, list[Any]]] = {}

    def follow(atom: Atom, depth: int) -> tuple[Atom, list[Any]]:
        if isinstance(atom, Var) and atom not in known and (eqn := graph.producer(atom)) and depth:
            known[atom] = through(eqn, atom, depth - 1) or follow(atom, 0)
        whole = atom, [np.arange(size) for size in type_of(atom).shape]
        return known.get(atom, whole) if isinstance(atom, Var) else whole

    def through(eqn: JaxprEqn, result: Var, depth: int) -> tuple[Atom, list[Any]] | None:
        name, params = kind(eqn), eqn.params
        if name == "concatenate":
            parts = [follow(part, depth) for part in eqn.invars if size_of(part)]
            (root, first), axis = parts[0], params["dimension"]
            rest = [[i.tolist() for i in own[:axis] + own[axis + 1 :]] for _, own in parts]
            if any(other is not root for other, _ in parts) or rest.count(rest[0]) < len(rest):
                return None
            joined = np.concatenate([own[axis] for _, own in parts])
            return root, [*first[:axis], joined, *first[axis + 1 :]]
        if name == "rev":
            root, own = follow(eqn.invars[0], depth)
            return root, [i[::-1] if a in params["dimensions"] else i for a, i in enumerate(own)]
        source, picks = _picks(result, graph)
        if not picks:
            return None
        root, own = follow(source, depth)
        return root, [i[pick] for i, pick in zip(own, picks, strict=True)]

    return follow(atom, _MAX_DEPTH)


def _edge(indices: Any, size: int) -> _Edge | None:
    if np.array_equal(indices, np.arange(size)):
        return _Edge(size, 0, "zeros")
    for low in np.flatnonzero(indices[: max(len(indices) - size + 1, 0)] == 0).tolist():
        for boundary in ("border", "reflection", "wrap"):
            window = dataclasses.replace(UNIT_WINDOW, size=size, low=low, boundary=boundary)
            if all(regions.folded(window, i - low) == at for i, at in enumerate(indices.tolist())):
                return _Edge(size, low, boundary)
    return None


def _unpadded(atom: Atom, graph: Graph) -> tuple[Atom, Sequence[_Edge | None]] | None:
    """The array of which `atom` is a padded copy, and how each axis is padded."""
    if (eqn := graph.producer(atom, "pad")) and graph.constant(eqn.invars[1]) == 0:
        sides = zip(type_of(eqn.invars[0]).shape, eqn.params["padding_config"], strict=True)
        return eqn.invars[0], [
            _Edge(size, int(low), "zeros") if size and min(low, high) >= between == 0 else None
            for size, (low, high, between) in sides
        ]
    if graph.producer(atom, "concatenate"):
        root, indices = _gathered(atom, graph)
        return None if root is atom else (root, [*map(_edge, indices, type_of(root).shape)])
    return None


def _padded(window: Window, edge: _Edge) -> Window | None:
    """`window`, over the axis as it was before `edge` padded it."""
    reads_past = window.low > 0 or window.overhang > 0
    if window.spread > 1 or (reads_past and {window.boundary, edge.boundary} != {"zeros"}):
        return None
    high = window.high + window.size - edge.size - edge.low
    changes: Any = {"size": edge.size, "low": window.low + edge.low, "boundary": edge.boundary}
    return dataclasses.replace(window, high=high, **changes)


def absorb(graph: Graph, eqn: JaxprEqn) -> Replacement | None:
    """The convolution that `eqn` runs, on its image as that was before it was padded."""
    kernel = primitive.chosen(eqn)
    if not (problem := layers.problem_of(kernel)):
        return None
    source, view = graph.permuted_source(eqn.invars[0])
    found, image = _unpadded(source, graph), view.reshaped(problem.input_shape)
    if not found or not image or None in found[1] or problem.channels_first:
        return None
    (unpadded, edges), whole = found, View.whole(type_of(source).shape)
    windows, axes = list(problem.windows), image.axes
    for edge, axis in zip(edges, whole.axes, strict=True):
        if edge and edge.size != axis[0]:
            number = axes.index(axis) - 1 if axis in axes[1:-1] else None
            if number is None or not (window := _padded(windows[number], edge)):
                return None
            windows[number] = window
    if not set(axes) <= {(1, 0), *whole.axes}:
        return None
    order = [whole.strides.index(stride) for stride in image.strides if stride]
    order += [axis for axis, size in enumerate(whole.shape) if size == 1]
    padding = layers.with_problem(kernel, dataclasses.replace(problem, windows=tuple(windows)))
    return Replacement(functools.partial(_run, padding, order), [unpadded, eqn.invars[1]])


def _run(layer: Any, order: Sequence[int], x: jax.Array, other: jax.Array) -> Any:
    is_moved = sorted(long := [axis for axis in order if x.shape[axis] > 1]) != long
    return primitive.run(layer, x.transpose(order) if is_moved else x, other)
