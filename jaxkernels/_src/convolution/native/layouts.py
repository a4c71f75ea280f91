"""Views of a convolution's arrays that are the same in both data formats."""

from collections.abc import Sequence

from jaxkernels._src.convolution.spec import ConvSpec
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.windows import UNIT_AXIS, Sliding


def image(spec: ConvSpec, array: Ref) -> Ref:
    """`(N, *spatial, C)`."""
    return array.transpose(0, *range(2, len(array.shape)), 1) if spec.channels_first else array


def weight(spec: ConvSpec, array: Ref) -> Ref:
    """`(taps, inputs, groups, outputs)`, where inputs and outputs are those of one group."""
    inputs, outputs = spec.in_channels // spec.groups, spec.out_channels // spec.groups
    if spec.channels_first:
        return array.reshape(spec.groups, outputs, inputs, -1).transpose(3, 2, 0, 1)
    return array.reshape(-1, inputs, spec.groups, outputs)


def transposed(weight: Ref) -> Ref:
    """Such a weight with the inputs and outputs of each group swapped."""
    return weight.transpose(0, 3, 2, 1)


def three_axes(axes: Sequence[Sliding]) -> tuple[Sliding, ...]:
    """Depth, height and width, where those that the call lacks have an extent of 1."""
    return (UNIT_AXIS,) * (3 - len(axes)) + tuple(axes)
