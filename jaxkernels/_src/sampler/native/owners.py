"""Shares out the gradient of sampled images, with no atomics and the same bits on every run.

A sample may land anywhere in its image. So a task owns some channels of a whole image. Where that
gives too few tasks, several fill copies of it, which are then added in order.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.control import loop
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, unravel

# Fewer channels than this do not pay for locating the samples again.
_LEAST_CHANNELS = 32


class Share(NamedTuple):
    image: Index
    group: Index
    first_channel: Index
    # The range of the items whose gradient this task adds.
    start: Index
    stop: Index
    # `(pixels, channels)` of float32 zeros to add to.
    sums: Ref


def shares(gradient: Ref, items: int, reads: int) -> Iterator[Share]:
    """Stages that fill `(N, groups, pixels, C)`. An image's `items` read `reads` pixels in all."""
    batch, groups, pixels, channels = gradient.shape
    splits = [n for n in range(1, channels + 1) if channels % (n * _LEAST_CHANNELS) == 0] or [1]
    wanted = 2 * kernel.target().threads
    chunks = next((n for n in splits if batch * groups * n >= wanted), splits[-1])
    width, affordable = channels // chunks, kernel.memory_budget() // (4 * gradient.size)
    parts = kernel.part_count(batch * groups * chunks, min(items, affordable, reads // pixels))
    counts = [batch, groups, chunks, parts]
    least = copies.TASK_ELEMENTS // ((pixels + reads) * width)
    with copies.summed(gradient, parts) as partial:
        for first, last in kernel.parallel_ranges(math.prod(counts), least):
            for task in loop(first, last):
                image, group, chunk, part = unravel(task, counts)
                owned = partial[part, image, group, :, chunk * width :][:, :width]
                in_place = owned.dtype == np.float32 and groups == 1 and copies.has_rows(owned)
                sums = owned if in_place else kernel.private(pixels, width)
                copies.clear(sums)
                start, stop = (p * items // parts for p in (part, part + 1))
                yield Share(image, group, chunk * width, start, stop, sums)
                if not in_place:
                    copies.copy_block(owned, sums)
