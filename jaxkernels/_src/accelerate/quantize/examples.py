"""Follows the examples of a batch through a program.

Where they lie in an array is one number, a stride: the element at flat index `i` belongs to example
`i // stride % count`. A reshape leaves that as it is, even one that joins examples and windows.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.accelerate import control_flow
from jaxkernels._src.graph import editing, flattening
from jaxkernels._src.graph.equations import Atom, kind

# In the place of a stride: the examples have been combined, or have gone where we cannot follow.
MIXED, LOST = -2, -1
# And `_ONLY - k` is for an array that is made from example `k` alone.
_ONLY = -3
# `None` is for an array that does not depend on the examples.
Strides: TypeAlias = list[int | None]


def follow(jaxpr: Jaxpr, inputs: Strides, count: int) -> Strides:
    """The strides of `count` examples in the results of a flat `jaxpr`, given those in `inputs`."""
    found = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Atom]) -> Strides:
        return [found.get(atom) if isinstance(atom, Var) else None for atom in atoms]

    for eqn in jaxpr.eqns:
        if any(given := read(eqn.invars)):
            found.update(zip(eqn.outvars, _of_results(eqn, given, count), strict=True))
    return read(jaxpr.outvars)


def place(shape: Sequence[int], stride: int, count: int) -> tuple[int, int] | None:
    """The axis that holds `count` examples, `stride` elements apart, and their step along it."""
    for axis, size in enumerate(shape if stride > 0 else ()):
        step, rest = divmod(stride, math.prod(shape[axis + 1 :]) or 1)
        if step and not rest and size % (step * count) == 0:
            return axis, step
    return None


def _shape(atom: Atom) -> Any:
    return getattr(atom.aval, "shape", ())


def _joined(strides: Iterable[int | None]) -> int | None:
    """That of an array that is made from arrays with these `strides`."""
    own = {stride for stride in strides if stride}
    if MIXED in own or len(own - {LOST}) > 1:
        return MIXED
    return LOST if LOST in own else next(iter(own), None)


def _of_results(eqn: JaxprEqn, given: Strides, count: int) -> Strides:
    if kind(eqn) in control_flow.KINDS:
        return _of_control_flow(eqn, given, count)
    if kind(eqn) in ("jit", "remat2"):
        return follow(flattening.flattened(editing.bodies(eqn)[0]), given, count)
    if kind(eqn) in ("concatenate", "stack") and len({s for s in given if s and s <= _ONLY}) > 1:
        # The examples were computed one by one. In their order, they are a batch again.
        sizes = {_shape(atom) for atom in eqn.invars}
        is_batch = given == [_ONLY - k for k in range(count)] and len(sizes) == 1
        axis = eqn.params["axis" if kind(eqn) == "stack" else "dimension"]
        return [math.prod(_shape(eqn.outvars[0])[axis:]) // count if is_batch else LOST]
    return [
        _joined(s and _stride(eqn, i, result, s, count) for i, s in enumerate(given))
        for result in range(len(eqn.outvars))
    ]


def _of_control_flow(eqn: JaxprEqn, given: Strides, count: int) -> Strides:
    first, carried, sliced = control_flow.places(eqn)
    bodies = [*map(flattening.flattened, control_flow.bodies(eqn))]
    if kind(eqn) == "cond":
        branches = (follow(body, given[first:], count) for body in bodies)
        return [*map(_joined, zip(*branches, strict=True))]
    # Along the axis that a scan slices, as in `lax.map`, each step gets an example of its own.
    (body,), state, slices = bodies, given[carried:sliced], given[sliced:]
    by_step: Strides = [None] * len(body.outvars)
    for i, (atom, stride) in enumerate(zip(eqn.invars[sliced:], slices, strict=True)):
        if stride and (own := place(_shape(atom), stride, count)) and own[0] == 0:
            slices[i], reached = None, editing.depending_on(body, [body.invars[sliced + i]])
            for j, y in enumerate(body.outvars):
                if isinstance(y, Var) and y in reached:
                    by_step[j] = MIXED if j < len(state) else own[1] * math.prod(_shape(y))
    while True:
        results = follow(body, [*given[first:carried], *state, *slices], count)
        results = [*map(_joined, zip(results, by_step, strict=True))]
        if state == (new := [*map(_joined, zip(state, results, strict=False))]):
            return [*state, *results[len(state) :]]
        state = new


def _stride(eqn: JaxprEqn, operand: int, result: int, stride: int, count: int) -> int:
    """That in one result of `eqn`, given that in one operand."""
    name, params = kind(eqn), eqn.params
    old, new = _shape(eqn.invars[operand]), _shape(eqn.outvars[result])
    if stride < 0 or name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return stride
    if not (own := place(old, stride, count)):
        return LOST
    axis, step = own
    if name == "conv_general_dilated":
        inputs, weights, outputs = params["dimension_numbers"]
        if operand == 0 and axis == inputs[0]:
            return step * math.prod(new[outputs[0] + 1 :])
        # `vmap` gives each example its own groups, if it has a weight of its own.
        are_groups = axis == (weights[0] if operand else inputs[1]) and old[axis] == step * count
        is_apart = are_groups and params["feature_group_count"] % count == 0
        return math.prod(new[outputs[1] :]) // count if is_apart else MIXED
    if name == "reshape":
        order = params["dimensions"]
        return step * math.prod(old[a] for a in order[order.index(axis) + 1 :])
    if name == "unstack" and axis == params["axis"]:
        return _ONLY - result // step % count
    if (after := _axis(eqn, operand, axis, len(new))) < 0:
        return after
    if new[after] != old[axis]:
        if not (offsets := _offsets(eqn, axis, result)):
            return LOST
        if isinstance(count, int) and new[after] == step and offsets[0] % step == 0:
            return _ONLY - offsets[0] // step % count
        # Whole batches may be joined and taken apart again, as for a flipped copy of each image.
        if any(offset % (step * count) for offset in (*offsets, new[after])):
            return LOST
    return step * math.prod(new[after + 1 :])


def _offsets(eqn: JaxprEqn, axis: int, result: int) -> list[int]:
    """Where along `axis` a result is cut out, or the pieces that are joined end. Else nothing."""
    name, params = kind(eqn), eqn.params
    if name == "slice" and (not params["strides"] or params["strides"][axis] == 1):
        return [params["start_indices"][axis]]
    if name == "split":
        return [sum(params["sizes"][:result])]
    if name in ("concatenate", "tile"):
        return [*itertools.accumulate(_shape(atom)[axis] for atom in eqn.invars)]
    return []


def _axis(eqn: JaxprEqn, operand: int, axis: int, rank: int) -> int:
    """What an operand's `axis` becomes in a result with `rank` axes, or `MIXED` or `LOST`."""
    name, params, old = kind(eqn), eqn.params, _shape(eqn.invars[operand])
    if axis in (combined := _combined(eqn, operand)):
        return MIXED
    if name == "transpose":
        return int(params["permutation"].index(axis))
    if name == "broadcast_in_dim":
        return int(params["broadcast_dimensions"][axis])
    if name == "dot_general":
        summed, batch = (axes[operand] for axes in params["dimension_numbers"])
        free = [a for a in range(len(old)) if a not in (*summed, *batch)]
        first = rank - len(free) if operand else len(batch)
        return int(batch.index(axis)) if axis in batch else first + free.index(axis)
    if name == "gather":
        return _gathered(params["dimension_numbers"], operand, axis, len(old), rank)
    if name == "stack":
        return axis + int(params["axis"] <= axis)
    if name == "unstack":
        return axis - int(params["axis"] < axis)
    if rank == len(old) - len(combined):
        return axis - sum(other < axis for other in combined)
    # Any other keeps its axes. If their number changes, as in a scatter, we rely only on the first.
    return axis if rank == len(old) or (rank and not axis) else LOST


def _combined(eqn: JaxprEqn, operand: int) -> Sequence[int]:
    """The axes of an operand along which `eqn` combines or reorders elements."""
    name, params = eqn.primitive.name, eqn.params
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return [*params["axes"]]
    if name.startswith("reduce_window"):
        return [a for a, size in enumerate(params.get("window_dimensions", ())) if size != 1]
    if name.startswith("cum") or name == "sort":
        return [params[key] for key in ("axis", "dimension") if key in params]
    if kind(eqn) == "dot_general":
        return [*params["dimension_numbers"][0][operand]]
    return [*params["dimensions"]] if kind(eqn) == "rev" else []


def _gathered(numbers: Any, operand: int, axis: int, old_rank: int, rank: int) -> int:
    """The result has an axis for each of the indices' but the last, and for each of a slice's."""
    of_indices = [a for a in range(rank) if a not in numbers.offset_dims]
    if operand:
        return of_indices[axis] if axis < len(of_indices) else LOST
    if axis in (batch := numbers.operand_batching_dims):
        return int(of_indices[numbers.start_indices_batching_dims[batch.index(axis)]])
    of_slice = [a for a in range(old_rank) if a not in (*numbers.collapsed_slice_dims, *batch)]
    if axis in of_slice:
        return int(numbers.offset_dims[of_slice.index(axis)])
    # `x[order]` moves the examples, while `x[arange(len(x)), places]` picks from each.
    return MIXED if len(numbers.start_index_map) == 1 else LOST
