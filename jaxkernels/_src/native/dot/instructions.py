"""The instructions that multiply and add, as a table.

Each lane of such an instruction takes one 32-bit *word* from both sides: a float32, two bfloat16
values or four bytes, which are neighbours along the summed axis. So a kernel that counts its input
channels in words is the same for every row of the table. In a register or in scratch, a word has
the type float32 whatever it holds.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax

from jaxkernels._src.graph import meshes
from jaxkernels._src.native import choice, refs, target, values
from jaxkernels._src.native.control import ceil_div
from jaxkernels._src.native.ir import F32, I8, I16, I32
from jaxkernels._src.native.target import Target
from jaxkernels._src.native.values import Value

_TOP_BITS = 0x80808080 - (1 << 32)


def depth_of(dtype: npt.DTypeLike) -> int:
    """The values in a word."""
    return 4 // np.dtype(dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Dot:
    # The types in which the instruction reads its inputs and its weights, and that of its sums.
    inputs: str
    weights: str
    sums: str
    # How many times as fast as float32 it multiplies.
    rate: float = 1
    # The processor's extension, and its intrinsic for vectors of so many lanes.
    extension: str = ""
    intrinsics: tuple[tuple[int, str], ...] = ()
    # Whether the instruction takes bytes of the other signedness than `inputs`. It then gets each
    # with its top bit flipped, which moves it by 128, and `Sums` takes that out again.
    is_shifted: bool = False

    @property
    def depth(self) -> int:
        return depth_of(self.inputs)

    @property
    def sum_element(self) -> str:
        return F32 if self.sums == "float32" else I32

    def words(self, count: int) -> int:
        return ceil_div(count, self.depth)

    def multiply_add(self, sums: Value, inputs: Value, weights: Value) -> Value:
        if self.depth == 1:
            return values.fma(inputs, weights, sums)
        if self.is_shifted:
            inputs = (inputs.reinterpreted(I32) ^ _TOP_BITS).reinterpreted(F32)
        lanes, name = next((own for own in self.intrinsics if own[0] >= sums.width), (0, ""))
        if not (lanes and target.features().get(self.extension)):
            return self._portable(sums, inputs, weights)
        element = {"bfloat16": "bfloat", "int16": I16}.get(self.inputs, I8)
        a, b = (word.padded(lanes).reinterpreted(element) for word in (inputs, weights))
        if element == I16:
            return sums + values.call(f"llvm.{name}", I32, a, b, width=lanes)[: sums.width]
        whole = values.call(f"llvm.{name}", sums.element, sums.padded(lanes), a, b, width=lanes)
        return whole[: sums.width]

    def _portable(self, sums: Value, inputs: Value, weights: Value) -> Value:
        """The same on any processor, so that every row of the table can be tested on it."""
        other_sign = {"int8": "uint8", "uint8": "int8"}
        flipped = other_sign[self.inputs] if self.is_shifted else self.inputs
        for i in reversed(range(self.depth)):
            a, b = _part(inputs, flipped, i), _part(weights, self.weights, i)
            sums = values.fma(a, b, sums) if sums.is_float else a * b + sums
        return sums


def _part(words: Value, dtype: str, i: int) -> Value:
    """The `i`th value of each word, widened."""
    bits = words.cast("bitcast", I32) >> (8 * jnp.dtype(dtype).itemsize * i)
    if dtype == "bfloat16":
        return (bits << 16).cast("bitcast", F32)
    return refs.rounded(bits, jnp.dtype(dtype))


def _x86(name: str, *lanes: int) -> tuple[tuple[int, str], ...]:
    return tuple((count, f"x86.{name}.{32 * count}") for count in lanes)


FLOAT32 = Dot("float32", "float32", "float32")
_BFLOAT16, _INT16 = ("bfloat16", "bfloat16", "float32"), ("int16", "int16", "int32")
_SIGNED, _UNSIGNED = ("int8", "int8", "int32"), ("uint8", "int8", "int32")
_VNNI, _SDOT = "avx512.vpdpbusd", ((4, "aarch64.neon.sdot.v4i32.v16i8"),)
_MADD = (4, "x86.sse2.pmadd.wd"), (8, "x86.avx2.pmadd.wd")
# The fastest first. AVX2's product of bytes saturates, so there they are widened to int16.
TABLE = (
    Dot(*_BFLOAT16, 2, "avx512bf16", _x86("avx512bf16.dpbf16ps", 4, 8, 16)),
    Dot(*_BFLOAT16, 2, "bf16", ((4, "aarch64.neon.bfdot.v4f32.v8bf16"),)),
    Dot(*_UNSIGNED, 4, "avx512vnni", _x86(_VNNI, 4, 8, 16)),
    Dot(*_SIGNED, 4, "avx512vnni", _x86(_VNNI, 4, 8, 16), is_shifted=True),
    Dot(*_UNSIGNED, 4, "avxvnni", _x86(_VNNI, 4, 8)),
    Dot(*_SIGNED, 4, "avxvnni", _x86(_VNNI, 4, 8), is_shifted=True),
    Dot(*_SIGNED, 4, "dotprod", _SDOT),
    Dot(*_UNSIGNED, 4, "dotprod", _SDOT, is_shifted=True),
    Dot(*_INT16, 2, "avx512bw", (*_MADD, (16, "x86.avx512.pmaddw.d.512"))),
    Dot(*_INT16, 2, "avx2", _MADD),
    Dot(*_INT16),
)
BYTES = "int8", "uint8"
# So many products of bytes can be summed in float32 without rounding.
EXACT_IN_FLOAT32 = 2**24 // 255**2


def choose(on: Target, inputs: str, weights: str) -> Dot:
    """The fastest instruction that multiplies these types exactly."""
    types = [(inputs, weights), *[_INT16[:2]] * (inputs in BYTES)]
    available = (dot for dot in TABLE if dot.extension in {"", *on.extensions})
    return next((dot for dot in available if (dot.inputs, dot.weights) in types), FLOAT32)


def precision_refusal(precision: Any, dtype: Any = None) -> str | None:
    """Why no kernel multiplies operands of `dtype` as `precision` asks."""
    presets = lax.DotAlgorithmPreset
    as_they_are = {"bfloat16": presets.BF16_BF16_F32, "float16": presets.F16_F16_F32}
    met = None, presets.DEFAULT, presets.F32_F32_F32, as_they_are.get(str(dtype))
    if type(precision) is tuple or precision in met:
        return None
    return f"the kernels multiply and add in float32, not as precision={precision} asks"


def refusal(precision: Any, *arrays: Any, are_bytes: bool = False) -> str | None:
    """Why no kernel takes a product with these arguments and this result."""
    for array in arrays:
        if str(array.dtype) not in ("float32", "bfloat16", "float16") and not are_bytes:
            return f"the kernels have no {array.dtype}"
        if meshes.is_explicitly_sharded(array):
            return "its arrays are on a mesh with explicit axes"
    dtypes = {array.dtype for array in arrays[:2]}
    if reason := precision_refusal(precision, dtypes.pop() if len(dtypes) == 1 else None):
        return reason
    is_empty = any(0 in array.shape for array in arrays)
    return choice.array_refusal(arrays) or ("it is empty" if is_empty else None)
