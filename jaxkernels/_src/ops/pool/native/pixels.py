"""Global maxima of channels-last images, which are read once, in the order of their memory."""

from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.control import Variable, ceil_div, loop
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import minimum, unravel
from jaxkernels._src.taps.native.reductions import Maximum, Target, Term

# How many pixels ahead to prefetch.
_AHEAD = 4


def maximum(x: Ref, y: Ref) -> None:
    kernel.label("pixels")
    batch, channels = x.shape[0], x.shape[-1]
    images, results = x.reshape(batch, -1, channels), y.reshape(batch, 1, channels)
    width = kernel.vector_width(channels, kernel.target().registers // 2)
    # With few images and channels, each thread takes a part of the pixels.
    wanted = kernel.enough_tasks() // (batch * ceil_div(channels, width))
    parts = min(wanted, images.shape[1] * width // copies.TASK_ELEMENTS, images.shape[1])
    if parts > 1:
        partial = kernel.shared(batch, parts, channels)
        _reduce(images, partial, width)
        images = partial
    _reduce(images, results, width)


def _reduce(images: Ref, results: Ref, width: int) -> None:
    """A stage that takes each part of an image to one pixel, `width` channels at a time."""
    (batch, pixels, channels), parts = images.shape, results.shape[1]
    blocks, least = ceil_div(channels, width), copies.TASK_ELEMENTS * parts // (pixels * width)
    for first, last in kernel.parallel_ranges(batch * parts * blocks, least):
        for step in loop(first, last):
            image, part, block = unravel(step, [batch, parts, blocks])
            channel, start = minimum(block * width, channels - width), part * pixels // parts
            source = images[image].shift(channel)
            best = Variable(source[start].load(width))
            for pixel in loop(start + 1, (part + 1) * pixels // parts):
                source[pixel:][_AHEAD].prefetch(width)
                terms = [Term([best.value]), Term([source[pixel].load(width)])]
                (best.value,) = Maximum().fold(terms, Target(0, 1))
            results[image, part].shift(channel).store(best.value)
