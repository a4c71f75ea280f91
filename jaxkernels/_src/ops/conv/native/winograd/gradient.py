"""The weights' gradient by Winograd's algorithm, or directly where its guard objects."""

import itertools
import math
from collections.abc import Callable

from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.control import even_pieces, loop, portion, unrolled, when
from jaxkernels._src.native.dot.sums import Sums
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Value, index, minimum, unravel
from jaxkernels._src.ops.conv.native.winograd import gradient_guard, transforms
from jaxkernels._src.ops.conv.native.winograd.plans import Gradient as Plan
from jaxkernels._src.ops.conv.native.winograd.tiling import Transformed, with_depth


def weight_gradient(p: Plan, x: Ref, g: Ref, gradient: Ref, directly: Callable[[], None]) -> None:
    """`gradient` is contiguous. `directly` writes the stages that replace an unsafe one."""
    x, g = with_depth(x), with_depth(g)
    unsafe_channels, unsafe = kernel.shared(1, dtype="int64"), kernel.shared(1, dtype="int64")
    gradient_guard.check_channels(p.tiling, x, g, unsafe_channels)
    with kernel.stages_if(lambda: unsafe_channels.load().equals(0)):
        bounds = _sum_up(p, x, g, gradient)
    for _ in kernel.parallel(1):
        unsafe.store(1)
        with when(unsafe_channels.load().equals(0)):
            unsafe.store(gradient_guard.unsafe_tiles(p.tiling, bounds))
    with kernel.stages_if(lambda: unsafe.load() > 0):
        directly()


def _sum_up(p: Plan, x: Ref, g: Ref, gradient: Ref) -> Ref:
    """The stages that fill `gradient`. Returns what each task's `TileBounds` has stored."""
    tiling, tile, depth = p.tiling, p.tile, p.tiling.depth.kernel
    (taps, inputs, _, outputs), blocks = gradient.shape, math.prod(tiling.blocks)
    bounds = kernel.shared(p.parts, math.prod(p.chunks), taps + depth + 1)
    with copies.summed(gradient, p.parts) as parts:
        for task in kernel.parallel(p.parts * math.prod(p.chunks)):
            part, chunk = unravel(task, [p.parts, math.prod(p.chunks)])
            group, i, o = unravel(chunk, p.chunks)
            first_input = minimum(i * tile.inputs, inputs - tile.inputs)
            first_output = minimum(o * tile.outputs, outputs - tile.outputs)
            own_x = x.shift(group * inputs + first_input)
            own_g = g.shift(group * outputs + first_output)
            samples = Transformed(tiling, tiling.input_frames * tiling.tiles, tile.inputs)
            cotangents = Transformed(tiling, tiling.rows, tile.outputs, is_input=False)
            sums, guard = _sums(p), gradient_guard.TileBounds(tiling)
            first, last = portion(part, p.parts, blocks)
            for block in loop(first, last):
                for row, place in tiling.places(block, tiling.input_frames):
                    samples.fill(row, own_x, tiling.input_place(place))
                for row, place in tiling.places(block, tiling.frames):
                    cotangents.fill(row, own_g, place)
                guard.add(samples.magnitudes, cotangents.magnitudes)
                _multiply(p, samples.values, cotangents.values, sums, index(block).equals(first))
            guard.store(bounds[part, chunk])
            _transform_back(p, sums, parts[part, :, first_input:, group, first_output:])
    return bounds


def _sums(p: Plan) -> Ref:
    """Private `(points, depth, panels, inputs, span)`, whose points do not share cache sets."""
    shape = p.tiling.depth.kernel, p.tile.panels, p.tile.inputs, p.tile.span
    flat = kernel.private(p.tiling.points, math.prod(shape), staggered=True)
    return flat.view([p.tiling.points, *shape], [flat.strides[0], *flat[0].reshape(*shape).strides])


def _multiply(p: Plan, samples: Ref, cotangents: Ref, result: Ref, is_first: Value) -> None:
    tiling, tile = p.tiling, p.tile
    for point in loop(tiling.points):
        for frame in loop(tiling.depth.kernel):
            for panel in loop(tile.panels):
                for k, height in even_pieces(tile.inputs, tile.rows):
                    sums = Sums(tile, height)
                    rows = result[point, frame, panel, k:]
                    rows.prefetch(height * tile.span)
                    inputs = samples[point, frame * tiling.tiles :, k:]
                    factors = cotangents[point, :, tile.place(panel)[1]]
                    for row, j in unrolled(tiling.rows, 4):
                        sums.add_outer(
                            [inputs[row:][j, m] for m in range(height)], factors[row:][j]
                        )
                    sums.add_to([rows[m] for m in range(height)], is_first)


def _transform_back(p: Plan, sums: Ref, gradient: Ref) -> None:
    tile, down, across = p.tile, p.tiling.down, p.tiling.across
    taps, width = down.axis.kernel * across.axis.kernel, across.points
    matrices = down.transform.weight.T, across.transform.weight.T
    for frame in loop(p.tiling.depth.kernel):
        for k in loop(tile.inputs):
            for panel in loop(tile.panels):
                for at in loop(0, tile.span, tile.lanes):
                    points = sums[:, frame, panel, k, at]
                    square = [
                        [points[i * width + j].load(tile.lanes) for j in range(width)]
                        for i in range(down.points)
                    ]
                    channel = tile.place(panel)[1] + minimum(at, tile.width - tile.lanes)
                    lines = transforms.apply_both(*matrices, square)
                    for tap, value in enumerate(itertools.chain(*lines)):
                        gradient[frame * taps :, k, channel][tap].store(value)
