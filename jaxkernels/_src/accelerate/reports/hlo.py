"""Reads the text of a compiled program: what each instruction does, and for which layer."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxkernels._src.accelerate.reports import scopes
from jaxkernels._src.native.primitive import Description, shapes_text

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"([a-z]\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")

# These run other computations, whose instructions have times of their own.
CONTROL_FLOW = {"while": "loop", "conditional": "conditional", "call": "call"}
_PRODUCTS = "convolution", "dot"
_NAMES = CONTROL_FLOW | {"convolution": "conv", "dot": "matrix product"}
_FREE = "parameter", "constant", "bitcast", "tuple", "get-tuple-element"
_MOVES = "broadcast", "reshape", "copy", "iota", "slice", "convert"
_REDUCING = "reduce", "reduce-window", "select-and-scatter", "scatter", "gather", "sort"
# These touch only a part of their arrays, so sizes say nothing of the bytes that they move.
_PARTIAL = {"dynamic-slice", "dynamic-update-slice", "gather", "scatter", "slice", *CONTROL_FLOW}
_REDUCERS = {
    "add": "sum",
    "multiply": "product",
    "maximum": "max",
    "minimum": "min",
    "or": "any",
    "and": "all",
}
_LABELS = 4


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) / 8 if bits else 1)


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    computation: str
    is_root: bool
    results: tuple[Array, ...]
    operands: tuple[str, ...]
    attributes: str

    def find(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    @property
    def op_name(self) -> str:
        text = self.find(r'op_name="((?:[^"\\]|\\.)*)"')
        # XLA escapes the bytes of UTF-8 as C does.
        return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")

    @property
    def callees(self) -> list[str]:
        return _NAME.findall(self.attributes.partition("metadata=")[0])


class Work(NamedTuple):
    """What one run of an instruction does. `bytes` is 0 where it is not known."""

    operation: str
    shapes: str
    is_native: bool
    products: int
    bytes: float


def _instructions(text: str) -> Iterator[Instruction]:
    computation = ""
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            computation = header[1]
        elif found := _INSTRUCTION.match(line):
            root, name, types, opcode, operands, attributes = found.groups("")
            results = tuple(
                Array(dtype, tuple(map(int, filter(None, sizes.split(",")))))
                for dtype, sizes in _ARRAY.findall(types)
            )
            inputs = tuple(_NAME.findall(operands))
            yield Instruction(name, opcode, computation, bool(root), results, inputs, attributes)


class Module:
    def __init__(self, text: str) -> None:
        self.instructions = {own.name: own for own in _instructions(text)}
        self.computations: dict[str, list[Instruction]] = collections.defaultdict(list)
        self.users: dict[str, list[Instruction]] = collections.defaultdict(list)
        self.callers: dict[str, list[Instruction]] = collections.defaultdict(list)
        for own in self.instructions.values():
            self.computations[own.computation].append(own)
            for operand in own.operands:
                self.users[operand].append(own)
            for callee in own.callees:
                self.callers[callee].append(own)

    def ballast(self) -> set[str]:
        """The small FFTs that make XLA dispatch our kernels asynchronously, and their zeros."""
        ffts = (own for own in self.instructions.values() if own.opcode == "fft")
        ours = (own for own in ffts if own.op_name.rpartition("/")[2].startswith("native"))
        return {name for own in ours for name in (own.name, *own.operands)}

    def _parts(self, own: Instruction) -> list[Instruction]:
        """What a fusion is made of, with its products and reductions first."""
        if own.opcode != "fusion":
            return [own]
        inner = (part for one in self.computations[own.callees[0]] for part in self._parts(one))
        parts = [part for part in inner if part.opcode not in _FREE]
        return sorted(parts, key=lambda p: (p.opcode not in _PRODUCTS, p.opcode not in _REDUCING))

    def _op_name(self, own: Instruction) -> str:
        parts = self._parts(own)
        main = [part for part in parts if part.opcode in (*_PRODUCTS, *_REDUCING)]
        names = (part.op_name for part in (*main, own, *reversed(parts)))
        return next((name for name in names if "/" in name), "")

    def scope(self, own: Instruction) -> scopes.Scope:
        """What XLA has added or rebuilt has no name, and takes that of its nearest neighbour."""
        waiting, seen = collections.deque([own]), {own.name}
        while waiting:
            one = waiting.popleft()
            if name := self._op_name(one):
                return scopes.of_instruction(name)
            operands = (self.instructions[name] for name in one.operands)
            for other in (*self.users[one.name], *operands, *self.callers[one.computation]):
                if other.name not in seen and other.opcode not in ("tuple", "constant"):
                    seen.add(other.name)
                    waiting.append(other)
        return scopes.read("")

    def _inputs(self, own: Instruction) -> list[Array]:
        return [array for name in own.operands for array in self.instructions[name].results]

    def _products(self, own: Instruction) -> int:
        if own.opcode not in _PRODUCTS:
            return 0
        (left, right, *_), size = self._inputs(own), math.prod(own.results[0].shape)
        if own.opcode == "dot":
            summed = re.findall(r"\d+", own.find(r"lhs_contracting_dims=\{(.*?)\}"))
            return size * math.prod(left.shape[int(axis)] for axis in summed)
        outputs = right.shape[own.find(r"dim_labels=\w+_(\w+)->").index("o")]
        # The zeros between the pixels of a dilated input are no work.
        spread = math.prod(map(int, re.findall(r"\d+", own.find(r"lhs_dilate=([\dx]+)"))))
        return size * math.prod(right.shape) // max(outputs * spread, 1)

    def _label(self, own: Instruction) -> str:
        if own.opcode == "custom-call":
            return own.find(r'custom_call_target="(.*?)"')
        if own.opcode == "reduce":
            return self._reducer(own)
        if own.opcode == "reduce-window":
            return f"window {self._reducer(own)}"
        return _NAMES.get(own.opcode, own.opcode)

    def _reducer(self, own: Instruction) -> str:
        steps = self.computations[own.callees[0]]
        # A value and its index, which are chosen by comparing twice, and a third time for NaN.
        if len(own.results) == 2 and own.results[1].dtype[0] in "su":
            directions = {step.find(r"direction=(\w+)") for step in steps}
            if {"EQ", "LT"} <= directions:
                return "argmax" if "GT" in directions else "argmin"
        return _REDUCERS.get(steps[-1].opcode, "reduce")

    def work(self, own: Instruction) -> Work:
        inputs, results = self._inputs(own), own.results
        if description := own.find(r'description = \\?"(.*?)\\?"'):
            found, name = Description.from_text(description), own.find(r'\bname = \\?"(.*?)\\?"')
            fused = (step.removesuffix("_element_type") for step in (*found.before, *found.after))
            labels, shapes = [name, *fused], found.shapes
            products, moved = found.products, float(found.bytes)
        else:
            parts = self._parts(own) or [own]
            products, opcodes = sum(map(self._products, parts)), {part.opcode for part in parts}
            named = [part for part in parts if part.opcode not in _MOVES] or parts
            labels, shapes = [*dict.fromkeys(map(self._label, named))], ""
            moved = 0 if opcodes & _PARTIAL else sum(array.bytes for array in (*inputs, *results))
            if own.opcode not in CONTROL_FLOW:
                largest = sorted(inputs, key=lambda array: -array.bytes)[:2]
                shown = self._inputs(parts[0]) if products else [a for a in inputs if a in largest]
                shapes = shapes_text([a.shape for a in shown[:2]], [a.shape for a in results[:1]])
        operation = ", ".join(labels[:_LABELS]) + ", .." * (len(labels) > _LABELS)
        is_native = own.find(r'custom_call_target="(.*?)"').startswith("jaxkernels")
        return Work(operation, shapes, is_native, products, moved)
