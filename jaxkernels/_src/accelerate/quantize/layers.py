"""A convolution or a matrix product with a fixed weight, and the norm and bias that follow it."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Set
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.accelerate.quantize import channels
from jaxkernels._src.accelerate.quantize.channels import Channels
from jaxkernels._src.graph import editing
from jaxkernels._src.graph.equations import Atom, kind, type_of
from jaxkernels._src.graph.indexed import Graph

Numbers: TypeAlias = np.ndarray[Any, Any]

PRODUCTS = "conv_general_dilated", "dot_general"
# Narrower groups fill too little of the integer instructions.
_NARROWEST_GROUP = 16
# With fewer multiplications, rounding the input costs what the integers save.
_FEWEST_PRODUCTS = 1 << 16


@dataclasses.dataclass(eq=False)
class LinearLayer:
    """`result` is `gain * moves(eqn) + bias`, for each output channel."""

    eqn: JaxprEqn
    # Which operand is the weight, and its axes: the outputs', the inputs', and then the taps'.
    side: int
    order: tuple[int, ...]
    # Groups, a group's outputs, a group's inputs, and taps.
    shape: tuple[int, int, int, int]
    inputs: Channels
    outputs: Channels
    # Why it stays in floating point whatever the samples, if it does.
    refusal: str | None
    # Tells it from the others, and is the same in the traces for all shapes.
    key: Hashable = None
    weight: Numbers = dataclasses.field(init=False)
    gain: Numbers = dataclasses.field(init=False)
    bias: Numbers = dataclasses.field(init=False)
    moves: list[JaxprEqn] = dataclasses.field(init=False)
    result: Var = dataclasses.field(init=False)
    result_channels: Channels = dataclasses.field(init=False)

    @property
    def x(self) -> Any:
        return self.eqn.invars[1 - self.side]

    @property
    def spacing(self) -> int:
        """One in so many taps meets the image. The others meet a transposed layer's zeros."""
        return math.prod(self.eqn.params.get("lhs_dilation", ()))

    @property
    def reads_zeros(self) -> bool:
        return self.spacing > 1 or any(max(p) > 0 for p in self.eqn.params.get("padding", ()))

    def matrix(self) -> Numbers:
        """The weight in `shape`."""
        return self.weight.transpose(self.order).astype(np.float32, order="C").reshape(self.shape)

    def as_weight(self, matrix: Numbers) -> Numbers:
        shaped = matrix.reshape([self.weight.shape[axis] for axis in self.order])
        return np.ascontiguousarray(shaped.transpose(np.argsort(self.order)))

    def response(self, matrix: Numbers, x: Numbers) -> Numbers:
        """What the layer would give, with this `matrix`, for an image that is `x` everywhere."""
        return np.ravel(np.einsum("goc,gc->go", matrix.sum(-1), x.reshape(len(matrix), -1)))

    def apply(self, x: Any, weight: Any, **changed: Any) -> Any:
        operands = (x, weight) if self.side else (weight, x)
        return self.eqn.primitive.bind(*operands, **self.eqn.params | changed)

    def followers(self, graph: Graph, varying: Set[Var]) -> list[tuple[JaxprEqn, Atom | None]]:
        """The moves and the arithmetic that alone read the layer, each with its fixed operand."""
        found: list[tuple[JaxprEqn, Atom | None]] = []
        last = self.eqn.outvars[0]
        while eqn := graph.only_user(last):
            others = [atom for atom in eqn.invars if atom is not last]
            is_affine = kind(eqn) in ("add", "mul") or (
                kind(eqn) in ("sub", "div") and eqn.invars[0] is last
            )
            is_fixed = varying.isdisjoint(editing.variables(others))
            if is_affine and is_fixed and type_of(eqn.outvars[0]).shape == type_of(last).shape:
                found.append((eqn, others[0]))
            elif channels.is_move(eqn):
                found.append((eqn, None))
            else:
                break
            last = eqn.outvars[0]
        return found

    def fold(self, graph: Graph, varying: Set[Var], value: Callable[[Atom], Numbers]) -> None:
        """Fills in all that follows from the weights. `value` does not repeat what is broadcast."""
        weight = self.eqn.invars[self.side]
        self.weight = np.broadcast_to(value(weight), type_of(weight).shape)
        self.gain, self.bias = np.ones(self.outputs.size), np.zeros(self.outputs.size)
        self.result, self.result_channels, self.moves = self.eqn.outvars[0], self.outputs, []
        own, moves = self.outputs, []
        for eqn, operand in self.followers(graph, varying):
            if operand is None:
                if (moved := channels.of_result(eqn, own)) is None:
                    return
                own = moved
                moves.append(eqn)
            else:
                given = value(operand).astype(np.float64)
                with np.errstate(divide="ignore"):
                    given = 1 / given if kind(eqn) == "div" else given
                if np.broadcast(given, own).shape != own.shape or not np.isfinite(given).all():
                    return
                vector = np.empty(own.size)
                vector[own] = given
                if kind(eqn) in ("mul", "div"):
                    self.gain, self.bias = self.gain * vector, self.bias * vector
                else:
                    self.bias = self.bias + (-vector if kind(eqn) == "sub" else vector)
            self.result, self.result_channels, self.moves = eqn.outvars[0], own, [*moves]


def match(eqn: JaxprEqn, varying: Set[Var]) -> LinearLayer | str:
    """For one of `PRODUCTS`. A string says why it stays in floating point."""
    types = [*map(type_of, (*eqn.invars, *eqn.outvars))]
    is_varying = [isinstance(atom, Var) and atom in varying for atom in eqn.invars]
    if not kind(eqn):
        return "it has a parameter that is new to jaxkernels"
    if not all(jnp.issubdtype(own.dtype, jnp.floating) and own.size for own in types):
        return "its arrays are empty or complex"
    if all(is_varying):
        return "neither operand is a weight"
    side = is_varying.index(False)
    x, weight, result = types[1 - side].shape, types[side].shape, types[2].shape
    if kind(eqn) == "dot_general":
        summed, batch = eqn.params["dimension_numbers"]
        if batch[0]:
            return "its weight has a batch axis"
        free = [axis for axis in range(len(weight)) if axis not in summed[side]]
        first = len(result) - len(free) if side else 0
        inputs = channels.along(x, summed[1 - side])
        outputs = channels.along(result, range(first, first + len(free)))
        order, groups = (*free, *summed[side]), 1
    else:
        numbers, groups = eqn.params["dimension_numbers"], eqn.params["feature_group_count"]
        if not side or eqn.params["batch_group_count"] > 1:
            return "it is the gradient of a convolution's weight"
        inputs = channels.along(x, numbers.lhs_spec[1:2])
        outputs = channels.along(result, numbers.out_spec[1:2])
        order = numbers.rhs_spec
    terms, width, refusal = math.prod(weight) // outputs.size, inputs.size // groups, None
    if groups > 1 and width < _NARROWEST_GROUP:
        refusal = "it is depthwise" if width == 1 else "its groups are narrow"
    elif terms * 255 * 127 >= 1 << 31:
        refusal = "its sums could overflow 32 bits"
    shape = groups, outputs.size // groups, width, terms // width
    return LinearLayer(eqn, side, tuple(order), shape, inputs, outputs, refusal)


def is_tiny(layer: LinearLayer, images: int) -> bool:
    """In a batch of so many `images`, a layer with one row for each counts as with one in all."""
    rows = type_of(layer.eqn.outvars[0]).size // layer.outputs.size
    return bool(layer.weight.size * (rows if rows > images else 1) < _FEWEST_PRODUCTS)
