"""The native kernels of convolution, as calls that a program can hold."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkernels._src.epilogue.native import Output
from jaxkernels._src.epilogue.program import Program
from jaxkernels._src.native import kernel
from jaxkernels._src.native.primitive import Shape
from jaxkernels._src.native.target import Target
from jaxkernels._src.ops.conv import plan as plans
from jaxkernels._src.ops.conv.native import kernels
from jaxkernels._src.ops.conv.native.packing import Packing, Weights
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

    def plan(self, target: Target) -> plans.Forward:
        return plans.forward(self.problem, self.packed_for or target, self.weights)

    def results(self, *arrays: Shape) -> list[Shape]:
        return [Shape(self.shape, jnp.dtype(dtype)) for dtype in self.epilogue.dtypes]

    def write(self, *refs: Any) -> None:
        x, weight, *others = refs
        output, plan = Output.of(self.epilogue, others), self.plan(kernel.target())
        kernels.convolve(self.problem, plan, x, weight, output, self.weights is not Weights.STORED)


@dataclasses.dataclass(frozen=True)
class WeightGradient:
    """Takes an image and the cotangent of the convolution's result."""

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
