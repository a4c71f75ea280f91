"""Asks Linux for huge pages under the buffers that a kernel writes.

glibc maps a program's temporaries anew for each run once they pass 32 MiB. Faulting them in took
fifteen times as long in small pages, and a third of a training step.

The temporaries are parts of one allocation, and most are too small to hold a whole huge page. So
the pages around a buffer are asked for too, as far as nobody has touched them. An allocator writes
a header before each allocation, so that stops short of other people's memory.
"""

import math
import mmap
from collections.abc import Sequence

import numpy as np

from jaxkernels._src.native import ir, system, values
from jaxkernels._src.native.control import Variable, loop, repeat_while, when
from jaxkernels._src.native.ir import I32, I64, POINTER
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value

_SIZE, _MADV_HUGEPAGE = 2 << 20, 14
_LEAST_BUFFER = _SIZE // 4
# How many huge pages before and after a buffer are looked at.
_REACH = 16


def ask_for(buffers: Sequence[tuple[Value, Index]]) -> None:
    """Takes the pointer and the size of each."""
    large = [(at, size) for at, size in buffers if (size >= _LEAST_BUFFER) is not False]
    if not system.HAS_HUGE_PAGES or not large:
        return
    table = _on_stack(len(large), 2)
    for number, (at, size) in enumerate(large):
        table[number, 0].store(at.cast("ptrtoint", I64))
        table[number, 1].store(values.index(size))
    for row in loop(len(large)):
        start, length = table[row, 0].load(), table[row, 1].load()
        with when(length >= _LEAST_BUFFER):
            first = _past_untouched(((start + (_SIZE - 1)) & -_SIZE) - _SIZE, -_SIZE) + _SIZE
            end = _past_untouched((start + length) & -_SIZE, _SIZE)
            with when(first < end):
                advice = values.constant(I32, _MADV_HUGEPAGE)
                values.call("madvise", I32, first.cast("inttoptr", POINTER), end - first, advice)


def _on_stack(*shape: int) -> Ref:
    pointer = Value(ir.current().allocate(I64, math.prod(shape)), POINTER)
    return Ref.to(pointer, shape, np.int64, checked=False)


def _past_untouched(start: Value, step: int) -> Value:
    page, limit = Variable(start), start + _REACH * step
    for _ in repeat_while(lambda: ~page.value.equals(limit) & _is_untouched(page.value)):
        page.value += step
    return page.value


def _is_untouched(page: Value) -> Value:
    """Whether all of a huge page is mapped, and none of it is in memory."""
    # A byte for each small page.
    words, resident = _on_stack(_SIZE // mmap.PAGESIZE // 8), Variable(0)
    arguments = page.cast("inttoptr", POINTER), values.index(_SIZE), words.pointer
    error = values.call("mincore", I32, *arguments)
    with when(error.equals(0)):
        for word in loop(words.size):
            resident.value |= words[word].load()
    return error.equals(0) & resident.value.equals(0)
