"""The weights of a Winograd convolution: whether they suit it, and their transform.

The algorithm mixes each weight with its neighbours, so it keeps no exact zero, sign or whole
number. That is harmless for learned weights. A mask, a count or a stencil must get a direct sum.
"""

import itertools
import math

from jaxkernels._src.native import kernel, shuffles, values
from jaxkernels._src.native.control import Variable, loop, overlapping
from jaxkernels._src.native.dot.tiles import Tile
from jaxkernels._src.native.ir import I32
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, maximum, where
from jaxkernels._src.ops.conv.native import packing
from jaxkernels._src.ops.conv.native.winograd import statistics, transforms

# How many rows ahead the untransformed weights are prefetched.
_AHEAD = 4
# Normal weights have a range of 4, and those of trained ResNets one of up to 30. Beyond this, the
# guard would have most outputs computed twice.
MAX_RANGE = 40.0
# Uniform weights have a range of 2. Those of one size give equal terms, which all round alike.
_LEAST_RANGE = 1.3
# By how many powers of two a filter's geometric mean may lie below its mean. Normal weights: 0.6.
_MAX_SPREAD = 5.0


def _measure(weight: Value, _: Value) -> tuple[list[Value], list[Value]]:
    bits = abs(weight).cast("bitcast", I32)
    is_zero = bits.equals(0).cast("uitofp", weight.element)
    fraction = abs(weight - weight.round())
    return [abs(weight), bits.to_float(), is_zero], [weight, -weight, fraction]


def find_range(weight: Ref, result: Ref) -> None:
    """Stages that store how far large weights stand above their filter's mean size.

    That scales the rounding error. It is infinite if some filter is unlike a learned one. `weight`
    is `(taps, inputs, groups, outputs)`, and its last two axes are contiguous.
    """
    taps, inputs, groups, outputs = weight.shape
    matrices = weight.view([taps, inputs, groups * outputs], [*weight.strides[:2], 1])
    columns = statistics.of_columns(matrices, _measure, sums=3, maxima=3)
    lanes, count = columns.partial.shape[-1], taps * inputs
    for _ in kernel.parallel(1):
        widest, all_zeros = Variable(values.zeros(lanes)), Variable(values.zeros(lanes))
        for vector in columns.vectors():
            size, bits, zeros, highest, lowest, fraction = columns.read(vector, count=taps)
            mean, squares = size * (1 / count), Variable(values.zeros(lanes))
            for tap in loop(taps):
                *_, high, low, _ = columns.read(vector, tap)
                peak = maximum(high, low) / mean
                squares.value += peak * peak
            ratio = (squares.value * (1 / taps)).sqrt()
            # A float's bits are nearly its logarithm.
            spread = (mean.cast("bitcast", I32).to_float() - bits * (1 / count)) * 2.0**-23
            is_learned = (zeros < 2.0) & (highest > 0.0) & (lowest > 0.0) & (fraction > 0.0)
            is_learned &= (spread < _MAX_SPREAD) & (ratio > _LEAST_RANGE) & (ratio < math.inf)
            is_dead = zeros.equals(float(count))
            own = where(is_dead, 0.0, where(is_learned, ratio, math.inf))
            widest.value = maximum(own, widest.value)
            all_zeros.value += where(is_dead, 0.0, zeros)
        # A lone zero may be chance, as when a uniform initializer draws one or float16 underflows.
        are_chance = shuffles.totals([all_zeros.value]) < 3 + weight.size * 2.0**-18
        result.store(where(are_chance, shuffles.largest(widest.value), math.inf))


def transform(form: tuple[int, int, int], tile: Tile, panel: Ref, count: Index, chunk: Ref) -> None:
    """Fills `(points, depth, inputs, width)` from `count` inputs of a `(taps, inputs, width)`.

    `form` is the side of the window, and the height and width of a tile's outputs.
    """
    side, *outputs = form
    down, across = (transforms.transform(n, side).weight for n in outputs)
    for frame in loop(chunk.shape[1]):
        for k in loop(count):
            for first in overlapping(tile.width, tile.lanes):
                taps = panel[frame * side**2 :, k:, first]
                square = [
                    [taps[i * side + j].load(tile.lanes) for j in range(side)] for i in range(side)
                ]
                for tap in range(side**2):
                    taps[tap, _AHEAD].prefetch()
                lines = transforms.apply_both(down, across, square)
                for point, value in enumerate(itertools.chain(*lines)):
                    chunk[point, frame, k, first].store(value)


def as_chunk(matrices: Ref, tile: Tile, inputs: int) -> Ref:
    """`(points, depth, inputs, width)`, of one panel's `(points, matrix)`."""
    points, size = matrices.shape
    frame = inputs * tile.width
    return matrices.view(
        [points, size // frame, inputs, tile.width], [matrices.strides[0], frame, tile.width, 1]
    )


def transform_all(
    form: tuple[int, int, int], tile: Tile, panels: packing.Panels, result: Ref
) -> None:
    """A stage that fills `(panels, points, matrix)`."""
    for first, last in kernel.parallel_ranges(tile.panels, 1):
        for panel in loop(first, last):
            chunk = as_chunk(result[panel], tile, tile.inputs)
            transform(form, tile, panels(panel), tile.inputs, chunk)


def pack(form: packing.Packing, weight: packing.Source, packed: Ref) -> None:
    """Stages that add the range and any transform to weights whose panels are packed."""
    find_range(weight.row_major(), form.range(packed))
    if form.transform:
        transform_all(form.transform, form.tile, form.panels(packed), form.transformed(packed))
