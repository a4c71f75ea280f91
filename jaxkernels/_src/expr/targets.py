"""Reads a reduction or a product as a result of a sweep, and says how that lies in memory."""

import math
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxkernels._src.expr import products, reading
from jaxkernels._src.expr.expression import COLUMN_PRODUCT, REDUCTIONS, ROW_PRODUCT, Operand, Step
from jaxkernels._src.expr.reading import Reader
from jaxkernels._src.expr.sweep_kernel import ROWS
from jaxkernels._src.graph import views
from jaxkernels._src.graph.equations import Atom, kind, type_of
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import target as processor

# A reduction over fewer would leave most of its work to XLA.
LEAST_PIXELS = 4
_LONG_SUM = 512


class Target(NamedTuple):
    step: int
    # As among a sweep's `outputs`.
    form: Any
    # For each element of the kernel's result, the element of the variable that it is or adds to.
    view: View
    # Those of an image, if the result is reduced over them.
    pixels: int = 0


def reduced(eqn: JaxprEqn, view: View) -> View | None:
    """For a `view` of a reduction's argument, the element of the result that each one adds to."""
    if kind(eqn) not in REDUCTIONS:
        return None
    shape, axes = type_of(eqn.invars[0]).shape, eqn.params["axes"]
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return view.then(views.broadcast(kept, shape))


def _run_of_repeats(rows: View) -> int:
    """How many rows in turn read the same."""
    size, stride = rows.merged.axes[-1] if rows.size > 1 else (1, 0)
    return 1 if stride else size


def _operand(reader: Reader, step: int) -> Operand:
    return reader.arguments[int(reader.steps[step].detail)].operand


def rows_of_a_matrix(reader: Reader) -> int:
    """How many rows in turn meet the same right sides of products. It is 0 if there are none."""
    rights = (s.inputs[1] for s in reader.steps if s.operation in ("dot_general", ROW_PRODUCT))
    return math.gcd(*(_run_of_repeats(_operand(reader, step).rows) for step in rights))


def reduction(reader: Reader, eqn: JaxprEqn, step: int, view: View, pixels: int) -> Target | None:
    """`step` is that `view` of the argument, and `pixels` what earlier results have settled."""
    name, variable, whole = kind(eqn), eqn.outvars[0], reduced(eqn, view)
    if not (parts := whole and whole.split(reader.rows, reader.columns)):
        return None
    rows, columns = parts
    if not any(columns.strides):
        if rows.elements < rows.size:
            return Target(reader.add(Step(name, "float32", (step,))), ROWS, rows)
        own = Step(name, reading.dtype_of(variable), (step,))
        return Target(reader.add(own, variable, whole), ROWS, rows)
    if (repeats := _run_of_repeats(rows)) < LEAST_PIXELS or pixels not in (0, repeats):
        return None
    return Target(step, name, View.along([*rows.axes[:-1], *columns.axes]), repeats)


def product(
    reader: Reader, eqn: JaxprEqn, atom: Atom, step: int, view: View, pixels: int
) -> Target | None:
    """As `reduction`, for the product of `atom` with a stored matrix."""
    side, shared = int(eqn.invars[0] is not atom), rows_of_a_matrix(reader)
    in_other, in_result, free = products.through_operand(eqn, side)
    other, whole = view.then(in_other), view.then(in_result)
    parts = whole.split(reader.rows, reader.columns) if whole else None
    if not (shared and other and parts):
        return None
    matrix = reader.matrix(eqn.invars[1 - side], other, products.axes(eqn, 1 - side).free)
    if matrix is None:
        return None
    (rows, columns), operand = parts, _operand(reader, matrix)
    first = next(own for own in reader.steps if own.operation == "dot_general")
    left, right = (_operand(reader, i) for i in first.inputs)
    # The result lies in memory as the queries or the keys do, which is how it is likely to be read.
    if operand.stride and not any(columns.strides) and rows.elements == rows.size:
        name, pixels, counts = ROW_PRODUCT, 0, (reader.rows, 1)
        places, whole = _arranged(rows, left.rows)
    elif not operand.stride and operand.inner == 1 and columns.elements == columns.size:
        repeats = math.gcd(_run_of_repeats(rows), shared)
        pixels = pixels or _pixels_of_a_task(reader.rows, repeats)
        name, counts = COLUMN_PRODUCT, (reader.rows // pixels, reader.columns)
        images, keys = (own.split(counts[0], pixels) for own in (rows, right.rows))
        if repeats % pixels or not (images and keys):
            return None
        like = View.along([*keys[0].axes, (reader.columns, right.stride)])
        places, whole = _arranged(View.along([*images[0].axes, *columns.axes]), like)
    else:
        return None
    split = View.along([(n, stride * free.size) for n, stride in places.axes]).split(*counts)
    if not split or len(split[1].shape) > 1:
        return None
    dtype = reading.dtype_of(eqn.outvars[0]) if whole.elements == whole.size else "float32"
    step = reader.add(Step(name, dtype, (step, matrix), free.size))
    form = Operand(split[0], sum(split[1].strides))
    return Target(step, form, View.along([*whole.axes, *free.axes]), pixels)


def _pixels_of_a_task(rows: int, pixels: int) -> int:
    """A long sum is split where there are too few for the threads. XLA adds the parts."""
    enough = 2 * processor.current().threads
    while rows // pixels < enough and pixels >= _LONG_SUM and pixels % 2 == 0:
        pixels //= 2
    return pixels


def _arranged(view: View, like: View) -> tuple[View, View]:
    """Sorts the positions as `like` does. Returns their new places, and `view` in that order."""
    fine = View.whole(view.shape).then(like)
    own = View.whole(fine.shape).then(view) if fine else None
    if not (fine and own) or own.shape != fine.shape:
        return View.whole([view.size]), view
    axes = range(len(fine.shape))
    order = sorted(axes, key=lambda axis: -fine.strides[axis] or -math.inf)
    places = View.whole([fine.shape[axis] for axis in order])
    return places.transposed([*map(order.index, axes)]), own.transposed(order)
