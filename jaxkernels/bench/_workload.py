"""A call to time: an operator, the shapes of its arrays, and its options."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

import jaxkernels
from jaxkernels._src import data_format, windows

Arrays = dict[str, npt.NDArray[Any]]

ACTIVATIONS = ("relu", "relu6", "leaky_relu", "sigmoid", "tanh", "swish", "exp")
BOX_OPERATORS = ("box_iou", "nms", "paste_masks")
_GRIDS = ("affine_grid", "perspective_grid")
_WITHOUT_FORMAT = (*ACTIVATIONS, *BOX_OPERATORS, *_GRIDS, "deformable_attention")
# The arrays that make up `features`, and their scales.
_LEVELS = {f"level{i}": 1 / 2**i for i in range(2, 6)}
# The arguments and results whose channel axis moves with the data format.
IMAGES = ("x", "offset", "mask", "indices", "y", *_LEVELS)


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

    def types(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes and dtypes of `arrays()`, without allocating them."""
        return {
            name: jax.ShapeDtypeStruct(
                self._in_format(name, np.broadcast_to(0, shape)).shape,
                self._dtype(name),
            )
            for name, shape in self.shapes.items()
        }

    def arrays(self) -> Arrays:
        """Seeded inputs: the same numbers in either format."""
        rng, types = np.random.default_rng(0), self.types()
        return {
            name: np.ascontiguousarray(
                self._in_format(name, self._draw(rng, name, shape)), types[name].dtype
            )
            for name, shape in self.shapes.items()
        }

    def _dtype(self, name: str) -> str:
        if "indices" in name:
            return "int32"
        is_float32 = name == "boxes" or (name == "grid" and self.dtype == "uint8")
        return "float32" if is_float32 else self.dtype

    def _in_format(self, name: str, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
        return to_channels_first(name, array) if self.channels_first else array

    def _draw(self, rng: np.random.Generator, name: str, shape: tuple[int, ...]) -> Any:
        if name == "indices":
            # One element of each 2 x 2 block, as a max pool would pick.
            corner = [
                2 * i + rng.integers(2, size=shape) for i in np.indices(shape, sparse=True)[1:-1]
            ]
            return np.ravel_multi_index(corner, self.options["size"])
        if name == "x" and self.dtype == "uint8":
            return rng.integers(256, size=shape)
        if name == "batch_indices":
            return np.sort(rng.integers(next(iter(self.shapes.values()))[0], size=shape))
        if name in ("boxes", "a", "b"):
            extents = np.array(self._image_size()[::-1])
            sides = rng.uniform(0.05, 0.5, (*shape[:-1], 2)) * extents
            low = rng.uniform(0, extents - sides)
            return np.concatenate([low, low + sides], axis=-1)
        if name == "matrix":
            return np.eye(3) + rng.uniform(-0.2, 0.2, shape)
        if name == "grid":
            # The identity, disturbed by a few pixels, as in optical flow.
            axes = np.meshgrid(*(np.linspace(-1, 1, n) for n in shape[1:-1]), indexing="ij")
            return np.stack(axes[::-1], -1) + rng.uniform(-0.05, 0.05, shape)
        if name in ("locations", "weights"):
            return rng.uniform(0, 1, shape)
        # Weights shrink with their fan-in, so that outputs are of the inputs' size.
        limit = {"offset": 2, "weight": 3 / math.sqrt(math.prod(shape[:-1]))}.get(name, 1)
        return rng.uniform(-limit, limit, shape)

    def _image_size(self) -> Sequence[float]:
        """The height and the width within which boxes lie."""
        for name, scale in {"x": 1, **_LEVELS}.items():
            if name in self.shapes:
                return [extent / scale for extent in self.shapes[name][1:3]]
        size: Sequence[float] = self.options.get("size", (1, 1))
        return size

    def forward(self) -> Callable[[Any], Any]:
        """The operator, as a function of a dict of arrays."""
        operator = getattr(jaxkernels, self.operator)
        return lambda arrays: operator(**_with_features(arrays), **self._keywords())

    def reference(self, arrays: Arrays) -> Any:
        keywords = self._keywords()
        keywords.pop("implementation", None)
        keywords.pop("precision", None)
        operator = getattr(jaxkernels.reference, self.operator)
        return operator(**_with_features(arrays), **keywords)

    def operations(self, outputs: int) -> int | None:
        """Paddle-Lite's count for a convolution: two for each weight that an output reads."""
        if "weight" not in self.shapes:
            return None
        users = math.prod(self.shapes["x"]) if "transpose" in self.operator else outputs
        return 2 * users * math.prod(self.shapes["weight"][:-1])

    def _keywords(self) -> dict[str, Any]:
        formats = {} if self.operator in _WITHOUT_FORMAT else {"data_format": self.data_format}
        return {**self.options, **formats}


def _with_features(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The operator's arguments, with a pyramid's levels gathered into `features`."""
    others = {name: array for name, array in arrays.items() if name not in _LEVELS}
    features = [arrays[name] for name in _LEVELS if name in arrays]
    return others | ({"features": features} if features else {})


def to_channels_first(name: str, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    if name == "weight":
        return np.moveaxis(array, (-1, -2), (0, 1))
    return data_format.from_channels_last(array, name in IMAGES)


def convolution(
    x: tuple[int, ...],
    out: int,
    kernel: Sequence[int],
    *,
    bias: bool = True,
    transposed: bool = False,
    **options: Any,
) -> Workload:
    groups = options.get("groups", 1)
    if x[-1] % groups or out % groups:
        raise ValueError(f"groups={groups} must divide the {x[-1]} input and {out} output channels")
    channels = (out // groups, x[-1]) if transposed else (x[-1] // groups, out)
    shapes = {"x": x, "weight": (*kernel, *channels)} | ({"bias": (out,)} if bias else {})
    return Workload(f"conv{'_transpose' * transposed}{len(kernel)}d", shapes, options)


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
    fields = {"offset": (*pixels, len(kernel) * samples)} | (
        {"mask": (*pixels, samples)} if modulated else {}
    )
    return Workload(f"deform_{plain.operator}", {**plain.shapes, **fields}, plain.options)


def attention(batch: int, side: Sequence[int], channels: int, queries: int | None) -> Workload:
    """As in Deformable DETR: 8 heads, and 4 points on each of 4 levels that halve from `side`."""
    heads, levels, points = 8, 4, 4
    if channels % heads:
        raise ValueError(f"the {heads} heads must divide the {channels} channels")
    pyramid = tuple(tuple(-(-n // 2**level) for n in side) for level in range(levels))
    pixels = sum(map(math.prod, pyramid))
    samples = (batch, queries or pixels, heads, levels, points)
    shapes = {
        "value": (batch, pixels, heads, channels // heads),
        "locations": (*samples, 2),
        "weights": samples,
    }
    return Workload("deformable_attention", shapes, {"spatial_shapes": pyramid})


def pyramid(finest: tuple[int, ...], boxes: int, **options: Any) -> Workload:
    """Mask R-CNN's pyramid: four levels that halve from `finest`, a quarter of the image's size."""
    batch, *side, channels = finest
    shapes = {
        name: (batch, *(math.ceil(4 * scale * n) for n in side), channels)
        for name, scale in _LEVELS.items()
    }
    shapes |= {"boxes": (boxes, 4), "batch_indices": (boxes,)}
    options["spatial_scales"] = tuple(_LEVELS.values())
    return Workload("multiscale_roi_align", shapes, options)


def floats(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that get a gradient. Boxes get none in other libraries, so none is timed."""
    return {k: v for k, v in arrays.items() if "indices" not in k and k != "boxes"}


def with_gradients(forward: Callable[[Any], Any]) -> Callable[[Any, jax.Array], Any]:
    """One training call: the result, and the gradients for a cotangent of its first array."""

    def train(arrays: Any, cotangent: jax.Array) -> Any:
        def values(differentiated: Any) -> Any:
            result = forward(arrays | differentiated)
            return jax.tree.leaves(result)[0], result

        _, pull, result = jax.vjp(values, floats(arrays), has_aux=True)
        return result, pull(cotangent)[0]

    return train


def cotangent(shape: Sequence[int], dtype: Any) -> npt.NDArray[Any]:
    return np.random.default_rng(1).uniform(-1, 1, shape).astype(dtype)
