"""Takes over matrix products. The reshapes and transposes around one become its strides."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jaxkernels._src import matmul
from jaxkernels._src.accelerate.rules import match
from jaxkernels._src.accelerate.rules.match import Context, Match
from jaxkernels._src.expr import layer, products
from jaxkernels._src.expr.expression import Expression
from jaxkernels._src.expr.input import Input
from jaxkernels._src.expr.layer import Layer
from jaxkernels._src.expr.output import Output
from jaxkernels._src.graph import narrowing, views
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, type_of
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
    # What XLA first makes of `atom`, where no axis of the operand is a run of memory.
    copy: View | None = None

    def prepared(self, array: jax.Array) -> jax.Array:
        result: jax.Array = self.copy.of(array) if self.copy else array
        return result


def _operand(context: Context, atom: Atom, batch: View, outer: View, inner: View) -> _Operand:
    sizes, whole = (
        (batch.size, outer.size, inner.size),
        View.along([*batch.axes, *outer.axes, *inner.axes]),
    )
    for source, view in (context.graph.source(atom, whole), (atom, whole)):
        if parts := view.split(*sizes):
            side = Side(*parts)
            if side.has_runs and (side.is_flat or not context.is_weight(atom)):
                return _Operand(source, side)
    source, view = context.graph.source(atom, whole)
    return _Operand(source, Side(*View.whole(sizes).split(*sizes)), view)  # type: ignore[misc]


def _in_memory_order(context: Context, eqn: JaxprEqn, side: int, axes: View) -> list[int]:
    """Some axes of an operand, from the one whose elements lie farthest apart."""
    steps = [
        context.graph.source(eqn.invars[side], axes.transposed([a]))[1].strides
        for a in range(len(axes.shape))
    ]
    return View(axes.shape, tuple(min(own, default=0) for own in steps)).order


def product(eqn: JaxprEqn, context: Context) -> Match:
    types = [*map(type_of, (*eqn.invars, *eqn.outvars))]
    (batch, *free), axes = products.sizes(eqn), [products.axes(eqn, side) for side in (0, 1)]
    depth = axes[0].summed.size
    narrow = narrowing.bytes_of(context.graph, eqn, depth)
    if reason := instructions.refusal(eqn.params["precision"], *types, are_bytes=bool(narrow)):
        return reason
    if reason := match.refusal(eqn, is_tiny=types[2].size * depth < match.FEW_PRODUCTS):
        return reason
    if id(eqn) in context.scores.equations:
        return "no sweep could take it with the work on its scores"
    is_weight = [*map(context.is_weight, eqn.invars)]
    # The right side's free axes go along the vectors.
    right = (
        is_weight.index(True) if sum(is_weight) == 1 else int(free[1] >= min(free[0], _FEW_COLUMNS))
    )
    # A matrix times vectors, under `vmap`.
    is_mapped = (
        types[0].ndim == 2 < types[1].ndim and 0 not in eqn.params["dimension_numbers"][0][1]
    )
    if is_mapped and batch == 1 and not any(is_weight):
        right = 0
    left, is_packed = 1 - right, is_weight[right] and batch == 1
    if narrow and free[right] == 1:
        return "no kernel takes a product of integers with one column"
    stored = narrow or [own.dtype for own in types]
    dtypes = str(stored[left]), str(stored[right])
    if reason := _xla_is_as_fast(dtypes, batch, free[left], depth, free[right], is_packed):
        return reason
    summed = _in_memory_order(context, eqn, left, axes[left].summed)
    orders = [_in_memory_order(context, eqn, side, axes[side].free) for side in (0, 1)]
    # The order of the left side's rows is free, so it stays that of the result.
    orders[left] = sorted(orders[left])
    x, weight = (
        _operand(
            context,
            eqn.invars[s],
            axes[s].batch,
            axes[s].free.transposed(orders[s]),
            axes[s].summed.transposed(summed),
        )
        for s in (left, right)
    )
    count, first = len(axes[0].batch.shape), len(axes[0].batch.shape) + len(orders[0])
    places = [[count + a for a in orders[0]], [first + a for a in orders[1]]]
    layout = View.whole(types[2].shape).transposed([*range(count), *places[left], *places[right]])
    chosen, is_swapped = _kernel(x.side, weight.side, dtypes, "int32" if narrow else types[2].dtype)
    if is_swapped:
        x, weight = weight, x
        layout = View.whole(types[2].shape).transposed(
            [*range(count), *places[right], *places[left]]
        )
    run = functools.partial(_run, chosen, x, weight, layout, types[2].shape)
    narrow = narrow and [narrow[left], narrow[right]]
    return match.on_bytes(context, narrow, run, [x.atom, weight.atom], types[2].dtype)


def _xla_is_as_fast(
    dtypes: Sequence[str], batch: int, rows: int, depth: int, columns: int, is_packed: bool
) -> str | None:
    if dtypes[0] != "float32" and target.has_matrix_unit():
        return "XLA may use this processor's matrix unit"
    is_thin = rows < _FEW_ROWS and not is_packed
    return (
        "XLA is as fast"
        if is_thin or depth == 1 or (batch > 1 and columns < _FEW_COLUMNS)
        else None
    )


def _kernel(
    left: Side, right: Side, dtypes: tuple[str, str], dtype: Any
) -> tuple[primitive.Chosen, bool]:
    """The kernel, and whether it takes the sides in the other order, for the transposed result."""
    (batch, rows, depth), columns = (view.size for view in left), right.outer.size

    def problem(pixels: int, layout: WeightLayout, dtypes: tuple[str, str]) -> Problem:
        across = dataclasses.replace(UNIT_WINDOW, size=pixels, out=pixels)
        return Problem(1, (UNIT_WINDOW, across), layout, dtypes=dtypes)

    def is_transposed_matrix(side: Side) -> bool:
        return View.along([*side.inner.axes, *side.outer.axes], side.batch.offset).is_whole

    is_long = batch == 1 and depth >= _LONG_SUM * min(rows, columns) and rows >= _FEW_ROWS
    if (
        is_long
        and dtypes[0] not in instructions.BYTES
        and all(map(is_transposed_matrix, (left, right)))
    ):
        # JAX writes a weight's gradient with the cotangent first, and then transposes the result.
        layout = WeightLayout((1, columns, 1, rows), (rows * columns, rows, rows, 1))
        sums = problem(depth, layout, (dtypes[1], dtypes[0]))
        return layers.WeightGradient(
            "dense weight gradient", sums, (columns, rows), str(dtype)
        ), True
    core = Product(left, right, dtypes)
    if columns <= _FEW_COLUMNS and left == Side.of_rows(rows, depth) and (packing := core.packing):
        return layers.convolution(
            "dense", problem(rows, packing.layout, dtypes), core.shape, dtype
        ), False
    return Layer(
        "dense" if batch == 1 else "matrix product", core, Expression.storing(dtype)
    ), False


def _run(chosen: Any, x: _Operand, weight: _Operand, layout: View, shape: Any, *arrays: Any) -> Any:
    (sums,) = primitive.run(chosen, *map(_Operand.prepared, (x, weight), arrays))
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
    return Replacement(functools.partial(primitive.run, dataclasses.replace(own, core=core)), atoms)
