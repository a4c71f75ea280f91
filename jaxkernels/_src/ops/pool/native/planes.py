"""Global pools of channels-first images, where each window is one run of memory."""

from collections.abc import Sequence

from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import Variable, loop
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index
from jaxkernels._src.taps.native.reductions import Element, Reduction, Target, Term

# How many elements ahead to prefetch.
_AHEAD = 512


def pool(reduction: Reduction, x: Ref, results: Sequence[Ref]) -> None:
    kernel.label("planes")
    planes = x.reshape(results[0].size, -1)
    count, size = planes.shape
    for first, last in kernel.parallel_ranges(count, copies.TASK_ELEMENTS // size):
        for i in loop(first, last):
            places = [result.reshape(-1)[i] for result in results]
            reduction.store(_reduce(reduction, planes[i]), float(size), places)


def _reduce(reduction: Reduction, plane: Ref) -> Element:
    def read(start: Index, width: int) -> Term:
        positions = [values.iota(width) + start] if reduction.has_positions else []
        return Term([plane[start].load(width), *positions])

    width = min(1 << (plane.size.bit_length() - 1), 4 * kernel.target().lanes)
    done = plane.size - plane.size % width
    totals = [Variable(value) for value in read(0, width).element]
    for start in loop(width, done, width):
        plane[start:][_AHEAD].prefetch(width)
        terms = [Term([total.value for total in totals]), read(start, width)]
        for total, value in zip(totals, reduction.fold(terms, Target(0, 1)), strict=True):
            total.value = value
    element: Element = [total.value for total in totals]
    # The lanes are folded in halves, and what is left of the plane joins them where it fits.
    while width > 1:
        width //= 2
        terms = [Term([v[at : at + width] for v in element]) for at in (0, width)]
        if plane.size - done >= width:
            terms.append(read(done, width))
            done += width
        element = reduction.fold(terms, Target(0, 1, ordered=False))
    return element
