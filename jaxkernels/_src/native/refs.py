"""Arrays in memory.

Every float type loads as float32, and is rounded to nearest when stored. An integer that is stored
keeps its low bits. Booleans load and store as the results of comparisons.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkernels._src.native import ir, target, values
from jaxkernels._src.native.control import finish
from jaxkernels._src.native.ir import F16, F32, I1, I8, I16, I32, I64, POINTER, VOID, shaped
from jaxkernels._src.native.values import Index, Value, compute, constant, where

_STORED_AS = {
    np.dtype(dtype): stored
    for dtype, stored in [
        (np.float32, F32),
        (np.float16, F16),
        (jnp.bfloat16, I16),
        (np.bool_, I8),
        (np.uint8, I8),
        (np.int8, I8),
        (np.int16, I16),
        (np.int32, I32),
        (np.int64, I64),
    ]
}
CACHE_LINE = 64
OUT_OF_BOUNDS = 1  # What a task of a checked kernel returns instead of 0.


def moved(pointer: Value, offset: Index, element: str = I8) -> Value:
    """`pointer` plus so many elements. A vector of offsets gives a vector of pointers."""
    if isinstance(offset, int) and not offset:
        return pointer
    offset = values.index(offset)
    return compute(f"getelementptr {element}, {pointer}, {offset}", POINTER, offset.width)


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclasses.dataclass(eq=False, slots=True)
class Ref:
    """A view with a static shape and strides. Indexing drops leading axes, and reads nothing."""

    # The view starts a constant number of elements after `base`. That constant is added last, so
    # it becomes the displacement of an instruction, and neighbours share one address register.
    base: Value
    displacement: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # In a checked build, the address at which the whole array begins, and its bytes.
    bounds: tuple[Index, ...]

    @classmethod
    def to(cls, pointer: Value, shape: Sequence[int], dtype: Any, *, checked: bool) -> "Ref":
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        bounds = (pointer.cast("ptrtoint", I64), size) if checked else ()
        return cls(pointer, 0, dtype, tuple(shape), _row_major(shape), bounds)

    @property
    def pointer(self) -> Value:
        return moved(self.base, self.displacement, _STORED_AS[self.dtype])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, _row_major(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in axes)

    def view(self, shape: Sequence[int], strides: Sequence[Any]) -> "Ref":
        return Ref(
            self.base, self.displacement, self.dtype, tuple(shape), tuple(strides), self.bounds
        )

    def reshape(self, *shape: int) -> "Ref":
        assert self.is_contiguous, "only a contiguous view can be reshaped"
        shape = tuple(self.size // -math.prod(shape) if size < 0 else size for size in shape)
        return self.view(shape, _row_major(shape))

    def transpose(self, *axes: int) -> "Ref":
        return self.view([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def shift(self, elements: Index) -> "Ref":
        """The same view, `elements` further on in memory."""
        base, displacement = self.base, self.displacement
        if isinstance(elements, Value):
            base = moved(base, elements, _STORED_AS[self.dtype])
        else:
            displacement += int(elements)
        return Ref(base, displacement, self.dtype, self.shape, self.strides, self.bounds)

    def __getitem__(self, at: Index | slice | tuple[Index | slice, ...]) -> "Ref":
        """As in NumPy, without steps. A slice whose start is not a constant keeps the axis's size.

        `ref[i:][1]` is cheaper than `ref[i + 1]`, since it shares its address with `ref[i:][0]`.
        """
        at = at if isinstance(at, tuple) else (at,)
        assert len(at) <= len(self.shape), f"too many indices for {self.shape}"
        ref, fixed, kept = self, 0, []
        for i, size, stride in itertools.zip_longest(at, self.shape, self.strides):
            if i is None or isinstance(i, slice):
                part = i or slice(None)
                i = 0 if part.start is None else part.start
                kept.append((size if isinstance(i, Value) else len(range(size)[part]), stride))
            if isinstance(i, Value):
                ref = ref.shift(i if stride == 1 else i * stride)
            else:
                fixed += i * stride
        return ref.view([size for size, _ in kept], [stride for _, stride in kept]).shift(fixed)

    def otherwise(self, condition: Value, other: "Ref") -> "Ref":
        """This view where `condition` holds, and else the same view at `other`. No branch."""
        assert self.dtype == other.dtype
        bounds = [where(condition, a, b) for a, b in zip(self.bounds, other.bounds, strict=True)]
        pointer = where(condition, self.pointer, other.pointer)
        return Ref(pointer, 0, self.dtype, self.shape, self.strides, tuple(bounds))

    def reinterpreted(self, dtype: Any) -> "Ref":
        """The same place as one of another type, without a shape."""
        if self.dtype == dtype:
            return self.view((), ())
        rest = self.displacement % max(np.dtype(dtype).itemsize // self.dtype.itemsize, 1)
        displacement = self.displacement * self.dtype.itemsize // np.dtype(dtype).itemsize
        base = moved(self.base, rest, _STORED_AS[self.dtype])
        return Ref(base, displacement, np.dtype(dtype), (), (), self.bounds)

    def load(self, width: int = 1) -> Value:
        """The `width` elements that follow each other in memory from here."""
        return self._widened(self.load_stored(width))

    def load_stored(self, width: int) -> Value:
        """As `load`, with the elements as narrow as they are in memory."""
        self._check(width)
        stored = _STORED_AS[self.dtype]
        load = f"load {shaped(stored, width)}, {self.pointer}, align 1"
        return Value(ir.current().run(load), stored, width)

    def gather(self, offsets: Value) -> Value:
        """The elements at a vector of `offsets` from here."""
        width, stored = offsets.width, _STORED_AS[self.dtype]
        if width == 1:
            return self.gather(offsets.broadcast(2))[0]
        for lane in range(width) if self.bounds else ():
            self.shift(offsets[lane])._check(1)
        suffix = {F16: "f16", F32: "f32"}.get(stored, stored)
        name, kind = f"llvm.masked.gather.v{width}{suffix}.v{width}p0", shaped(stored, width)
        pointers, mask = moved(self.pointer, offsets, stored), constant(I1, 1, width)
        ir.current().module.declare(name, kind, [pointers.type, mask.type, kind])
        aligned = f"{pointers.type} align {self.dtype.itemsize} {pointers.name}"
        raw = ir.current().run(f"call {kind} @{name}({aligned}, {mask}, {kind} zeroinitializer)")
        return self._widened(Value(raw, stored, width))

    def _widened(self, raw: Value) -> Value:
        if self.dtype == jnp.bfloat16:
            return _from_bfloat16(raw)
        if self.dtype == np.float16:
            return raw.cast("fpext", F32)
        if self.dtype == np.bool_:
            return ~raw.equals(0)
        wide = I64 if raw.width == 1 else I32
        if raw.element in (F32, I64, wide):
            return raw
        return raw.cast("zext" if self.dtype.kind == "u" else "sext", wide)

    def store(self, value: Index) -> None:
        value = as_stored(values.index(value), self.dtype)
        self._check(value.width)
        ir.current().append(f"store {value}, {self.pointer}, align 1")

    def add(self, value: Value) -> None:
        self.store(self.load(value.width) + value)

    def prefetch(self, elements: int = 1, *, level: int = 1) -> None:
        """Asks for the lines from here in a `level` of cache. They may lie anywhere."""
        options = [constant(I32, number) for number in (0, 4 - level, 1)]
        for start in range(0, elements, CACHE_LINE // self.dtype.itemsize):
            values.call("llvm.prefetch.p0", VOID, self.shift(start).pointer, *options)

    def _check(self, width: int) -> None:
        if self.bounds:
            start, size = self.bounds
            room = values.maximum(size - (width * self.dtype.itemsize - 1), 0)
            inside = values.within(self.pointer.cast("ptrtoint", I64) - start, room)
            finish(OUT_OF_BOUNDS, only_if=~inside)


def as_stored(value: Value, dtype: Any) -> Value:
    """What storing `value` as `dtype` would write. A float becomes an integer only if it is one."""
    stored = _STORED_AS[dtype]
    if dtype == jnp.bfloat16:
        return _bfloat16_bits(value.to_float())
    if dtype.kind == "f":
        value = value.to_float()
    elif value.is_float:
        value = value.cast("fptosi", I32)
    if value.element == stored:
        return value
    is_wider = value.element == I1 or ir.BITS[value.element] < ir.BITS[stored]
    return value.cast("fptrunc" if value.is_float else "zext" if is_wider else "trunc", stored)


def rounded(value: Value, dtype: Any) -> Value:
    """What storing a 32-bit `value` as `dtype` and loading it again would give."""
    if dtype.kind in "iu" and dtype.itemsize < 4:
        narrow = value.cast("trunc", _STORED_AS[dtype])
        return narrow.cast("zext" if dtype.kind == "u" else "sext", I32)
    if dtype == jnp.bfloat16:
        return _from_bfloat16(_bfloat16_bits(value))
    return value.cast("fptrunc", F16).cast("fpext", F32) if dtype == np.float16 else value


def _from_bfloat16(bits: Value) -> Value:
    value = (bits.cast("zext", I32) << 16).cast("bitcast", F32)
    # Storing it then need not round again.
    ir.current().known[f"bfloat16 {value}"] = bits.name
    return value


def _bfloat16_bits(value: Value) -> Value:
    """Rounds to nearest even. Without an instruction for that, LLVM would call a library."""
    if known := ir.current().known.get(f"bfloat16 {value}"):
        return Value(known, I16, value.width)
    if value.width % 8 == 0 and target.features().get("avx512bf16"):
        return value.cast("fptrunc", "bfloat").cast("bitcast", I16)
    bits = value.cast("bitcast", I32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(value.equals(value), rounded, 0x7FC0).cast("trunc", I16)
