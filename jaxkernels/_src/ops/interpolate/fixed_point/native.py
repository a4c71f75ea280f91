"""The native kernel: a stage for each pass, or one for all if they only pick pixels.

Down the height, a vector is a piece of a row. Along the width, a vector is one column of a strip of
rows, which is transposed on the way in and out. Either way all its lanes share a weight.
One machine code serves images of any size, but for those narrower than a few vectors.
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from jaxkernels._src.native import kernel
from jaxkernels._src.native.control import Variable, ceil_div, loop, overlapping, unrolled
from jaxkernels._src.native.kernel import number, strided
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.shuffles import transpose
from jaxkernels._src.native.values import Index, Value, index, maximum, minimum, unravel
from jaxkernels._src.ops.interpolate.fixed_point.passes import HEIGHT, WIDTH, Pass, Recipe

# Sums that advance together, and share the loads of their weights.
_SUMS = 8
# Pixels that one turn of a loop picks.
_PICKS = 8
# Multiplications that are worth a task.
_TASK_WORK = 1 << 16


def _filtered(step: Pass, weights: Ref, width: int, sources: Sequence[Ref]) -> list[Value]:
    """A vector of bytes for each source, whose first axis runs over the taps."""
    sums = [Variable(index(number(step.half)).broadcast(width)) for _ in sources]
    for tap in loop(number(weights.size)):
        weight = weights[tap].load().broadcast(width)
        for total, source in zip(sums, sources, strict=True):
            total.value += source[tap].load(width) * weight
    bits = number(step.bits)
    return [minimum(maximum(total.value, 0) >> bits, 255) for total in sums]


def _down(step: Pass, x: Ref, y: Ref) -> None:
    x, y = (strided(image.reshape(*image.shape[:2], -1), 2) for image in (x, y))
    batch, height, length = y.shape
    starts, weights = kernel.table(step.start), strided(kernel.table(step.weight))
    width = min(kernel.target().lanes, length)
    offsets = range(0, min(length // width, _SUMS) * width, width)
    rows_a_task = _TASK_WORK // (weights.shape[1] * length)
    for first, last in kernel.parallel_ranges(batch * height, rows_a_task):
        for row in loop(first, last):
            n, i = unravel(row, [batch, number(height)])
            window = x[n, starts[i].load() :]
            for column in overlapping(number(length), len(offsets) * width):
                sources = [window[:, column:][:, offset] for offset in offsets]
                results = _filtered(step, weights[i], width, sources)
                for offset, result in zip(offsets, results, strict=True):
                    y[n, i, column:][offset].store(result)


def _load_strip(rows: Sequence[Ref], columns: Ref) -> None:
    """Transposes `rows` into `columns`."""
    lanes, length = len(rows), rows[0].size
    width = min(lanes, length)
    for start in overlapping(number(length), width):
        pieces = [row[start].load(width) for row in rows]
        square = [piece.padded(lanes) if width > 1 else piece.broadcast(lanes) for piece in pieces]
        for i, column in enumerate(transpose(square)[:width]):
            columns[start:][i].store(column)


def _store_strip(columns: Ref, rows: Sequence[Ref]) -> None:
    """Transposes `columns` into `rows`."""
    lanes, length = len(rows), rows[0].size
    width = min(lanes, length)
    for start in overlapping(number(length), width):
        square = [columns[start:][i % width].load(lanes) for i in range(lanes)]
        for row, piece in zip(rows, transpose(square), strict=True):
            row[start].store(piece[:width])


def _across(step: Pass, x: Ref, y: Ref) -> None:
    lanes, count, channels = kernel.target().lanes, x.shape[0] * x.shape[1], x.shape[3]
    starts, weights = kernel.table(step.start), strided(kernel.table(step.weight))
    together = min(channels, _SUMS)
    for strip in kernel.parallel(ceil_div(count, lanes)):
        # The last strip repeats the last row.
        last = number(count - 1)
        rows = [minimum(strip * lanes + i, last) for i in range(lanes)]
        x_rows, y_rows = (strided(image.reshape(count, -1)) for image in (x, y))
        before, after = (kernel.private(*a.shape[2:], lanes, dtype=np.uint8) for a in (x, y))
        _load_strip([x_rows[row] for row in rows], before.reshape(-1, lanes))
        for j in loop(number(y.shape[2])):
            window = before[starts[j].load() :]
            for channel in overlapping(channels, together):
                sources = [window[:, channel:][:, c] for c in range(together)]
                for c, result in enumerate(_filtered(step, weights[j], lanes, sources)):
                    after[j, channel:][c].store(result)
        _store_strip(after.reshape(-1, lanes), [y_rows[row] for row in rows])


def _pick_row(columns: npt.NDArray[np.int32], x: Ref, y: Ref) -> None:
    width, channels = x.shape
    offsets, lanes = kernel.table(columns * channels), min(kernel.target().lanes, channels)
    # RGB moves in one piece of 4 bytes, wherever both rows have a pixel to its right.
    wide = int(np.searchsorted(columns[:-1], width - 1)) if channels == 3 else 0

    def source(j: Index, step: int = 0) -> Ref:
        return x.reshape(-1)[offsets[j:][step].load() :]

    first = number(wide) if channels == 3 else 0
    for j, step in unrolled(first, _PICKS):
        y[j:][step].store(source(j, step).load(4))
    for j, step in unrolled(number(len(columns) - wide), _PICKS):
        for c in overlapping(channels, lanes):
            y[j + first :][step, c].store(source(j + first, step)[c].load(lanes))


def _pick(passes: Sequence[Pass], x: Ref, y: Ref) -> None:
    pixels = {axis: np.arange(x.shape[axis], dtype=np.int32) for axis in (HEIGHT, WIDTH)}
    pixels |= {step.axis: step.start for step in passes}
    (batch, height), rows = y.shape[:2], kernel.table(pixels[HEIGHT])
    for first, last in kernel.parallel_ranges(batch * height, _TASK_WORK // y.shape[2]):
        for row in loop(first, last):
            n, i = unravel(row, [batch, number(height)])
            _pick_row(pixels[WIDTH], strided(x, 2)[n, rows[i].load()], strided(y, 2)[n, i])


def forward(recipe: Recipe, x: Ref, y: Ref) -> None:
    kernel.serve_any_size()
    passes = recipe.passes()
    if all(step.only_picks for step in passes):
        _pick(passes, x, y)
        return
    for step in passes:
        result = y if step is passes[-1] else kernel.shared(*step.shape(x.shape), dtype=np.uint8)
        (_down if step.axis == HEIGHT else _across)(step, x, result)
        x = result
