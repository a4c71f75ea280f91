"""A convolution as the native kernels see it, whichever call or gradient it came from."""

import dataclasses
import math
from collections.abc import Sequence

from jax import lax

from jaxkernels._src import arguments
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import kernel
from jaxkernels._src.native.dot import instructions
from jaxkernels._src.native.target import Target
from jaxkernels._src.ops.conv.spec import ConvSpec
from jaxkernels._src.windows import UNIT_AXIS, Sliding


@dataclasses.dataclass(frozen=True)
class Window(Sliding):
    """One axis, whose inputs lie `spread` positions apart, as a transposed convolution's do."""

    spread: int = 1
    boundary: str = "zeros"

    @property
    def is_plain(self) -> bool:
        return self.stride == self.spread == 1

    @property
    def is_pointwise(self) -> bool:
        return self.is_plain and (self.kernel, self.low, self.out) == (1, 0, self.size)

    @property
    def transposed(self) -> "Window":
        """The axis along which flipped taps take this one's outputs back to its inputs."""
        assert self.spread == 1 and self.boundary == "zeros"
        low, high = self.span - 1 - self.low, self.span - 1 - self.overhang
        return Window(self.out, self.kernel, 1, self.dilation, low, high, self.size, self.stride)


UNIT_WINDOW = Window(**vars(UNIT_AXIS))


@dataclasses.dataclass(frozen=True)
class WeightLayout:
    """The extents of a weight's taps, inputs, groups and outputs, and the stride of each.

    Inputs and outputs are those of one group.
    """

    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]
    # Whether the taps are stored in reverse order.
    flipped: bool = False

    @classmethod
    def of(cls, spec: ConvSpec) -> "WeightLayout":
        taps, groups = math.prod(spec.kernel), spec.groups
        inputs, outputs = spec.in_channels // groups, spec.out_channels // groups
        if not spec.channels_first:
            return cls.channels_last((taps, inputs, spec.out_channels), groups)
        strides = 1, taps, outputs * inputs * taps, inputs * taps
        return cls((taps, inputs, groups, outputs), strides)

    @classmethod
    def channels_last(cls, shape: Sequence[int], groups: int) -> "WeightLayout":
        """That of a row-major `(*kernel, inputs, groups * outputs)`."""
        *window, inputs, channels = shape
        strides = inputs * channels, channels, channels // groups, 1
        return cls((math.prod(window), inputs, groups, channels // groups), strides)

    @classmethod
    def of_view(cls, view: View, order: Sequence[int], groups: int) -> "WeightLayout | None":
        """`order` lists the view's axes of outputs, inputs and taps. The taps must form one run."""
        outputs, inputs, *taps = order
        count = math.prod(view.shape[axis] for axis in taps)
        shape = count, view.shape[inputs], groups, view.shape[outputs] // groups
        found = view.transposed([*taps, inputs, outputs]).reshaped(shape)
        if found is None:
            return None
        # Kernels expect an axis of size 1 to have the stride that it has in a row-major array.
        a, b, c, d = (s or math.prod(shape[i + 1 :]) for i, s in enumerate(found.strides))
        return cls(shape, (a, b, c, d))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def transposed(self) -> "WeightLayout":
        """The same memory, as the weight of the transposed convolution."""
        shape, strides = ((a, d, c, b) for a, b, c, d in (self.shape, self.strides))
        return WeightLayout(shape, strides, not self.flipped)


@dataclasses.dataclass(frozen=True)
class Problem:
    batch: int
    # Two or three. A signal is an image of one row.
    windows: tuple[Window, ...]
    weight: WeightLayout
    channels_first: bool = False
    # Whether the precision asked for rules out Winograd's algorithm.
    is_exact: bool = False
    # Those of the two arrays that are multiplied.
    dtypes: tuple[str, str] = ("float32", "float32")

    @classmethod
    def of(cls, spec: ConvSpec, batch: int, dtypes: tuple[str, str]) -> "Problem":
        windows = [Window(**vars(axis), boundary=spec.boundary) for axis in spec.axes]
        layout = WeightLayout.of(spec)
        return cls(
            batch, planar(windows), layout, spec.channels_first, is_exact(spec.precision), dtypes
        )

    @property
    def transposed(self) -> "Problem":
        windows = tuple(window.transposed for window in self.windows)
        return dataclasses.replace(self, windows=windows, weight=self.weight.transposed)

    def dot(self, target: Target) -> instructions.Dot:
        dot = instructions.choose(target, *self.dtypes)
        # Integers are summed only in vectors. A single output's sum must be exact in float32.
        return instructions.FLOAT32 if dot.sums == "int32" and self.weight.shape[3] == 1 else dot

    @property
    def is_matrix_product(self) -> bool:
        is_dense = self.weight.shape[2] == 1 and not self.channels_first
        return is_dense and all(window.is_pointwise for window in self.windows)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Channels-last, whatever the order in memory."""
        _, inputs, groups, _ = self.weight.shape
        return self.batch, *(window.size for window in self.windows), groups * inputs

    @property
    def output_shape(self) -> tuple[int, ...]:
        _, _, groups, outputs = self.weight.shape
        return self.batch, *(window.out for window in self.windows), groups * outputs

    @property
    def pixels(self) -> int:
        return math.prod(self.output_shape[:-1])

    @property
    def spare_bytes(self) -> int:
        """What a kernel may spend on copies of a result, to keep more threads busy."""
        images = math.prod(self.input_shape) + math.prod(self.output_shape)
        return kernel.SPARE_BYTES + images + self.weight.size

    @property
    def three_windows(self) -> tuple[Window, ...]:
        """Depth, height and width."""
        return (UNIT_WINDOW, *self.windows)[-3:]


def planar(windows: Sequence[Window]) -> tuple[Window, ...]:
    return (UNIT_WINDOW,) * (2 - len(windows)) + tuple(windows)


def is_exact(precision: arguments.Precision) -> bool:
    if type(precision) is tuple:
        return lax.Precision.HIGHEST in precision
    return precision is lax.DotAlgorithmPreset.F32_F32_F32
