"""Reads a reduction or a product as a result of a sweep, and says how that lies in memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from jaxkernels._src.expr import products, reading
from jaxkernels._src.expr.expression import COLUMN_PRODUCT, ROW_PRODUCT, Operand, Step
from jaxkernels._src.expr.reading import Reader
from jaxkernels._src.expr.sweep_kernel import ROWS
from jaxkernels._src.graph import views
from jaxkernels._src.graph.equations import Atom, kind
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import target

# A reduction over fewer would leave most of its work to XLA.
LEAST_PIXELS = 4
_LONG_SUM = 512


class Result(NamedTuple):
    step: int
    # As among a sweep's `outputs`.
    form: Any
    # For each element of the kernel's result, the element of the variable that it is or adds to.
    view: View
    # Those of an image, if the result is reduced over them.
    pixels: int = 0


class _Sums(NamedTuple):
    """Those of a product that is a result, for one step along the matrix's free axes."""

    # `ROW_PRODUCT` or `COLUMN_PRODUCT`.
    name: str
    # The element of the product that each is or adds to, and how the queries or the keys lie.
    view: View
    like: View
    # There is one for each row, or for each image and column.
    shape: tuple[int, int]
    pixels: int = 0


def _run_of_repeats(rows: View) -> int:
    """How many rows in turn read the same."""
    size, stride = rows.merged.axes[-1] if rows.size > 1 else (1, 0)
    return 1 if stride else size


def rows_of_a_matrix(reader: Reader) -> int:
    """How many rows in turn meet the same right sides of products. It is 0 if there are none."""
    rights = (s.inputs[1] for s in reader.steps if s.operation in ("dot_general", ROW_PRODUCT))
    return math.gcd(*(_run_of_repeats(reader.operand(step).rows) for step in rights))


def reduction(reader: Reader, eqn: JaxprEqn, step: int, view: View, pixels: int) -> Result | None:
    """`step` is that `view` of the argument, and `pixels` what earlier results have settled."""
    name, variable, whole = kind(eqn), eqn.outvars[0], view.then(views.of_reduction(eqn))
    if not (parts := whole and whole.split(reader.rows, reader.columns)):
        return None
    rows, columns = parts
    if not any(columns.strides):
        if rows.elements < rows.size:
            return Result(reader.add(Step(name, "float32", (step,))), ROWS, rows)
        own = Step(name, reading.dtype_of(variable), (step,))
        return Result(reader.add(own, variable, whole), ROWS, rows)
    if (repeats := _run_of_repeats(rows)) < LEAST_PIXELS or pixels not in (0, repeats):
        return None
    return Result(step, name, View.along([*rows.axes[:-1], *columns.axes]), repeats)


def product(
    reader: Reader, eqn: JaxprEqn, atom: Atom, step: int, view: View, pixels: int
) -> Result | None:
    """As `reduction`, for the product of `atom` with a stored matrix."""
    side = int(eqn.invars[0] is not atom)
    in_other, in_result, free = products.through_operand(eqn, side)
    other, whole = view.then(in_other), view.then(in_result)
    parts = whole.split(reader.rows, reader.columns) if whole else None
    if not (rows_of_a_matrix(reader) and other and parts):
        return None
    matrix = reader.matrix(eqn.invars[1 - side], other, products.axes(eqn, 1 - side).free)
    if matrix is None or not (sums := _sums(reader, reader.operand(matrix), parts, pixels)):
        return None
    # The result lies in memory as the queries or the keys do, which is how it is likely to be read.
    places, whole = _arranged(sums.view, sums.like)
    split = View.along([(n, stride * free.size) for n, stride in places.axes]).split(*sums.shape)
    if not split or len(split[1].shape) > 1:
        return None
    dtype = reading.dtype_of(eqn.outvars[0]) if whole.elements == whole.size else "float32"
    step = reader.add(Step(sums.name, dtype, (step, matrix), free.size))
    form = Operand(split[0], sum(split[1].strides))
    return Result(step, form, View.along([*whole.axes, *free.axes]), sums.pixels)


def _sums(reader: Reader, matrix: Operand, parts: Sequence[View], pixels: int) -> _Sums | None:
    """`parts` say where in the product the rows and the columns of the scores end up."""
    rows, columns = parts
    scores = next(step for step in reader.steps if step.operation == "dot_general")
    queries, keys = map(reader.operand, scores.inputs)
    if matrix.stride and not any(columns.strides) and rows.elements == rows.size:
        return _Sums(ROW_PRODUCT, rows, queries.rows, (reader.rows, 1))
    if matrix.stride or matrix.inner != 1 or columns.elements != columns.size:
        return None
    repeats = math.gcd(_run_of_repeats(rows), rows_of_a_matrix(reader))
    pixels = pixels or _pixels_of_a_task(reader.rows, repeats)
    images = reader.rows // pixels
    in_product, in_keys = rows.split(images, pixels), keys.rows.split(images, pixels)
    if repeats % pixels or not (in_product and in_keys):
        return None
    view = View.along([*in_product[0].axes, *columns.axes])
    like = View.along([*in_keys[0].axes, (reader.columns, keys.stride)])
    return _Sums(COLUMN_PRODUCT, view, like, (images, reader.columns), pixels)


def _pixels_of_a_task(rows: int, pixels: int) -> int:
    """A long sum is split where there are too few for the threads. XLA adds the parts."""
    enough = 2 * target.current().threads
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
