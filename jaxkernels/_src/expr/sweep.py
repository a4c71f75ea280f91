"""A sweep: one pass over some images that computes an elementwise program, and stores or sums it.

It does the work between two layers that no epilogue can, such as a normalisation by statistics of
the batch. Arrays are seen as `(images, pixels, channels)`, and are read in that order. Sums are
taken in a fixed order, in three levels, so that their error does not grow with the image.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxkernels._src.expr import evaluation
from jaxkernels._src.expr.program import Step
from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import Variable, ceil_div, loop, overlapping, pieces, when
from jaxkernels._src.native.primitive import Shape
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, index, minimum, unravel

# The pixels that are summed before they join the total of their task.
_BLOCK = 16


class Kept(enum.Enum):
    """Which of the three axes a result has. It is summed over the others."""

    ALL = True, True, True
    CHANNELS = False, False, True
    IMAGES_AND_CHANNELS = True, False, True
    PIXELS = True, True, False


class Result(NamedTuple):
    step: int
    kept: Kept


@dataclasses.dataclass(frozen=True)
class Sweep:
    name = "sweep"
    shape: tuple[int, int, int]
    steps: tuple[Step, ...]
    # Those of each operand. Along the channels they are 0 or 1.
    strides: tuple[tuple[int, ...], ...]
    outputs: tuple[Result, ...]

    @property
    def operations(self) -> list[str]:
        sums = ["sum" for output in self.outputs if output.kept is not Kept.ALL]
        return [step.operation for step in self.steps if step.inputs] + sums

    def results(self, *arrays: Shape) -> list[Shape]:
        return [
            Shape(
                [size if has else 1 for size, has in zip(self.shape, kept.value, strict=True)],
                jnp.dtype(self.steps[step].dtype),
            )
            for step, kept in self.outputs
        ]

    def write(self, *refs: Any) -> None:
        images, pixels, channels = self.shape
        count = len(self.strides)
        operands = [ref.view(self.shape, s) for ref, s in zip(refs, self.strides, strict=False)]
        columns = [i for i, output in enumerate(self.outputs) if not output.kept.value[1]]
        # The error is least if the parts are as many as the blocks in each. None is made tiny.
        blocks = max(
            math.isqrt(images * pixels // _BLOCK), copies.TASK_ELEMENTS // (_BLOCK * channels), 1
        )
        size = _BLOCK * blocks
        parts = ceil_div(pixels, size)
        partial = kernel.shared(len(columns), images, parts, channels)
        for first, last in kernel.parallel_ranges(images * parts, 1):
            block = kernel.private(len(columns), channels)
            totals = {i: block[n] for n, i in enumerate(columns)}
            for task in loop(first, last):
                image, part = unravel(task, [images, parts])
                stop = minimum((part + 1) * size, pixels)
                for n in range(len(columns)):
                    copies.clear(partial[n, image, part])
                for start in loop(part * size, stop, _BLOCK):
                    if columns:
                        copies.clear(block)
                    for pixel in loop(start, minimum(start + _BLOCK, stop)):
                        self._write_pixel(operands, refs[count:], totals, image, pixel)
                    for n in range(len(columns)):
                        for channel, width in pieces(channels, kernel.target().lanes):
                            partial[n, image, part, channel].add(block[n, channel].load(width))
        if columns:
            _add_up([(refs[count + i], partial[n]) for n, i in enumerate(columns)])

    def _write_pixel(
        self,
        operands: Sequence[Ref],
        results: Sequence[Ref],
        totals: dict[int, Ref],
        image: Index,
        pixel: Index,
    ) -> None:
        lanes = min(kernel.target().lanes, self.shape[2])
        rows = {
            i: Variable(values.zeros(lanes))
            for i, output in enumerate(self.outputs)
            if output.kept is Kept.PIXELS
        }
        sources = [operand[image, pixel] for operand in operands]
        for channel, width in pieces(self.shape[2], lanes):

            def load(number: int, channel: Index = channel, width: int = width) -> Value:
                source = sources[number]
                return (
                    source[channel].load(width)
                    if source.strides[0]
                    else source.load().broadcast(width)
                )

            steps = [output.step for output in self.outputs]
            for i, value in enumerate(evaluation.run(self.steps, steps, width, load)):
                if i in totals:
                    totals[i][channel].add(value)
                elif i in rows:
                    rows[i].value += value.padded(lanes)
                else:
                    results[i][image, pixel, channel].store(value)
        for i, total in rows.items():
            results[i][image, pixel].store(values.totals([total.value]))


def _add_up(sums: Sequence[tuple[Ref, Ref]]) -> None:
    """A stage that fills each result from its partial sums."""
    for task in kernel.parallel(len(sums)):
        for number, (result, partial) in enumerate(sums):
            images, _, channels = result.shape
            terms, width = partial.reshape(images, -1, channels), kernel.vector_width(channels, 4)
            with when(index(task).equals(number)):
                for image in loop(images):
                    for channel in overlapping(channels, width):
                        total = Variable(values.zeros(width))
                        for term in loop(terms.shape[1]):
                            total.value += terms[image, term, channel].load(width)
                        result[image, 0, channel].store(total.value)


@dataclasses.dataclass(frozen=True)
class Concatenation:
    """Sweeps with one result each, which lie side by side along the channels."""

    name = "concatenate"
    parts: tuple[Sweep, ...]

    @property
    def operations(self) -> list[str]:
        return [name for part in self.parts for name in part.operations]

    def results(self, *arrays: Shape) -> list[Shape]:
        (first,) = self.parts[0].results()
        pixels, channels = first.size // first.shape[2], sum(part.shape[2] for part in self.parts)
        return [Shape((pixels, channels), first.dtype)]

    def write(self, *refs: Any) -> None:
        *operands, result = refs
        pitch, start = result.shape[1], 0
        for part in self.parts:
            own, operands = operands[: len(part.strides)], operands[len(part.strides) :]
            part.write(
                *own, result.shift(start).view(part.shape, [part.shape[1] * pitch, pitch, 1])
            )
            start += part.shape[2]
