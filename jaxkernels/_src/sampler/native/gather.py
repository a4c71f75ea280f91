"""Reads one channel at the corners of a vector of samples. A corner outside the image gives 0.

Every lane reads some pixel, and is masked afterwards: a masked gather would branch for each lane on
processors that have no instruction for it.
"""

from jaxkernels._src.native import kernel
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.shuffles import concatenate
from jaxkernels._src.native.values import Value, maximum, minimum, where
from jaxkernels._src.sampler.native.stencils import Stencil, Tap

# Only AVX-512's gather instruction is used. On AMD's Zen 3, AVX2's is slower than a load for each
# lane, and so is the code that LLVM puts in its place. Arm's NEON has none.
_GATHER_INSTRUCTION_LANES = 16


def _load_runs(plane: Ref, offsets: Value, length: int) -> Value:
    """The `length` elements from each of `offsets`, one run after another."""
    return concatenate([plane.shift(offsets[lane]).load(length) for lane in range(offsets.width)])


def _neighbours(plane: Ref, left: Tap, right: Tap) -> tuple[Value, Value]:
    """Two taps that are adjacent in memory, with one load for both."""
    start = minimum(maximum(left.offset, 0), plane.shape[0] - 2)
    pairs = _load_runs(plane, start, 2)
    first, second = pairs[::2], pairs[1::2]
    # A pair that was moved in from either end of the plane has its one real tap on the other side.
    unmoved = start.equals(left.offset)
    return where(unmoved, first, second), where(unmoved, second, first)


def corners(plane: Ref, stencil: Stencil) -> list[Value]:
    """The pixels of the flat `plane` at `stencil.corners()`."""
    taps, (size,), (stride,) = stencil.corners(), plane.shape, plane.strides
    offsets = (where(tap.inside, tap.offset * stride, 0) for tap in taps)
    is_linear = len(stencil.axes[-1]) == 2
    if kernel.target().lanes >= _GATHER_INSTRUCTION_LANES:
        pixels = [plane.gather(at) for at in offsets]
    elif is_linear and stride == 1 and size > 1:
        pairs = zip(taps[::2], taps[1::2], strict=True)
        pixels = [pixel for pair in pairs for pixel in _neighbours(plane, *pair)]
    else:
        pixels = [_load_runs(plane, at, 1) for at in offsets]
    return [where(tap.inside, pixel, 0.0) for tap, pixel in zip(taps, pixels, strict=True)]
