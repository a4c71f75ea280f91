"""Reads variables of a jaxpr as the steps of an expression.

It knows no idioms. It follows each variable back through reshapes, transposes, slices and
broadcasts, so that strides alone say where an operand's elements lie.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.expr import expression, operations, products
from jaxkernels._src.expr.expression import Expression, Operand, Step
from jaxkernels._src.graph import meshes, views
from jaxkernels._src.graph.equations import Atom, kind, size_of, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View

# Whether a variable is computed by the expression.
Inlined = Callable[[Any], bool]
_DTYPES = frozenset((*operations.FLOATS, *operations.INTEGERS, "bool"))
_DTYPE_NAMES: dict[Any, str] = {jax.numpy.dtype(name): name for name in _DTYPES}


def dtype_of(atom: Atom) -> str:
    """`""` unless a kernel can hold this array's elements."""
    aval = type_of(atom)
    is_plain = isinstance(aval, jax.core.ShapedArray) and not meshes.is_explicitly_sharded(aval)
    return _DTYPE_NAMES.get(aval.dtype, "") if is_plain and aval.size else ""


def is_elementwise(eqn: JaxprEqn) -> bool:
    """Whether a kernel can compute `eqn`, one element at a time."""
    name, dtypes = kind(eqn), [*map(dtype_of, (*eqn.invars, *eqn.outvars))]
    if not (eqn.invars and all(dtypes) and operations.find(name, operations.element(dtypes[0]))):
        return False
    if name == "bitcast_convert_type":
        return set(dtypes) == {"float32", "int32"}
    return name != "select_n" or len(eqn.invars) == 3


def _widens(eqn: JaxprEqn) -> bool:
    """Whether `eqn` converts to a wider type, so that its argument takes less time to read."""
    if kind(eqn) != "convert_element_type" or not is_elementwise(eqn):
        return False
    return bool(type_of(eqn.invars[0]).dtype.itemsize < type_of(eqn.outvars[0]).dtype.itemsize)


class Argument(NamedTuple):
    """The array of an operand. Where strides cannot say its columns, XLA first makes a `copy`."""

    atom: Any
    operand: Operand
    copy: View | None = None

    @property
    def size(self) -> int:
        return self.copy.size if self.copy else size_of(self.atom)

    def prepared(self, array: jax.Array) -> jax.Array:
        result: jax.Array = self.copy.of(array) if self.copy else array
        return result


def _compact(outer: View, inner: View) -> tuple[View, View]:
    """A copy that repeats no `outer` element and has `inner` as a run, and the same view of it."""
    distinct = [axis for axis in outer.axes if axis[1]]
    strides = iter(View.whole([*(size for size, _ in distinct), inner.size]).strides)
    axes = [(size, stride and next(strides)) for size, stride in outer.axes]
    return View.along([*distinct, *inner.axes], outer.offset), View.along([*axes, (inner.size, 1)])


@dataclasses.dataclass
class Reader:
    """Reads over `rows` by `columns` positions. A view says which element each position holds."""

    graph: Graph
    rows: int
    columns: int
    # Variables that are views of others, besides those that the graph knows.
    aliases: Mapping[Var, tuple[Var, View]] = dataclasses.field(default_factory=dict)
    # Whether the kernel can take an operand with a `spread`.
    can_spread: bool = False
    steps: list[Step] = dataclasses.field(default_factory=list)
    arguments: list[Argument] = dataclasses.field(default_factory=list)
    # The step for a view of an atom, from some column on.
    _known: dict[tuple[int, View, int], int] = dataclasses.field(default_factory=dict)
    # The variable that each computed step stands for.
    variables: dict[int, Var] = dataclasses.field(default_factory=dict)

    def branch(self) -> "Reader":
        """A copy, with which to try reading more."""
        growing = "steps", "arguments", "_known", "variables"
        return dataclasses.replace(self, **{name: getattr(self, name).copy() for name in growing})

    def add(self, step: Step, atom: Atom | None = None, view: Any = None, start: int = 0) -> int:
        """Appends a step, which from now on stands for that `view` of `atom`."""
        number = len(self.steps)
        self.steps.append(step)
        if atom is not None:
            self._known[id(atom), view.merged, start] = number
        if isinstance(atom, Var) and step.operation not in ("operand", "constant"):
            self.variables[number] = atom
        return number

    def read(self, atom: Atom, view: View, inlined: Inlined, start: int = 0) -> int:
        """The step for a view of `atom`, whose columns begin at `start`.

        It computes the `inlined` variables, and takes all others as operands.
        """
        while (known := self._known.get((id(atom), view.merged, start))) is None:
            if not (earlier := self._earlier(atom, view)):
                return self.add(self._step(atom, view, inlined, start), atom, view, start)
            atom, view = earlier
        return known

    def _earlier(self, atom: Atom, view: View) -> tuple[Atom, View] | None:
        move = (self.aliases.get(atom) if isinstance(atom, Var) else None) or self.graph.move(atom)
        moved = view.then(move[1]) if move else None
        return (move[0], moved) if move and moved else None

    def matrix(self, atom: Atom, view: View, inner: View) -> int | None:
        """The operand for one side of a product, which has an `inner` axis at each position."""
        dtype, sizes = dtype_of(atom), (self.rows, self.columns, inner.size)
        whole = View.along([*view.axes, *inner.axes], view.offset)
        while (earlier := self._earlier(atom, whole)) and earlier[1].split(*sizes):
            atom, whole = earlier
        if not (parts := whole.split(*sizes)):
            return None
        copy, (rows, columns, inner) = None, parts
        has_one_stride = len(inner.shape) == 1 and all(inner.strides)
        is_run = inner.is_whole or (columns.is_whole and has_one_stride)
        if not is_run or len(columns.shape) > 1:
            copy, whole = _compact(View.along([*rows.axes, *columns.axes], rows.offset), inner)
            rows, columns, inner = whole.split(*sizes) or parts
            if len(columns.shape) > 1:
                return None
        operand = Operand(rows, sum(columns.strides), sum(inner.strides) or 1)
        return self.add(self._loading(Argument(atom, operand, copy), dtype))

    def _loading(self, argument: Argument, dtype: str) -> Step:
        self.arguments.append(argument)
        return Step("operand", dtype, (), len(self.arguments) - 1)

    def operand(self, step: int) -> Operand:
        return self.arguments[int(self.steps[step].detail)].operand

    def _product(self, eqn: JaxprEqn, view: View) -> Step | None:
        """Its left side is the one that is the same along a row."""
        sides = []
        for side, atom in enumerate(eqn.invars):
            own = view.then(products.operand_of_result(eqn, side))
            summed = products.axes(eqn, side).summed
            if (step := self.matrix(atom, own, summed) if own else None) is None:
                return None
            sides.append((bool(self.operand(step).stride), step))
        (left_varies, left), (right_varies, right) = sorted(sides)
        if left_varies or not right_varies:
            return None
        return Step("dot_general", dtype_of(eqn.outvars[0]), (left, right), summed.size)

    def _step(self, atom: Atom, view: View, inlined: Inlined, start: int) -> Step:
        dtype, eqn = dtype_of(atom), self.graph.producer(atom)
        if (number := self.graph.constant(atom)) is not None:
            return Step("constant", dtype, (), number.hex())
        is_computed = eqn and (inlined(atom) or _widens(eqn))
        step = self._computed(eqn, view, inlined, start) if eqn and is_computed else None
        return step or self._loading(self._argument(atom, view, start), dtype)

    def _computed(self, eqn: JaxprEqn, view: View, inlined: Inlined, start: int) -> Step | None:
        name, result = kind(eqn), eqn.outvars[0]
        if name == "dot_general":
            return self._product(eqn, view) if view.size == self.rows * self.columns else None
        if name == "concatenate":
            parts = self._parts(eqn, view)
            if parts is None:
                return None
            starts = [*itertools.accumulate((p.size // self.rows for p in parts), initial=start)]
            steps = map(self.read, eqn.invars, parts, itertools.repeat(inlined), starts)
            return Step(name, dtype_of(result), tuple(steps), tuple(starts[:-1]))
        shape = type_of(result).shape
        own: list[Any] = [view.then(views.broadcast(type_of(a).shape, shape)) for a in eqn.invars]
        if None in own:
            return None
        inputs = (self.read(a, v, inlined, start) for a, v in zip(eqn.invars, own, strict=True))
        parameter, parse = operations.PARAMETERS.get(name, ("", None))
        return Step(name, dtype_of(result), tuple(inputs), parse and parse(eqn.params[parameter]))

    def _parts(self, eqn: JaxprEqn, view: View) -> list[View] | None:
        """The view of each argument of a concatenation, if that runs along the columns."""
        axis, shape = eqn.params["dimension"], type_of(eqn.outvars[0]).shape
        split = view.split(self.rows, view.size // self.rows)
        # Each row has to run from the first index along that axis to the last.
        indices = view.then(View(shape, tuple(int(a == axis) for a in range(len(shape)))))
        wanted = View.along([(self.rows, 0), (shape[axis], 1)]).merged
        if not (split and indices) or indices.merged != wanted:
            return None
        if split[1].axes != [View.whole(shape).axes[axis]]:
            return None
        parts = []
        for part in (View.whole(type_of(atom).shape) for atom in eqn.invars):
            strides = [0 if a == axis else stride for a, stride in enumerate(part.strides)]
            if not (rows := split[0].then(View(shape, tuple(strides)))):
                return None
            parts.append(View.along([*rows.axes, part.axes[axis]], rows.offset))
        return parts

    def _argument(self, atom: Atom, view: View, start: int) -> Argument:
        width, copy = view.size // self.rows, None
        rows, columns = view.split(self.rows, width) or (None, None)
        if rows is None or columns is None:
            rows, copy = Operand.whole(self.rows, width).rows, view
        elif columns.strides not in ((), (0,), (1,)):
            copy, compact = _compact(rows, columns)
            repeats = len(columns.shape) == 2 and 0 in columns.strides and width == self.columns
            if self.can_spread and repeats and self._is_new_tensor(atom, copy):
                return Argument(atom, Operand(rows, 1, spread=columns))
            rows = compact.transposed(range(len(rows.shape)))
        stride = 1 if copy or columns is None else sum(columns.strides)
        rows = rows.merged._replace(offset=rows.offset - start * stride)
        return Argument(atom, Operand(rows, stride), copy)

    def wastes_memory(self, argument: Argument) -> bool:
        """Whether its copy would be a new tensor, which XLA by itself would never form."""
        return bool(argument.copy and self._is_new_tensor(argument.atom, argument.copy))

    def _is_new_tensor(self, atom: Atom, copy: View) -> bool:
        return copy.size > max(size_of(atom), self.rows * self.columns // 4)

    def finish(self, results: Sequence[int]) -> tuple[Expression, list[Argument], list[Var]]:
        """The expression for these steps, its arguments, and the variables that it computes."""
        numbers = {i: n for n, i in enumerate(expression.needed(self.steps, results))}
        steps, arguments = [], list[Argument]()
        for step in (self.steps[i] for i in numbers):
            if step.operation == "operand":
                arguments.append(self.arguments[step.detail])
                step = step._replace(detail=len(arguments) - 1)
            steps.append(step._replace(inputs=tuple(numbers[i] for i in step.inputs)))
        operands = tuple(argument.operand for argument in arguments)
        whole = Expression(tuple(steps), operands, tuple(numbers[i] for i in results))
        return whole, arguments, [self.variables[i] for i in numbers if i in self.variables]
