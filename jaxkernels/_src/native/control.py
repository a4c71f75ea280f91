"""A kernel's loops and branches. Python's own `for` and `if` run as it is written, and unroll."""

import contextlib
from collections.abc import Callable, Iterator

from jaxkernels._src.native import ir
from jaxkernels._src.native.values import Index, Value, compute, index, minimum


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_size(size: int, limit: int, multiple: int = 1) -> int:
    """The `multiple` that covers `size` in the fewest equal pieces of about `limit` or less."""
    return ceil_div(ceil_div(size, ceil_div(size, max(limit, multiple))), multiple) * multiple


def portion(part: Index, parts: Index, size: Index) -> tuple[Index, Index]:
    """The start and the stop of one of so many nearly equal `parts` of `range(size)`."""
    return part * size // parts, (part + 1) * size // parts


class Variable:
    """A value that changes in a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, value: Index) -> None:
        self._first = index(value)
        self._slot = ir.current().allocate(self._first.type)
        self._load = f"load {self._first.type}, ptr {self._slot}"
        self.value = self._first

    @property
    def value(self) -> Value:
        return compute(self._load, self._first.element, self._first.width)

    @value.setter
    def value(self, value: Value) -> None:
        assert value.type == self._first.type, f"a variable of {self._first.type} got {value.type}"
        ir.current().append(f"store {value}, ptr {self._slot}")
        ir.current().known[self._load] = value.name


def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in repeat_while(...)` writes its body once, as that of a machine loop."""
    function = ir.current()
    head, body, end = (function.name() for _ in range(3))
    function.jump(head)
    function.begin(head)
    function.branch(condition().name, body, end)
    function.begin(body)
    yield
    function.jump(head)
    function.begin(end)


def loop(start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Index]:
    """`range` as a machine loop. Its body must not `break` or `continue`."""
    first, last = (0, start) if stop is None else (start, stop)
    if (
        isinstance(first, int)
        and isinstance(last, int)
        and isinstance(step, int)
        and last - first <= step
    ):
        yield from range(first, last, step)
        return
    counter = Variable(first)
    for _ in repeat_while(lambda: counter.value < last):
        yield counter.value
        counter.value += step


def unrolled(count: Index, factor: int) -> Iterator[tuple[Index, int]]:
    """`range(count)`, each index as the sum of a variable and a constant below `factor`."""
    whole = count - count % factor
    for start in loop(0, whole, factor):
        for step in range(factor):
            yield start, step
    for start in loop(whole, count):
        yield start, 0


def overlapping(size: Index, step: int, *, unroll: int = 1) -> Iterator[Index]:
    """Starts of pieces of `step` that cover `size`. The last moves back to end at the edge.

    That needs no mask, but repeats some work, so the body must be safe to repeat. Up to `unroll`
    pieces are written out without a loop.
    """
    if isinstance(size, Value):
        last = size - step
        for start in loop(0, size, step):
            yield minimum(start, last)
        return
    for start in range(0, size, step) if size <= unroll * step else loop(0, size, step):
        yield minimum(start, size - step) if size % step else start


def pieces(size: int, step: int, *, unroll: int = 1) -> Iterator[tuple[Index, int]]:
    """Starts and sizes of disjoint pieces that cover `size`. A short last one has its own code."""
    whole = size - size % step
    for start in range(0, whole, step) if whole <= unroll * step else loop(0, whole, step):
        yield start, step
    if whole < size:
        yield whole, size - whole


def even_pieces(size: int, most: int) -> Iterator[tuple[Index, int]]:
    """As `pieces`, of sizes up to `most` that differ by at most 1."""
    length, longer = divmod(size, ceil_div(size, most))
    for start in loop(0, longer * (length + 1), length + 1):
        yield start, length + 1
    for start in loop(longer * (length + 1), size, length):
        yield start, length


@contextlib.contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    function = ir.current()
    body, end = function.name(), function.name()
    function.branch(condition.name if isinstance(condition, Value) else f"{condition:d}", body, end)
    function.begin(body)
    yield
    function.jump(end)
    function.begin(end)


def either(condition: Value | bool) -> Iterator[bool]:
    """`for holds in either(...)` writes its body for each outcome, with `holds` a Python bool."""
    if not isinstance(condition, Value):
        yield condition
        return
    function = ir.current()
    then, otherwise, end = (function.name() for _ in range(3))
    function.branch(condition.name, then, otherwise)
    for holds, block in ((True, then), (False, otherwise)):
        function.begin(block)
        yield holds
        function.jump(end)
    function.begin(end)


def finish(result: Index, *, only_if: Value | None = None) -> None:
    """Returns an integer from the function that is being written. What follows is not reached."""
    if only_if is None:
        ir.current().append(f"ret {index(result)}")
    else:
        ir.current().return_if(only_if.name, str(index(result)))
