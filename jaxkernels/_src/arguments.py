"""Turns arguments, as people write them, into plain Python values or a clear error."""

import contextlib
import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, ParamSpec, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

Array: TypeAlias = jax.Array | npt.NDArray[Any]
Int: TypeAlias = int | np.integer[Any]
Ints: TypeAlias = Int | Sequence[Int] | Array
Float: TypeAlias = float | np.floating[Any] | np.integer[Any] | Array
Bool: TypeAlias = bool | np.bool_ | Int
Precision: TypeAlias = jax.lax.PrecisionLike
DataFormat: TypeAlias = Literal["channels_last", "channels_first"]

MAX_RANK = 3
# Positions within an image are int32.
MAX_IMAGE_ELEMENTS = 2**31 - 1
# Tables are built on the host when tracing. At this length, that takes a few gigabytes.
MAX_TABLE_ENTRIES = 2**26
# Beyond this, a float32 position no longer tells neighbouring pixels apart.
MAX_SAMPLED_EXTENT = 2**24
# Anything longer is data that was passed in an option's place.
_MAX_OPTION_ENTRIES = 4096
_MAX_REAL = float(np.finfo(np.float32).max)

_FLOAT_TYPES = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
_INTEGER_TYPES = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
_FLOAT_NAMES = "float16, bfloat16, float32 or float64"

_T = TypeVar("_T")
_P = ParamSpec("_P")


class ShapeError(ValueError):
    """Shapes that do not fit together, as opposed to an option that is wrong by itself."""


class Names(NamedTuple):
    """What the caller calls each argument, for error messages."""

    x: str = "x"
    weight: str = "weight"
    bias: str = "bias"
    boxes: str = "boxes"
    indices: str = "indices"
    window: str = "window"
    size: str = "size"
    stride: str = "stride"
    padding: str = "padding"
    dilation: str = "dilation"
    groups: str = "groups"
    has_data_format: bool = True


# A context variable, because front ends call the public functions, whose signatures are fixed.
_NAMES: contextvars.ContextVar[Names | None] = contextvars.ContextVar("names", default=None)


def names() -> Names:
    """The names that an error message should use: a front end's if one is calling, else ours."""
    return _NAMES.get() or Names()


@contextlib.contextmanager
def known_as(**own: str) -> Iterator[None]:
    """Passes a front end's `Names` to the checks that run inside. None has a `data_format`."""
    token = _NAMES.set(names()._replace(has_data_format=False, **own))
    try:
        yield
    finally:
        _NAMES.reset(token)


def unwrapped(value: Any) -> Any:
    """The array that `value` stands for in `jax.numpy`, as an `nnx.Param` does, or else `value`."""
    convert = getattr(value, "__jax_array__", None)
    return value if convert is None else convert()


def unwrapping(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Makes a public function see each of its arguments `unwrapped`."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return function(*map(unwrapped, args), **{k: unwrapped(v) for k, v in kwargs.items()})

    return call


def array_type(name: str, value: object, *, integers: bool = False) -> np.dtype[Any]:
    """Checks that `value` is an array of a supported type, and returns the type JAX gives it."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(value).__name__}")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; use its filled()")
    if integers and value.dtype in _INTEGER_TYPES:
        dtype = jax.dtypes.canonicalize_dtype(value.dtype)
        if dtype != value.dtype and not np.array_equal(value, value.astype(dtype)):
            raise ValueError(
                f"{name} holds {value.dtype} values that do not fit {dtype}; "
                "enable jax_enable_x64 to keep them"
            )
        return np.dtype(dtype)
    if value.dtype not in _FLOAT_TYPES:
        allowed = f"an integer type of 8 to 64 bits, {_FLOAT_NAMES}" if integers else _FLOAT_NAMES
        raise TypeError(f"{name} has type {value.dtype}, but must be {allowed}")
    return np.dtype(jax.dtypes.canonicalize_dtype(value.dtype))


def index_type(name: str, value: object) -> np.dtype[Any]:
    """`array_type` of an array that must hold integers."""
    if hasattr(value, "dtype") and not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} has type {value.dtype}, but must be an integer type")
    return array_type(name, value, integers=True)


def pixel_type(name: str, value: object, *, nearest: bool) -> np.dtype[Any]:
    """`array_type` of an image to resample, which may also be bool if `nearest`.

    Filtering is done in float32, which holds integers of up to 16 bits with room for a fraction.
    """
    is_bool = isinstance(value, jax.Array | np.ndarray) and value.dtype == np.bool_
    if is_bool and not isinstance(value, np.ma.MaskedArray):
        dtype = np.dtype(np.bool_)
    else:
        dtype = array_type(name, value, integers=True)
    if not nearest and (is_bool or (dtype.kind in "iu" and dtype.itemsize > 2)):
        raise TypeError(
            f"{name} has type {cast(Array, value).dtype}, which only nearest sampling takes; "
            f"to be filtered it must be an integer type of 8 or 16 bits, {_FLOAT_NAMES}"
        )
    return dtype


def accumulation_dtype(*dtypes: npt.DTypeLike) -> np.dtype[Any]:
    """The dtype in which values of `dtypes` are summed: float64 if one of them is, else float32."""
    return np.dtype(np.float64 if any(dtype == np.float64 for dtype in dtypes) else np.float32)


def static(name: str, value: object) -> Any:
    """An option as nested lists of Python scalars, whatever container it came in."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is a traced value, but it decides the program and must be known when "
            "tracing; pass a Python value or make it a static argument of jax.jit"
        )
    too_long = f"{name} has more than {_MAX_OPTION_ENTRIES} entries, which no option may have"
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if value.size > _MAX_OPTION_ENTRIES:
            raise ValueError(too_long)
        value = value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, Sequence) and not isinstance(value, str):
        items = list(itertools.islice(value, _MAX_OPTION_ENTRIES + 1))
        if len(items) > _MAX_OPTION_ENTRIES:
            raise ValueError(too_long)
        return [static(name, item) for item in items]
    return value


def is_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def check_int32(name: str, numbers: Iterable[int]) -> None:
    for number in numbers:
        if abs(number) > MAX_IMAGE_ELEMENTS:
            raise ValueError(f"{name} must be less than 2**31 in magnitude, got {number}")


def integer(name: str, value: object, *, minimum: int | None = 1) -> int:
    number = static(name, value)
    if not is_int(number):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    check_int32(name, [number])
    return int(number)


def integers(name: str, value: object, rank: int, *, minimum: int | None = 1) -> tuple[int, ...]:
    """One int for each of `rank` axes; a bare int stands for all of them."""
    items = static(name, value)
    if is_int(items):
        items = [items] * rank
    if not isinstance(items, list) or not all(map(is_int, items)):
        raise TypeError(f"{name} must be an int or a sequence of ints, got {value!r}")
    if len(items) != rank:
        raise ValueError(f"{name}={value!r} must have {rank} entries, one for each spatial axis")
    if minimum is not None and min(items) < minimum:
        raise ValueError(f"{name} must be at least {minimum} on every axis, got {value!r}")
    check_int32(name, items)
    return tuple(items)


def extents(name: str, value: object, ndim: int) -> tuple[int, ...]:
    """A window or a size, whose length declares the rank of an `ndim`-axis input."""
    items = static(name, value)
    if is_int(items):
        example = (items,) * min(max(ndim - 2, 1), MAX_RANK)
        raise TypeError(
            f"{name}={items} must be a sequence, whose length is the number of spatial axes: "
            f"write {name}={example} if x has a batch axis, a channel axis and {len(example)} more"
        )
    if not isinstance(items, list):
        raise TypeError(f"{name} must be a sequence of ints, got {value!r}")
    if not 1 <= len(items) <= MAX_RANK:
        raise ValueError(f"{name}={value!r} must have 1 to {MAX_RANK} entries")
    return integers(name, value, len(items))


def undeclared_rank(problem: str, x: Array, spelling: Callable[[int], str]) -> TypeError:
    """The error for a call that leaves the rank open. `spelling(rank)` is the option to write."""
    kinds = {1: "signal", 2: "image", 3: "volume"}
    readings = {x.ndim - 2: "a batch of {}s", x.ndim - 1: "one {}"}
    fitting = {rank: what for rank, what in readings.items() if rank in kinds}
    hints = (
        f"{spelling(rank)} for {what.format(kinds[rank])}"
        for rank, what in (fitting or dict.fromkeys(kinds, "{}s")).items()
    )
    return TypeError(
        f"{problem}, since {names().x}'s shape, {x.shape}, does not say how many axes are spatial: "
        f"write {', or '.join(hints)}"
    )


def real(name: str, value: object) -> float:
    """A finite number that is known when tracing."""
    number = static(name, value)
    if not (is_int(number) or isinstance(number, float)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not abs(number) <= _MAX_REAL:
        raise ValueError(f"{name} must be finite in float32, got {number}")
    return float(number)


def scalar(name: str, value: Any) -> float | jax.Array:
    """A number that may be traced."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if not any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer)):
            raise TypeError(f"{name} must be a real number, got one of type {value.dtype}")
        if value.shape:
            raise ValueError(f"{name} must be a scalar, got an array of shape {value.shape}")
    elif not (is_int(value) or isinstance(value, float)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if isinstance(value, jax.Array):
        return value
    return real(name, value) if is_int(value) else float(value)


def flag(name: str, value: object) -> bool:
    """A bool; ONNX and Paddle attributes spell it 0 or 1."""
    item = static(name, value)
    if not isinstance(item, int) or item not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(item)


def choice(name: str, value: object, options: Sequence[str | None], or_else: str = "") -> Any:
    """The member of `options` that `value` spells, in any letter case."""
    item = static(name, value)
    for option in options:
        if item is option or (isinstance(item, str) and option and item.lower() == option.lower()):
            return option
    error = ValueError if isinstance(item, str) else TypeError
    allowed = ", ".join(map(repr, options)) + (or_else and f" or {or_else}")
    raise error(f"{name} must be one of {allowed}; got {value!r}")


def precision(value: Any) -> Precision:
    """`lax`'s precision argument, hashable, with `None` resolved from JAX's configuration."""
    if value is None:
        value = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if value is None or isinstance(value, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return value
    value = static("precision", value)
    algorithms = jax.lax.DotAlgorithmPreset.__members__.keys() - {"DEFAULT"}
    if isinstance(value, str) and value.upper() in algorithms:
        return jax.lax.DotAlgorithmPreset[value.upper()]
    pair = value if isinstance(value, list) else (value, value)
    try:
        left, right = (jax.lax.Precision(p.lower() if isinstance(p, str) else p) for p in pair)
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, a lax.Precision, its name ('default', 'high', 'highest') "
            f"or a pair of them; got {value!r}"
        ) from None
    return left, right


def in_data_format(data_format: object, parse: Callable[[bool], _T]) -> _T:
    """Calls `parse(channels_first)`. A shape error says when the other format would fit."""
    formats = ("channels_last", "channels_first")
    first = choice("data_format", data_format, formats) == "channels_first"
    if not names().has_data_format:
        return parse(first)
    try:
        return parse(first)
    except ShapeError as error:
        message = f"{error} (data_format={formats[first]!r})"
    try:
        parse(not first)
    except ValueError:
        raise ValueError(message) from None
    raise ValueError(f"{message}. These shapes would fit data_format={formats[not first]!r}")


def image_shape(
    name: str, x: Array, rank: int | None, channels_first: bool, why: str = ""
) -> tuple[tuple[int, ...], int]:
    """`example_shape` of an `x` that has exactly one batch axis."""
    if x.ndim - 2 not in (range(1, MAX_RANK + 1) if rank is None else (rank,)):
        raise ShapeError(
            f"{name} has shape {x.shape}, but must have a batch axis, a channel axis and "
            f"{rank or f'1 to {MAX_RANK}'} spatial axes{why}"
        )
    return example_shape(name, x, x.ndim - 2, channels_first)


def example_shape(
    name: str, x: Array, rank: int, channels_first: bool, why: str = ""
) -> tuple[tuple[int, ...], int]:
    """The spatial extents and the channel count of `x`; `why` says what declared the rank."""
    if x.ndim <= rank:
        raise ShapeError(
            f"{name} has shape {x.shape}, but after any batch axes must have a channel axis and "
            f"{rank} spatial axes{why}"
        )
    example = x.shape[-rank - 1 :]
    if any(map(jax.export.is_symbolic_dim, example)):
        raise TypeError(f"{name} has shape {x.shape}, but only its batch size may be symbolic")
    spatial, channels = (example[1:], example[0]) if channels_first else (example[:-1], example[-1])
    if min(spatial) < 1:
        raise ShapeError(f"{name} has shape {x.shape}, but spatial extents must be at least 1")
    check_image_size(name, spatial, channels)
    return spatial, channels


def check_image_size(name: str, spatial: Sequence[int], channels: int) -> None:
    if math.prod(spatial) * max(channels, 1) > MAX_IMAGE_ELEMENTS:
        raise ValueError(
            f"{name} has extents {tuple(spatial)} and {channels} channels, but one image may "
            "hold at most 2**31 - 1 elements"
        )


def check_table(what: str, size: int, out: int, slots: int = 1) -> None:
    """Limits the table of one axis: `slots` entries for each output, and a row for each input."""
    if (entries := max(size, out * slots)) > MAX_TABLE_ENTRIES:
        raise ValueError(
            f"{what} needs a table of {entries} entries to take an axis from {size} to {out}, "
            "but a table may hold at most 2**26"
        )


def check_sampled(name: str, spatial: Sequence[int]) -> None:
    if max(spatial) > MAX_SAMPLED_EXTENT:
        raise ValueError(
            f"{name} has extents {tuple(spatial)}, but an axis that is sampled at float "
            "coordinates may be at most 2**24 long"
        )
