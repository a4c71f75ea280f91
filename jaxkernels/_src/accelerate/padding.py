"""Moves an explicit pad into the convolution that reads it.

`jnp.pad` writes its other modes as slices, reversals and concatenations. They are recognised by
where each element comes from, so any other way to write the same padding is too.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxkernels._src.graph import editing, flattening, views
from jaxkernels._src.graph.editing import Atom, type_of
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import primitive
from jaxkernels._src.ops.conv import layers
from jaxkernels._src.ops.conv.native import regions
from jaxkernels._src.ops.conv.problem import UNIT_WINDOW, Window

_Producers = Mapping[Var, JaxprEqn]
# A pad of three axes is about this many equations deep.
_MAX_DEPTH = 32


class _Edge(NamedTuple):
    """How an axis of `size` elements is padded. The rest of its new length lies at the high end."""

    size: int
    low: int
    boundary: str


def is_zero(atom: Atom, producers: _Producers) -> bool:
    eqn = producers.get(atom) if isinstance(atom, Var) else None
    if eqn and eqn.primitive.name in ("convert_element_type", *views.MOVES):
        return is_zero(eqn.invars[0], producers)
    return isinstance(atom, Literal) and not np.any(atom.val)


def _gathered(atom: Atom, producers: _Producers) -> tuple[Atom, list[Any]]:
    """An earlier array, and for each axis the indices at which `atom` reads it."""
    known: dict[Var, tuple[Atom, list[Any]]] = {}

    def follow(atom: Atom, depth: int) -> tuple[Atom, list[Any]]:
        if isinstance(atom, Var) and atom not in known and atom in producers and depth:
            known[atom] = through(producers[atom], depth - 1) or follow(atom, 0)
        whole = atom, [np.arange(size) for size in type_of(atom).shape]
        return known.get(atom, whole) if isinstance(atom, Var) else whole

    def through(eqn: JaxprEqn, depth: int) -> tuple[Atom, list[Any]] | None:
        name, params = eqn.primitive.name, eqn.params
        if name == "concatenate":
            parts = [follow(part, depth) for part in eqn.invars if type_of(part).size]
            (root, first), axis = parts[0], params["dimension"]
            rest = [[i.tolist() for i in own[:axis] + own[axis + 1 :]] for _, own in parts]
            if any(other is not root for other, _ in parts) or rest.count(rest[0]) < len(rest):
                return None
            return root, [
                *first[:axis],
                np.concatenate([own[axis] for _, own in parts]),
                *first[axis + 1 :],
            ]
        if name in ("slice", "rev"):
            root, own = follow(eqn.invars[0], depth)
            if name == "rev":
                return root, [
                    i[::-1] if a in params["dimensions"] else i for a, i in enumerate(own)
                ]
            steps = params["strides"] or [1] * len(own)
            cuts = map(slice, params["start_indices"], params["limit_indices"], steps)
            return root, [i[cut] for i, cut in zip(own, cuts, strict=True)]
        source, view = views.source(eqn.outvars[0], producers)
        if source is eqn.outvars[0] or view.strides != View.whole(type_of(source).shape).strides:
            return None
        root, own = follow(source, depth)
        return root, [np.resize(i, size) for i, size in zip(own, view.shape, strict=True)]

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


def _unpadded(atom: Atom, producers: _Producers) -> tuple[Atom, Sequence[_Edge | None]] | None:
    """The array of which `atom` is a padded copy, and how each axis is padded."""
    eqn = producers.get(atom) if isinstance(atom, Var) else None
    if eqn and eqn.primitive.name == "pad" and is_zero(eqn.invars[1], producers):
        sides = zip(type_of(eqn.invars[0]).shape, eqn.params["padding_config"], strict=True)
        return eqn.invars[0], [
            _Edge(size, int(low), "zeros") if size and min(low, high) >= between == 0 else None
            for size, (low, high, between) in sides
        ]
    if eqn and eqn.primitive.name == "concatenate":
        root, indices = _gathered(atom, producers)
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


def _absorb(eqn: JaxprEqn, producers: _Producers) -> tuple[Any, Atom, list[int]] | None:
    """The layer with the padding in it, the unpadded image, and the order of that image's axes."""
    layer = eqn.params["operation"]
    source, view = views.permuted_source(eqn.invars[0], producers)
    found, image = _unpadded(source, producers), view.reshaped(layer.problem.input_shape)
    if not found or not image or None in found[1] or layer.problem.channels_first:
        return None
    (unpadded, edges), whole = found, View.whole(type_of(source).shape)
    windows, axes = list(layer.problem.windows), list(zip(*image, strict=True))
    for edge, axis in zip(edges, zip(*whole, strict=True), strict=True):
        if edge and edge.size != axis[0]:
            number = axes.index(axis) - 1 if axis in axes[1:-1] else None
            if number is None or not (window := _padded(windows[number], edge)):
                return None
            windows[number] = window
    if not set(axes) <= {(1, 0), *zip(*whole, strict=True)}:
        return None
    order = [whole.strides.index(stride) for stride in image.strides if stride]
    order += [axis for axis, size in enumerate(whole.shape) if size == 1]
    problem = dataclasses.replace(layer.problem, windows=tuple(windows))
    return dataclasses.replace(layer, problem=problem), unpadded, order


def _run(layer: Any, order: Sequence[int], x: jax.Array, other: jax.Array) -> Any:
    is_moved = sorted(long := [axis for axis in order if x.shape[axis] > 1]) != long
    return primitive.run(layer, x.transpose(order) if is_moved else x, other)


def absorbed(jaxpr: Jaxpr) -> Jaxpr:
    """A flat `jaxpr`, whose convolution kernels pad for themselves."""
    builder, producers = flattening.Builder(jaxpr), editing.producers(jaxpr)
    for eqn in jaxpr.eqns:
        layer = eqn.params.get("operation")
        is_convolution = isinstance(layer, layers.Convolution | layers.WeightGradient)
        if is_convolution and (found := _absorb(eqn, producers)):
            layer, image, order = found
            builder.replace(eqn, functools.partial(_run, layer, order), image, eqn.invars[1])
        else:
            builder.keep(eqn)
    return builder.finish()
