"""LLVM IR as text. With llvmlite's own builder, writing a kernel took as long as compiling it."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Sequence

F16, F32, POINTER, VOID = "half", "float", "ptr", "void"
I1, I8, I16, I32, I64 = "i1", "i8", "i16", "i32", "i64"
BITS = {I8: 8, I16: 16, F16: 16, "bfloat": 16, I32: 32, F32: 32, I64: 64}


def shaped(element: str, width: int) -> str:
    """The type of a vector, or of a scalar if `width` is 1."""
    return element if width == 1 else f"<{width} x {element}>"


class Function:
    """Instructions are appended to its last block."""

    def __init__(self, module: "Module") -> None:
        self.module = module
        self._numbers = itertools.count()
        self._prologue: list[str] = []
        self._lines: list[str] = []
        # The last block's results that can be used again, by the instruction that gave them.
        self.known: dict[str, str] = {}

    def name(self) -> str:
        """An unused name for a value or a block."""
        return f"%v{next(self._numbers)}"

    def append(self, instruction: str) -> None:
        self._lines.append(instruction)

    def run(self, instruction: str) -> str:
        """Appends an instruction, and returns the name of its result."""
        name = self.name()
        self._lines.append(f"{name} = {instruction}")
        return name

    def compute(self, instruction: str) -> str:
        """`run`, for an instruction that depends on its operands alone. It is not repeated."""
        if instruction not in self.known:
            self.known[instruction] = self.run(instruction)
        return self.known[instruction]

    def run_first(self, instruction: str) -> str:
        """`run`, where the function starts. Every block may use the result."""
        name = self.name()
        self._prologue.append(f"{name} = {instruction}")
        return name

    def allocate(self, kind: str, count: int = 1) -> str:
        """A pointer to room on the stack."""
        return self.run_first(f"alloca {kind}, i32 {count}")

    def begin(self, block: str) -> None:
        """Starts a block. The one before must have ended in a branch or a return."""
        self._lines.append(f"{block[1:]}:")
        self.known = {}

    def jump(self, block: str) -> None:
        self.append(f"br label {block}")

    def branch(self, condition: str, then: str, otherwise: str) -> None:
        self.append(f"br i1 {condition}, label {then}, label {otherwise}")

    def return_if(self, condition: str, result: str) -> None:
        """Whatever is known stays so, since nothing else leads to the code after this."""
        leave, stay = self.name(), self.name()
        self.branch(condition, leave, stay)
        self._lines += [f"{leave[1:]}:", f"ret {result}", f"{stay[1:]}:"]

    def __str__(self) -> str:
        return "\n".join([*self._prologue, *self._lines])


_function: contextvars.ContextVar[Function] = contextvars.ContextVar("function")
current = _function.get


class Module:
    def __init__(self) -> None:
        self._definitions: list[str] = []
        self._declarations: dict[str, str] = {}

    def declare(self, name: str, result: str, arguments: Sequence[str]) -> None:
        """Makes known an intrinsic or a function of the C library."""
        self._declarations[name] = f"declare {result} @{name}({', '.join(arguments)})"

    def constant(self, data: bytes, alignment: int) -> str:
        """A pointer to `data`, which becomes part of the machine code."""
        name, escape = f"@t{len(self._definitions)}", "\\"
        content = f'c"{escape}{data.hex(escape)}"' if any(data) else "zeroinitializer"
        self._definitions.append(
            f"{name} = private constant [{len(data)} x i8] {content}, align {alignment}"
        )
        return name

    @contextlib.contextmanager
    def define(
        self, name: str, result: str, arguments: Sequence[str], *, exported: bool
    ) -> Iterator[list[str]]:
        """Makes a new function `current` until the block ends. Yields its arguments' names."""
        function = Function(self)
        names = [function.name() for _ in arguments]
        token = _function.set(function)
        try:
            yield names
        finally:
            _function.reset(token)
        signature = ", ".join(map(" ".join, zip(arguments, names, strict=True)))
        linkage = "external" if exported else "internal"
        self._definitions.append(
            f"define {linkage} {result} @{name}({signature}) nounwind {{\n{function}\n}}"
        )

    def __str__(self) -> str:
        return "\n".join([*self._definitions, *self._declarations.values()])
