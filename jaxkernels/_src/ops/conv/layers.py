"""The native kernels of convolution, as calls that a program can hold."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkernels._src import matmul
from jaxkernels._src.expr.expression import Expression
from jaxkernels._src.expr.input import Input
from jaxkernels._src.expr.layer import Layer
from jaxkernels._src.expr.output import Output
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import kernel
from jaxkernels._src.native import target as targets
from jaxkernels._src.native.primitive import Description, Shape
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.target import Target
from jaxkernels._src.ops.conv import plan as plans
from jaxkernels._src.ops.conv.native import bands, kernels, regions
from jaxkernels._src.ops.conv.native.packing import Packing, Source, Weights
from jaxkernels._src.ops.conv.problem import Problem


def _description(problem: Problem, plan: Any, is_packed: bool, order: Sequence[int]) -> Description:
    """`order` has the places of the image, the weight and the sums among the arrays."""
    _, inputs, groups, outputs = problem.weight.shape
    weight = *(window.kernel for window in problem.windows), inputs, groups * outputs
    arrays = problem.input_shape, weight, problem.output_shape
    first, second, result = ("x".join(map(str, arrays[i])) for i in order)
    padding = sorted({f"{w.boundary} padding" for w in problem.windows if w.boundary != "zeros"})
    return Description(
        f"{first}, {second} -> {result}",
        plan.name + ", packed" * is_packed,
        tuple(padding),
        dtype=plans.dot(plan).inputs,
        products=regions.pairs(problem) * inputs * groups * outputs,
    )


@dataclasses.dataclass(frozen=True)
class Convolution:
    """The core of a layer, which takes a weight."""

    problem: Problem
    shape: tuple[int, ...]
    weights: Weights = Weights.STORED
    # Packed weights fit one plan, which must not change if the process gains or loses a core.
    packed_for: Target | None = None

    @property
    def channel_axis(self) -> int:
        return 1 if self.problem.channels_first else len(self.shape) - 1

    @property
    def is_packed(self) -> bool:
        return self.weights is not Weights.STORED

    @property
    def plan(self) -> plans.Forward:
        return plans.forward(self.problem, self.packed_for or targets.current(), self.weights)

    @property
    def uses(self) -> int:
        """How often a weight is multiplied."""
        return regions.pairs(self.problem)

    @property
    def packing(self) -> Packing | None:
        return plans.packing(self.problem, self.plan)

    def input_rows(self, prologue: Expression) -> tuple[View, int] | None:
        plan, shape = self.plan, self.problem.input_shape
        gains = isinstance(plan, matmul.Plan) and matmul.gains_from_staging(plan)
        return (View.whole(shape), shape[-1]) if gains else None

    def describe(self) -> Description:
        return _description(self.problem, self.plan, self.is_packed, (0, 1, 2))

    def write(self, x: Input, others: Sequence[Ref], output: Output) -> None:
        kernels.convolve(self.problem, self.plan, x, others[0], output, self.is_packed)


def convolution(name: str, problem: Problem, shape: Sequence[int], dtype: object) -> Layer:
    return Layer(name, Convolution(problem, tuple(shape)), Expression.storing(dtype))


@dataclasses.dataclass(frozen=True)
class Separable:
    """A depthwise convolution between two 1x1 layers, of which one may be missing.

    It takes an image, and then for each layer its weight and its epilogue's operands.
    """

    name = "separable"
    parts: tuple[Any, ...]
    # Whether a plan exists depends on the number of cores, which must not change until it is used.
    target: Target = dataclasses.field(default_factory=lambda: targets.current())

    @property
    def layers(self) -> list[Any]:
        return [part for part in self.parts if part]

    @property
    def plan(self) -> bands.Plan | None:
        first, middle, last = (part.core.problem if part else None for part in self.parts)
        return bands.plan(first, middle, last, self.target) if middle else None

    def describe(self) -> Description:
        parts = [layer.describe() for layer in self.layers]
        shapes = f"{parts[0].shapes.partition(', ')[0]} -> {parts[-1].shapes.partition(' -> ')[2]}"
        return Description(shapes, "bands", products=sum(part.products for part in parts))

    def results(self, *arrays: Shape) -> Any:
        return self.layers[-1].results()

    def write(self, *refs: Any) -> None:
        x, *others = refs

        def take(layer: Any) -> bands.Part:
            """Removes the arrays of `layer` from `others`. The last layer has the results too."""
            problem, weight = layer.core.problem, others.pop(0)
            count = len(others) if layer is self.layers[-1] else len(layer.epilogue.operands)
            output = Output.of(layer.epilogue, [others.pop(0) for _ in range(count)])
            source = Source(problem.weight, weight, layer.core.is_packed)
            return bands.Part(source, output.viewed(lambda y: y.reshape(*problem.output_shape)))

        plan: Any = self.plan
        kernel.label(plan.name)
        parts = (part and take(part) for part in self.parts)
        bands.convolve(plan, x.reshape(*self.layers[0].core.problem.input_shape), *parts)


@dataclasses.dataclass(frozen=True)
class WeightGradient:
    """Takes an image and the cotangent of the convolution's result."""

    gives_weights = True
    name: str
    problem: Problem
    shape: tuple[int, ...]
    dtype: str

    @property
    def plan(self) -> plans.Gradient:
        return plans.gradient(self.problem, targets.current())

    def describe(self) -> Description:
        return _description(self.problem, self.plan, False, (0, 2, 1))

    def results(self, *arrays: Shape) -> list[Shape]:
        return [Shape(self.shape, jnp.dtype(self.dtype))]

    def write(self, *refs: Any) -> None:
        kernels.weight_gradient(self.problem, self.plan, *refs)


def weight_gradient(
    name: str, problem: Problem, shape: Sequence[int], dtype: object
) -> WeightGradient:
    return WeightGradient(f"{name} weight gradient", problem, tuple(shape), str(dtype))


@dataclasses.dataclass(frozen=True)
class Pack:
    """Takes a weight to the form in which a `Convolution` with packed weights reads it."""

    packing: Packing
    name = "pack"
    gives_weights = True

    def describe(self) -> Description:
        return Description()

    def results(self, *arrays: Shape) -> list[Shape]:
        return [Shape((self.packing.size,), np.float32)]

    def write(self, *refs: Any) -> None:
        kernels.pack(self.packing, *refs)


def problem_of(kernel: object) -> Problem | None:
    """That of a convolution's layer, or of its weight's gradient."""
    own = kernel.core if isinstance(kernel, Layer) else kernel
    return own.problem if isinstance(own, Convolution | WeightGradient) else None


def with_problem(kernel: Any, problem: Problem) -> Any:
    if isinstance(kernel, Layer):
        return dataclasses.replace(kernel, core=with_problem(kernel.core, problem))
    return dataclasses.replace(kernel, problem=problem)
