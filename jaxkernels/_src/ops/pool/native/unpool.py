"""The kernels of `max_unpool`. An index may point anywhere, so a task owns whole channels."""

from collections.abc import Iterator

from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import loop, unrolled
from jaxkernels._src.native.refs import CACHE_LINE, Ref
from jaxkernels._src.native.values import unravel, within
from jaxkernels._src.ops.pool.spec import AdaptiveSpec


def _shares(spec: AdaptiveSpec, *arrays: Ref) -> Iterator[list[Ref]]:
    """A stage over `(pixels, channels)` parts of `arrays`."""
    batch, channels = arrays[0].shape[0], arrays[0].shape[1 if spec.channels_first else -1]
    if spec.channels_first:
        batch, channels = batch * channels, 1
    line = CACHE_LINE // arrays[0].dtype.itemsize
    splits = [n for n in range(1, channels + 1) if channels % (n * line) == 0] or [1]
    chunks = next((n for n in splits if batch * n >= kernel.target().threads), splits[-1])
    least = copies.TASK_ELEMENTS * batch * chunks // max(array.size for array in arrays)
    for first, last in kernel.parallel_ranges(batch * chunks, least):
        for task in loop(first, last):
            image, chunk = unravel(task, [batch, chunks])
            yield [
                a.reshape(batch, -1, chunks, channels // chunks)[image, :, chunk] for a in arrays
            ]


def forward(spec: AdaptiveSpec, x: Ref, indices: Ref, y: Ref) -> None:
    for elements, places, image in _shares(spec, x, indices, y):
        dropped = kernel.private(1, dtype=y.dtype)
        copies.clear(image)
        for i in loop(elements.shape[0]):
            for start, c in unrolled(elements.shape[1], 4):
                place = places[i, start:][c].load()
                target = image[place, start:][c].otherwise(within(place, image.shape[0]), dropped)
                target.store(elements[i, start:][c].load())


def transposed(spec: AdaptiveSpec, indices: Ref, g: Ref, gradient: Ref) -> None:
    """From the last element to the first, each takes its cotangent away from any earlier one."""
    for elements, places, cotangent in _shares(spec, gradient, indices, g):
        image, zero = kernel.private(*cotangent.shape), kernel.private(1)
        copies.copy_block(image, cotangent)
        copies.clear(zero)
        for step in loop(elements.shape[0]):
            i = elements.shape[0] - 1 - step
            for start, c in unrolled(elements.shape[1], 4):
                place = places[i, start:][c].load()
                source = image[place, start:][c].otherwise(within(place, image.shape[0]), zero)
                elements[i, start:][c].store(source.load())
                source.store(values.zeros(1))
