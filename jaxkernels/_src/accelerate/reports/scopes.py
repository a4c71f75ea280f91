"""Reads the user's named scopes out of a name stack, to which JAX adds its own."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_WRAPPED = re.compile(r"(jit|jvp|transpose|vmap|pmap)\((.*)\)", re.DOTALL)
# Control flow, private functions, and the subscripts of an `einsum`.
_OF_JAX = re.compile(
    r"while|body|cond|branch_\d+_fun|closed_call|eval_jaxpr|checkpoint|rematted_computation"
    r"|platform|shard_map|jit\((_.*|<lambda>)\)|.*->.*|"
)
# A scope of one of these forms is a note on its layer's type, as the quantizer leaves them.
_NOTE = re.compile(r"int8|float: .*", re.DOTALL)


class Scope(NamedTuple):
    name: str
    note: str
    # Whether it lies in `jax.image.resize`.
    is_resize: bool


def _split(stack: str) -> Iterator[str]:
    """At each slash outside parentheses."""
    depth = start = 0
    for i, letter in enumerate(stack):
        depth += (letter == "(") - (letter == ")")
        if letter == "/" and depth <= 0:
            yield stack[start:i]
            start = i + 1
    yield stack[start:]


def read(stack: str) -> Scope:
    names, note, is_backward = [], "", False
    for part in _split(stack):
        name = part
        while not _OF_JAX.fullmatch(name) and (wrapped := _WRAPPED.fullmatch(name)):
            is_backward |= wrapped[1] == "transpose"
            name = wrapped[2]
        if _NOTE.fullmatch(name):
            note = name
        elif not _OF_JAX.fullmatch(name):
            names.append(name)
    name = f"{'/'.join(names)}{' (backward)' * is_backward}".lstrip()
    return Scope(name, note, "jit(_resize)" in stack)


def of_instruction(op_name: str) -> Scope:
    """XLA's `op_name` starts with the program's name, and ends with a primitive's."""
    parts = [*_split(op_name.partition(";jit(")[0])]
    return read("/".join(parts[parts[0].startswith("jit(") : -1]))
