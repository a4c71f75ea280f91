"""Takes over matrix products. The reshapes and transposes around one become its strides."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxkernels._src import matmul
from jaxkernels._src.accelerate.rules import match
from jaxkernels._src.accelerate.rules.match import Context, Match
from jaxkernels._src.expr import layer, products
from jaxkernels._src.expr.expression import Expression
from jaxkernels._src.expr.input import Input
from jaxkernels._src.expr.layer import Layer
from jaxkernels._src.expr.output import Output
from jaxkernels._src.graph import building, narrowing, views
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, types_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View
from jaxkernels._src.matmul import Side
from jaxkernels._src.native import kernel, primitive, target
from jaxkernels._src.native.dot import instructions
from jaxkernels._src.native.primitive import Description
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.ops.conv import layers
from jaxkernels._src.ops.conv.native.packing import Packing, Weights
from jaxkernels._src.ops.conv.problem import UNIT_WINDOW, Problem, WeightLayout

# With fewer rows, a product only reads its unpacked weights, and XLA does that as fast.
_FEW_ROWS = 16
# With fewer columns, vectors along them are mostly empty.
_FEW_COLUMNS = 8
# A sum that is so many times as long as the result's sides is shared out between the threads.
_LONG_SUM = 8


@dataclasses.dataclass(frozen=True)
class Product:
    """The core of a layer, which takes the right side. Its sums are `(batch, rows, columns)`."""

    left: Side
    right: Side
    dtypes: tuple[str, str]
    weights: Weights = Weights.STORED
    # Packed weights fit one plan, which must not change if the process gains or loses a core.
    packed_for: target.Target | None = None
    channel_axis = 2

    @property
    def shape(self) -> tuple[int, ...]:
        return self.left.batch.size, self.left.outer.size, self.right.outer.size

    @property
    def plan(self) -> matmul.Plan:
        on = self.packed_for or target.current()
        dot, is_packed = instructions.choose(on, *self.dtypes), self.weights is not Weights.STORED
        return matmul.plan(self.left, self.right, dot, on, is_packed)

    @property
    def uses(self) -> int:
        return self.left.outer.size

    @property
    def packing(self) -> Packing | None:
        batch, outer, inner = self.right
        if batch.size > 1 or not self.right.is_flat or not all((*inner.strides, *outer.strides)):
            return None
        strides = 0, sum(inner.strides) or outer.size, 0, sum(outer.strides)
        return Packing.of(WeightLayout((1, inner.size, 1, outer.size), strides), self.plan.tile)

    def input_rows(self, prologue: Expression) -> tuple[View, int] | None:
        gains = self.left.along_inner and matmul.gains_from_staging(self.plan)
        return (self.left.whole, self.left.inner.size) if gains else None

    def describe(self) -> Description:
        (*batch, rows, columns), depth = self.shape[self.shape[0] == 1 :], self.left.inner.size
        arrays = (*batch, rows, depth), (*batch, depth, columns), (*batch, rows, columns)
        shapes = "{}, {} -> {}".format(*("x".join(map(str, shape)) for shape in arrays))
        plan, is_packed = self.plan, self.weights is not Weights.STORED
        name, count = plan.name + ", packed" * is_packed, math.prod(self.shape) * depth
        return Description(shapes, name, dtype=plan.tile.dot.inputs, products=count)

    def write(self, x: Input, others: Sequence[Ref], output: Output) -> None:
        kernel.label(self.plan.name)
        matmul.write(self.plan, x, others[0], self.weights is not Weights.STORED, output)


class _Operand(NamedTuple):
    atom: Atom
    side: Side
    # The axes of the result that the side's outer ones are, in their order.
    in_result: list[int]
    # What XLA first makes of `atom`, where no axis of the operand is a run of memory.
    copy: View | None = None


def product(eqn: JaxprEqn, context: Context) -> Match:
    *types, result = types_of(eqn)
    (batch, *free), depth = products.sizes(eqn), products.axes(eqn, 0).summed.size
    narrow = narrowing.bytes_of(context.graph, eqn, depth)
    reason = instructions.refusal(eqn.params["precision"], *types, result, are_bytes=bool(narrow))
    if reason := reason or match.refusal(eqn, is_tiny=result.size * depth < match.FEW_PRODUCTS):
        return reason
    if id(eqn) in context.scores.equations:
        return "no sweep could take it with the work on its scores"
    right = _right_side(eqn, context)
    left, stored = 1 - right, narrow or [own.dtype for own in types]
    rows, columns, dtypes = free[left], free[right], (str(stored[left]), str(stored[right]))
    if narrow and columns == 1:
        return "no kernel takes a product of integers with one column"
    if dtypes[0] != "float32" and target.has_matrix_unit():
        return "XLA may use this processor's matrix unit"
    is_packed = context.is_weight(eqn.invars[right]) and batch == 1
    if (rows < _FEW_ROWS and not is_packed) or depth == 1 or (batch > 1 and columns < _FEW_COLUMNS):
        return "XLA is as fast"
    x, weight = (_operand(eqn, context, side, left) for side in (left, right))
    call = x.side, weight.side, dtypes, "int32" if narrow else str(result.dtype)
    if gradient := _weight_gradient(*call):
        # JAX writes it with the cotangent first, and then transposes the result.
        x, weight = weight, x
    run = functools.partial(_run, gradient or _layer(*call), x, weight, result.shape)
    narrow = narrow and [narrow[left], narrow[right]]
    return match.on_bytes(context, narrow, run, [x.atom, weight.atom], result.dtype)


def _right_side(eqn: JaxprEqn, context: Context) -> int:
    """The operand whose free axes go along the vectors."""
    is_weight, (batch, *free) = [*map(context.is_weight, eqn.invars)], products.sizes(eqn)
    if sum(is_weight) == 1:
        return is_weight.index(True)
    (first, second, _), ((_, summed), _) = types_of(eqn), eqn.params["dimension_numbers"]
    # A matrix times vectors, under `vmap`.
    if first.ndim == 2 < second.ndim and 0 not in summed and batch == 1 and not any(is_weight):
        return 0
    return int(free[1] >= min(free[0], _FEW_COLUMNS))


def _in_memory_order(graph: Graph, atom: Atom, axes: View) -> list[int]:
    """Some axes of an operand, from the one whose elements lie farthest apart."""
    steps = [graph.source(atom, axes.transposed([a]))[1].strides for a in range(len(axes.shape))]
    return View(axes.shape, tuple(min(own, default=0) for own in steps)).order


def _operand(eqn: JaxprEqn, context: Context, side: int, left: int) -> _Operand:
    """Both sides are summed in the order in which the `left` one lies in memory."""
    graph, atom, (batch, free, summed) = context.graph, eqn.invars[side], products.axes(eqn, side)
    inner = _in_memory_order(graph, eqn.invars[left], products.axes(eqn, left).summed)
    # The order of the left side's rows is free, so it stays that of the result.
    outer = range(len(free.shape)) if side == left else _in_memory_order(graph, atom, free)
    in_result = [products.free_in_result(eqn, side)[axis] for axis in outer]
    whole = View.along([*batch.axes, *free.transposed(outer).axes, *summed.transposed(inner).axes])
    sizes, earliest = (batch.size, free.size, summed.size), graph.source(atom, whole)
    for source, view in (earliest, (atom, whole)):
        if parts := view.split(*sizes):
            own = Side(*parts)
            if own.has_runs and (own.is_flat or not context.is_weight(atom)):
                return _Operand(source, own, in_result)
    compact = Side(*(View.along([axis]).merged for axis in View.whole(sizes).axes))
    return _Operand(earliest[0], compact, in_result, copy=earliest[1])


def _as_convolution(pixels: int, layout: WeightLayout, dtypes: tuple[str, str]) -> Problem:
    across = dataclasses.replace(UNIT_WINDOW, size=pixels, out=pixels)
    return Problem(1, (UNIT_WINDOW, across), layout, dtypes=dtypes)


def _weight_gradient(
    left: Side, right: Side, dtypes: tuple[str, str], dtype: str
) -> layers.WeightGradient | None:
    """For a long sum down two matrices, a kernel that takes the right one first."""
    (batch, rows, depth), columns = (view.size for view in left), right.outer.size
    is_long = batch == 1 and depth >= _LONG_SUM * min(rows, columns) and rows >= _FEW_ROWS
    transposes = (View.along([*s.inner.axes, *s.outer.axes], s.batch.offset) for s in (left, right))
    if not is_long or dtypes[0] in instructions.BYTES or not all(t.is_whole for t in transposes):
        return None
    layout = WeightLayout((1, columns, 1, rows), (rows * columns, rows, rows, 1))
    problem = _as_convolution(depth, layout, (dtypes[1], dtypes[0]))
    return layers.WeightGradient("dense weight gradient", problem, (columns, rows), dtype)


def _layer(left: Side, right: Side, dtypes: tuple[str, str], dtype: str) -> Layer:
    (batch, rows, depth), core = (view.size for view in left), Product(left, right, dtypes)
    is_narrow = right.outer.size <= _FEW_COLUMNS and left == Side.of_rows(rows, depth)
    if is_narrow and (packing := core.packing):
        problem = _as_convolution(rows, packing.layout, dtypes)
        return layers.convolution("dense", problem, core.shape, dtype)
    return Layer("dense" if batch == 1 else "matrix product", core, Expression.storing(dtype))


def _run(chosen: Any, left: _Operand, right: _Operand, shape: Sequence[int], *arrays: Any) -> Any:
    pairs = zip((left, right), arrays, strict=True)
    (sums,) = primitive.run(chosen, *(own.copy.of(x) if own.copy else x for own, x in pairs))
    free = [*left.in_result, *right.in_result]
    layout = View.whole(shape).transposed([*range(len(shape) - len(free)), *free])
    return views.undone(layout, sums, shape)


def restrided(graph: Graph, eqn: JaxprEqn) -> Replacement | None:
    """A product reads an operand where it lies, if another kernel has chosen its order since."""
    own = layer.of(eqn)
    if not own or not isinstance(own.core, Product):
        return None
    sides, atoms = [own.core.left, own.core.right], list(eqn.invars)
    for i, side in enumerate(sides):
        source, view = graph.source(atoms[i], side.whole)
        parts = view.split(*(part.size for part in side))
        if parts and (new := Side(*parts)) != side and new.has_runs and (not i or new.is_flat):
            sides[i], atoms[i] = new, source
    if sides == [own.core.left, own.core.right]:
        return None
    core = dataclasses.replace(own.core, left=sides[0], right=sides[1])
    return building.calling(dataclasses.replace(own, core=core), atoms)
