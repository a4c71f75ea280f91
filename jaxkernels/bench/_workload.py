"""A call to time: an operator, the shapes of its arrays, and its options."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

import jaxkernels
from jaxkernels._src import data_format, windows

Arrays = dict[str, npt.NDArray[Any]]

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "sigmoid", "tanh", "swish", "exp")


@dataclasses.dataclass(frozen=True)
class Workload:
    """`shapes` are channels-last, whatever the format of the call."""

    operator: str
    shapes: Mapping[str, tuple[int, ...]]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dtype: str = "float32"
    channels_first: bool = False

    @property
    def data_format(self) -> str:
        return "channels_first" if self.channels_first else "channels_last"

    def arrays(self) -> Arrays:
        """Seeded inputs: the same numbers in either format."""
        rng = np.random.default_rng(0)
        arrays = {}
        for name, shape in self.shapes.items():
            # Weights shrink with their fan-in, so that outputs are of the inputs' size.
            limit = {"offset": 2, "weight": 3 / math.sqrt(math.prod(shape[:-1]))}.get(name, 1)
            values = rng.uniform(-limit, limit, shape)
            if self.channels_first and name == "weight":
                values = np.moveaxis(values, (-1, -2), (0, 1))
            elif name != "bias":
                values = data_format.from_channels_last(values, self.channels_first)
            arrays[name] = np.ascontiguousarray(values, jnp.dtype(self.dtype))
        return arrays

    def forward(self) -> Callable[[Any], jax.Array]:
        """The operator, as a function of a dict of arrays."""
        operator = getattr(jaxkernels, self.operator)
        return lambda arrays: operator(**arrays, **self._keywords())

    def reference(self, arrays: Arrays) -> npt.NDArray[np.float64]:
        keywords = self._keywords()
        keywords.pop("implementation", None)
        keywords.pop("precision", None)
        operator = getattr(jaxkernels.reference, self.operator)
        result: npt.NDArray[np.float64] = operator(**arrays, **keywords)
        return result

    def operations(self, outputs: int) -> int | None:
        """Paddle-Lite's count for a convolution: two for each weight that an output reads."""
        weight = self.shapes.get("weight")
        return None if weight is None else 2 * outputs * math.prod(weight[:-1])

    def _keywords(self) -> dict[str, Any]:
        formats = {} if self.operator in ACTIVATIONS else {"data_format": self.data_format}
        return {**self.options, **formats}


def convolution(
    x: tuple[int, ...], out: int, kernel: Sequence[int], *, bias: bool = True, **options: Any
) -> Workload:
    groups = options.get("groups", 1)
    if x[-1] % groups:
        raise ValueError(f"groups={groups} must divide the {x[-1]} input channels")
    shapes = {"x": x, "weight": (*kernel, x[-1] // groups, out)}
    return Workload("conv3d", shapes | ({"bias": (out,)} if bias else {}), options)


def deformable(
    x: tuple[int, ...],
    out: int,
    kernel: Sequence[int],
    *,
    offset_groups: int = 1,
    modulated: bool = True,
    **options: Any,
) -> Workload:
    plain = convolution(x, out, kernel, **options)
    geometry = {"stride": 1, "padding": 0, "dilation": 1}
    axes = windows.slide(x[1:-1], kernel, **{k: options.get(k, v) for k, v in geometry.items()})
    pixels, samples = (x[0], *(axis.out for axis in axes)), offset_groups * math.prod(kernel)
    fields = {"offset": (*pixels, 2 * samples)} | (
        {"mask": (*pixels, samples)} if modulated else {}
    )
    return Workload("deform_conv2d", {**plain.shapes, **fields}, plain.options)


def with_gradients(forward: Callable[[Any], jax.Array]) -> Callable[[Any, jax.Array], Any]:
    """One training call: the result, and the gradient of every array for a cotangent."""

    def train(arrays: Any, cotangent: jax.Array) -> Any:
        y, pull = jax.vjp(forward, arrays)
        return y, pull(cotangent)[0]

    return train


def cotangent(shape: Sequence[int], dtype: Any) -> npt.NDArray[Any]:
    return np.random.default_rng(1).uniform(-1, 1, shape).astype(dtype)
