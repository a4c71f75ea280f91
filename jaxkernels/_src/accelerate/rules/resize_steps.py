"""Reads one equation as tap tables: a product with a constant, a gather, a repeat or a gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from jax.extend.core import JaxprEqn

from jaxkernels._src.expr import operations
from jaxkernels._src.graph import views
from jaxkernels._src.graph.constants import Constants
from jaxkernels._src.graph.equations import Atom, kind, size_of, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View
from jaxkernels._src.taps.native import limits
from jaxkernels._src.taps.table import Taps

# For each pixel of its longer side, the widest filter has 10 taps, and 2 more at uneven scales.
_MAX_TAPS = 12

_Array = npt.NDArray[Any]


class Resize(NamedTuple):
    """Tables along some axes of `image`, and then a transposition."""

    image: Atom
    tables: dict[int, Taps]
    order: tuple[int, ...]
    # The primitives that its tables were read from.
    kinds: frozenset[str] = frozenset()

    def after(self, earlier: "Resize") -> "Resize":
        """Both in turn, if `image` is the result of `earlier` and no axis has two tables."""
        tables = {earlier.order[axis]: taps for axis, taps in self.tables.items()}
        order = tuple(earlier.order[axis] for axis in self.order)
        return Resize(earlier.image, earlier.tables | tables, order, earlier.kinds | self.kinds)


def _are_too_long(*extents: int) -> bool:
    """No kernel takes the table of such an axis, and to make it might take gigabytes."""
    return bool(limits.table_refusal((extent, extent, 1) for extent in extents))


def _banded(shape: tuple[int, int], rows: _Array, columns: _Array, values: Any) -> Taps | None:
    """The matrix with these entries, unless it has more taps than any resize."""
    is_narrow = len(rows) and shape[0] * np.bincount(rows).max() <= _MAX_TAPS * max(shape)
    return Taps.from_entries(shape, rows, columns, values) if is_narrow else None


def _picking(size: int, indices: _Array) -> Taps:
    return Taps.from_slots(size, indices[:, None], np.ones((len(indices), 1)))


def _interpolates(matrix: _Array) -> bool:
    """Whether it, or its transpose, takes averages. Small ones of these have no zeros."""
    sums = matrix.sum(0), matrix.sum(1)
    return any(own.any() and np.allclose(own[own != 0], 1, atol=0.03) for own in sums)


def _table(matrix: _Array) -> Taps | None:
    rows, columns = np.nonzero(matrix)
    is_sparse = 2 * len(rows) <= matrix.size
    is_resize = np.isfinite(matrix).all() and (is_sparse or _interpolates(matrix))
    return _banded(matrix.shape, rows, columns, matrix[rows, columns]) if is_resize else None


def _factors(atom: Atom, graph: Graph) -> list[Atom]:
    """Those of an outer product. For a single pixel, `einsum` multiplies the matrices first."""
    eqn = graph.producer(atom, "dot_general")
    if not eqn or any(len(pair[0]) for pair in eqn.params["dimension_numbers"]):
        return [atom]
    return [factor for operand in eqn.invars for factor in _factors(operand, graph)]


def _product(eqn: JaxprEqn, graph: Graph, constants: Constants) -> Resize | None:
    def is_matrix(atom: Atom) -> bool:
        own = type_of(atom)
        return atom in constants and own.ndim == 2 and str(own.dtype) in operations.FLOATS

    summed, batch = eqn.params["dimension_numbers"]
    factors = [_factors(atom, graph) for atom in eqn.invars]
    is_known = [all(map(is_matrix, own)) for own in factors]
    if len(batch[0]) or sum(is_known) != 1:
        return None
    side = is_known.index(True)
    image, pairs = eqn.invars[1 - side], sorted(zip(summed[side], summed[1 - side], strict=True))
    # Each matrix has two of the operand's axes, of which one is summed.
    if [own // 2 for own, _ in pairs] != [*range(len(factors[side]))]:
        return None
    tables = {}
    for factor, (own, axis) in zip(factors[side], pairs, strict=True):
        if not (taps := _table(np.moveaxis(constants[factor].astype(np.float32), own % 2, 1))):
            return None
        tables[int(axis)] = taps
    others = [axis for axis in range(type_of(image).ndim) if axis not in tables]
    return Resize(image, tables, (*others, *tables) if side else (*tables, *others))


def _picks(
    numbers: Sequence[Sequence[int]], whole: Any, indices: Atom, picked: Any, constants: Constants
) -> tuple[dict[int, _Array], list[int]] | None:
    """For an indexing of each axis on its own: the indices, and the axis behind each of `picked`.

    `numbers` are those of a gather or a scatter, whose fields correspond.
    """
    kept, dropped, axes, *batches = ([*map(int, field)] for field in numbers)
    is_plain = axes and sorted(axes) == dropped and not any(batches) and picked.size
    if not is_plain or type_of(indices).ndim != len(axes) + 1 or indices not in constants:
        return None
    if _are_too_long(*(whole.shape[axis] for axis in axes), *type_of(indices).shape):
        return None
    others = [axis for axis in range(whole.ndim) if axis not in axes]
    if [picked.shape[axis] for axis in kept] != [whole.shape[axis] for axis in others]:
        return None
    found = {}
    for i, axis in enumerate(axes):
        lines = np.moveaxis(constants[indices][..., i], i, -1).astype(np.int64)
        found[axis] = line = lines.reshape(-1, lines.shape[-1])[0]
        is_inside = line[0] >= 0 and line[-1] < whole.shape[axis]
        # A resize keeps the order of its pixels, unlike a shuffle or a look-up.
        if (lines != line).any() or (np.diff(line) < 0).any() or not is_inside:
            return None
    return found, [(others if a in kept else axes).pop(0) for a in range(picked.ndim)]


def _gather(eqn: JaxprEqn, graph: Graph, constants: Constants) -> Resize | None:
    (image, indices), result = eqn.invars, type_of(eqn.outvars[0])
    found = _picks(eqn.params["dimension_numbers"], type_of(image), indices, result, constants)
    if not found:
        return None
    tables = {axis: _picking(type_of(image).shape[axis], line) for axis, line in found[0].items()}
    return Resize(image, tables, tuple(found[1]))


def _scatter(eqn: JaxprEqn, graph: Graph, constants: Constants) -> Resize | None:
    (zeros, indices, image), result = eqn.invars, type_of(eqn.outvars[0])
    if graph.constant(zeros) != 0:
        return None
    found = _picks(eqn.params["dimension_numbers"], result, indices, type_of(image), constants)
    if not found:
        return None
    order, tables = np.argsort(found[1]).tolist(), {}
    for axis, line in found[0].items():
        if not (taps := _banded((result.shape[axis], len(line)), line, np.arange(len(line)), 1)):
            return None
        tables[order[axis]] = taps
    return Resize(image, tables, tuple(order))


def _repeats(view: View, small: Sequence[int], large: Sequence[int]) -> dict[int, Taps]:
    """The tables that enlarge an array of shape `small` as `view` does, if it repeats pixels."""
    if len(small) != len(large) or 0 in (*small, *large) or np.remainder(large, small).any():
        return {}
    counts = [n // size for size, n in zip(small, large, strict=True)]
    if _are_too_long(*(extent for extent, n in zip(large, counts, strict=True) if n > 1)):
        return {}
    pairs = zip(View.whole(small).axes, counts, strict=True)
    if view.merged != View.along([a for axis, n in pairs for a in (axis, (n, 0))]).merged:
        return {}
    return {
        axis: _picking(size, np.arange(size * n) // n)
        for axis, (size, n) in enumerate(zip(small, counts, strict=True))
        if n > 1
    }


def _repeat(eqn: JaxprEqn, graph: Graph, constants: Constants) -> Resize | None:
    image: Atom = eqn.outvars[0]
    shape = type_of(image).shape
    view: View | None = View.whole(shape)
    while view and graph.producer(image, "reshape", "broadcast_in_dim"):
        if not (move := graph.move(image)):
            break
        image, view = move[0], view.then(move[1])
        if view and (tables := _repeats(view, type_of(image).shape, shape)):
            return Resize(image, tables, tuple(range(len(shape))))
    return None


def _repeat_gradient(eqn: JaxprEqn, graph: Graph, constants: Constants) -> Resize | None:
    result = type_of(eqn.outvars[0])
    # JAX also sums over axes of size 1, and then puts them back.
    while size_of(eqn.invars[0]) == result.size:
        if not (earlier := graph.producer(eqn.invars[0], "broadcast_in_dim", "reduce_sum")):
            return None
        eqn = earlier
    reshape = graph.producer(eqn.invars[0], "reshape")
    if kind(eqn) != "reduce_sum" or not reshape or reshape.params["dimensions"]:
        return None
    image = reshape.invars[0]
    tables = _repeats(views.of_reduction(eqn), result.shape, type_of(image).shape)
    # Longer sums are those of a norm or a global pool, which sweeps take with the work around them.
    if not tables or any(taps.out > _MAX_TAPS * taps.size for taps in tables.values()):
        return None
    return Resize(image, {a: taps.transposed for a, taps in tables.items()}, (*range(result.ndim),))


READERS: dict[str, Callable[[JaxprEqn, Graph, Constants], Resize | None]] = {
    "broadcast_in_dim": _repeat_gradient,
    "dot_general": _product,
    "gather": _gather,
    "reduce_sum": _repeat_gradient,
    "reshape": _repeat,
    "scatter-add": _scatter,
}
