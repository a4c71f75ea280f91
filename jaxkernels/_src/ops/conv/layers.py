"""The native kernels of convolution, as calls that a program can hold."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkernels._src.expr.output import Output
from jaxkernels._src.expr.program import Program
from jaxkernels._src.native import kernel
from jaxkernels._src.native import target as targets
from jaxkernels._src.native.primitive import Shape
from jaxkernels._src.native.target import Target
from jaxkernels._src.ops.conv import plan as plans
from jaxkernels._src.ops.conv.native import bands, kernels
from jaxkernels._src.ops.conv.native.packing import Packing, Source, Weights
from jaxkernels._src.ops.conv.problem import Problem


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Takes an image, a weight and the epilogue's operands. Only their sizes matter, not shapes."""

    name: str
    problem: Problem
    shape: tuple[int, ...]  # of each result
    epilogue: Program
    weights: Weights = Weights.STORED
    # Packed weights fit one plan, which must not change if the process gains or loses a core.
    packed_for: Target | None = None

    @property
    def channel_axis(self) -> int:
        return 1 if self.problem.channels_first else len(self.shape) - 1

    @property
    def operations(self) -> list[str]:
        return self.epilogue.operations

    @property
    def is_packed(self) -> bool:
        return self.weights is not Weights.STORED

    def plan(self, target: Target) -> plans.Forward:
        return plans.forward(self.problem, self.packed_for or target, self.weights)

    def results(self, *arrays: Shape) -> list[Shape]:
        return [Shape(self.shape, jnp.dtype(dtype)) for dtype in self.epilogue.dtypes]

    def write(self, *refs: Any) -> None:
        x, weight, *others = refs
        output, plan = Output.of(self.epilogue, others), self.plan(kernel.target())
        kernels.convolve(self.problem, plan, x, weight, output, self.is_packed)


@dataclasses.dataclass(frozen=True)
class Separable:
    """A depthwise convolution between two 1x1 layers, of which one may be missing.

    It takes an image, and then for each layer its weight and its epilogue's operands.
    """

    name = "separable"
    parts: tuple[Convolution | None, ...]
    # Whether a plan exists depends on the number of cores, which must not change until it is used.
    target: Target = dataclasses.field(default_factory=lambda: targets.current())

    @property
    def layers(self) -> list[Convolution]:
        return [part for part in self.parts if part]

    def plan(self) -> bands.Plan | None:
        first, middle, last = (part.problem if part else None for part in self.parts)
        return bands.plan(first, middle, last, self.target) if middle else None

    def results(self, *arrays: Shape) -> list[Shape]:
        return self.layers[-1].results()

    def write(self, *refs: Any) -> None:
        x, *others = refs
        own: list[Any] = []
        for part in self.parts:
            own.append(None)
            if part:
                weight, *others = others
                count = len(others) if part is self.layers[-1] else len(part.epilogue.operands)
                output, others = Output.of(part.epilogue, others[:count]), others[count:]
                shaped = output.viewed(
                    functools.partial(
                        kernels.image, shape=part.problem.output_shape, channels_first=False
                    )
                )
                own[-1] = bands.Layer(Source(part.problem.weight, weight, part.is_packed), shaped)
        plan: Any = self.plan()
        kernel.label(plan.name)
        bands.convolve(plan, x.reshape(*self.layers[0].problem.input_shape), *own)


@dataclasses.dataclass(frozen=True)
class WeightGradient:
    """Takes an image and the cotangent of the convolution's result."""

    operations = ("weight_gradient",)
    name: str
    problem: Problem
    shape: tuple[int, ...]
    dtype: str

    def plan(self, target: Target) -> plans.Gradient:
        return plans.gradient(self.problem, target)

    def results(self, *arrays: Shape) -> list[Shape]:
        return [Shape(self.shape, jnp.dtype(self.dtype))]

    def write(self, *refs: Any) -> None:
        kernels.weight_gradient(self.problem, self.plan(kernel.target()), *refs)


@dataclasses.dataclass(frozen=True)
class Pack:
    """Takes a weight to the form in which a `Convolution` with packed weights reads it."""

    packing: Packing
    name = "pack"

    def results(self, *arrays: Shape) -> list[Shape]:
        return [Shape((self.packing.size,), np.float32)]

    def write(self, *refs: Any) -> None:
        kernels.pack(self.packing, *refs)
