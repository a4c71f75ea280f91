"""A thread's own vector load, store and atomic add, which Mosaic GPU's Pallas does not offer.

No interpreter can run this file, so it holds nothing else, and `gpu_access_test.py` tests it alone.

An index has the shape and layout of the values, counts elements of a flat array, and is negative
where nothing should happen. Of each register's vector of indices only the first is read, and it
must be a multiple of the vector's length.
"""

from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf, vector

from jaxkernels._src.pallas.gpu.block import VECTOR_BYTES

plgpu: Any = mosaic_gpu
_GLOBAL_MEMORY = 1
# Before JAX 0.12.1, every ref that `inline_mgpu` sees counts as written.
_READ_ONLY = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()


def load(layout: Any, ref: Any, index: jax.Array) -> jax.Array:
    """Gives 0 for a negative index. The kernel must not write to `ref`."""

    def emit(_: Any, memory: Any, index: Any) -> Any:
        registers = np.empty_like(index.registers)
        for at, indices in np.ndenumerate(index.registers):
            kind = ir.VectorType.get(indices.type.shape, memory.type.element_type)
            registers[at] = _load_where_live(kind, *_address(memory, indices))
        signed = mgpu.utils.is_signed(ref.dtype)
        return mgpu.FragmentedArray(_registers=registers, _layout=index.layout, _is_signed=signed)

    result = plgpu.ShapeDtypeStruct(index.shape, ref.dtype, layout=layout)
    inline = plgpu.inline_mgpu(arg_types=(_READ_ONLY, layout), return_type=result)
    values: jax.Array = inline(emit)(ref, index)
    return values


def store(layout: Any, ref: Any, index: jax.Array, values: jax.Array) -> None:
    def emit(pointer: Any, register: Any) -> None:
        llvm.store(register, pointer, alignment=_alignment(register.type))

    _where_live(emit, layout, ref, index, values)


def add(layout: Any, ref: Any, index: jax.Array, values: jax.Array) -> None:
    """Atomic and relaxed, for float32 and float64. PTX, since LLVM has no atomic vector add."""

    def emit(pointer: Any, register: Any) -> None:
        (length,), bits = register.type.shape, register.type.element_type.width
        # Vectors came with Hopper.
        count = min(length, 4) if bits == 32 and mgpu.utils.get_arch().major >= 9 else 1
        names = ", ".join(f"${i + 1}" for i in range(count))
        suffix, operand = (f".v{count}", f"{{{names}}}") if count > 1 else ("", names)
        for first in range(0, length, count):
            llvm.inline_asm(
                ir.Type.parse("!llvm.void"),
                [pointer, *(vector.extract(register, [], [first + i]) for i in range(count))],
                f"red.relaxed.gpu.global.add{suffix}.f{bits} [$0+{first * bits // 8}], {operand};",
                "l" + (",f" if bits == 32 else ",d") * count,
                has_side_effects=True,
            )

    _where_live(emit, layout, ref, index, values)


def _load_where_live(kind: Any, pointer: Any, live: Any) -> Any:
    bits = mgpu.utils.bitwidth(kind)
    word = ir.IntegerType.get_signless(min(bits, 32))
    count = bits // word.width
    words = ir.VectorType.get([count], word)
    # MLIR's type stubs describe another constructor than the one that runs.
    branch: Any = scf.IfOp(live, [words], has_else=True)  # type: ignore[arg-type, call-arg]
    with ir.InsertionPoint(branch.then_block):
        scf.yield_([llvm.load(words, pointer, alignment=_alignment(kind), invariant=True)])
    with ir.InsertionPoint(branch.else_block):
        scf.yield_([llvm.mlir_zero(words)])
    loaded: list[Any] = [vector.extract(branch.result, [], [i]) for i in range(count)]
    if bits > 8:
        # Empty assembly keeps LLVM from moving the first use of a value into the branch, where a
        # thread would wait for each load before it starts the next.
        constraints = "=r,0" if word.width == 32 else "=h,0"
        loaded = [llvm.inline_asm(word, [value], "", constraints) for value in loaded]
    return vector.bitcast(kind, vector.from_elements(words, loaded))


def _where_live(emit: Any, layout: Any, ref: Any, index: jax.Array, values: jax.Array) -> None:
    def for_registers(_: Any, memory: Any, index: Any, values: Any) -> None:
        for at, indices in np.ndenumerate(index.registers):
            pointer, live = _address(memory, indices)
            with mgpu.when(live):
                emit(pointer, values.registers[at])

    inline = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))
    inline(for_registers)(ref, index, values)


def _address(memory: Any, indices: Any) -> tuple[Any, Any]:
    """Where a register of indices points, and whether it is live."""
    first = vector.extract(indices, [], [0])
    zero = mgpu.c(0, first.type)
    offset = arith.extui(ir.IntegerType.get_signless(64), first)
    start = llvm.addrspacecast(llvm.PointerType.get(_GLOBAL_MEMORY), mgpu.utils.memref_ptr(memory))
    pointer = mgpu.utils.getelementptr(start, [offset], memory.type.element_type)
    return pointer, arith.cmpi(arith.CmpIPredicate.sge, first, zero)


def _alignment(kind: Any) -> int:
    return min(mgpu.utils.bytewidth(kind), VECTOR_BYTES)
