"""Compiles kernels for AArch64 on any machine, and has llvm-mca rate their inner loops."""

import contextlib
import functools
import re
import shutil
import subprocess
import types
from typing import NamedTuple
from unittest import mock

import forms
import jax
from llvmlite import binding

from jaxkernels._src.native import compiler, entry, launch, loader, runtime, system, target

# With the suffix of Debian's llvm-22, or from conda-forge's llvm-tools.
MCA, OBJDUMP = (
    shutil.which(f"llvm-{n}-22") or shutil.which(f"llvm-{n}") for n in ("mca", "objdump")
)
NEON = target.Target(lanes=4, registers=32, threads=4, is_neon=True)
_ITERATIONS = 200
# For the instruction with which a kernel waits.
_ARM = types.SimpleNamespace(**vars(system) | {"IS_ARM": True})


class Loop(NamedTuple):
    instructions: tuple[str, ...]

    @property
    def products(self):
        return sum(line.startswith("fmla") for line in self.instructions)

    @property
    def spills(self):
        """Its moves of a vector register to or from the stack."""
        return [line for line in self.instructions if re.match(r"(ld|st)\w+\s+[qds]\d.*\[sp", line)]

    def share_of_peak(self, processor):
        """Its rate of multiply-adds, over that of a loop with nothing but that kind of them."""
        by_lane = any(line.startswith("fmla") and "[" in line for line in self.instructions)
        factor = "v31.s[1]" if by_lane else "v31.4s"
        peak = Loop(tuple(f"fmla v{i}.4s, v30.4s, {factor}" for i in range(24)))
        return self._rate(processor) / peak._rate(processor)

    def _rate(self, processor):
        return self.products * _ITERATIONS / _cycles(self.instructions, processor)


@functools.cache
def _cycles(instructions, processor):
    options = "-mtriple=aarch64", f"-mcpu={processor}", f"-iterations={_ITERATIONS}"
    text = "\n".join(("start:", *instructions))
    report = subprocess.check_output([MCA, *options], input=text, text=True)
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1])


@contextlib.contextmanager
def compiling_for(triple):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    with (
        mock.patch.object(system, "IS_ARM", True),
        mock.patch.object(target, "features", dict),
        mock.patch.object(binding, "get_default_triple", lambda: triple),
        mock.patch.object(compiler, "_tools", compiler._Tools()),
    ):
        yield


def sources(function, *arrays):
    """The IR of each kernel that `function` would run on an Arm processor."""
    entry.obstacle()  # Loads the handler, which must be written for this processor.
    with (
        forms.planned_for(NEON),
        mock.patch.object(runtime, "system", _ARM),
        mock.patch.object(launch, "_prepare", launch._prepare.__wrapped__),
        mock.patch.object(loader, "build", return_value={}) as build,
    ):
        jax.jit(lambda *arrays: function(*arrays)).lower(*arrays)
    return [call.args[0] for call in build.call_args_list]


def inner_loops(text, triple):
    """The loops that hold no other, most multiply-adds first."""
    with compiling_for(triple):
        code = compiler.object_code(text)
    listing = subprocess.check_output([OBJDUMP, "-d", "--no-show-raw-insn", "-"], input=code)
    lines = re.findall(r"^ *([0-9a-f]+):\s+(.*?)\s*(?://.*|;.*)?$", listing.decode(), re.M)
    numbers = {int(address, 16): i for i, (address, _) in enumerate(lines)}
    branches = (re.match(r"(?:b|b\.\w+|[ct]bn?z)\s.*?0x(\w+) <", line) for _, line in lines)
    spans = [(numbers[int(b[1], 16)], end) for end, b in enumerate(branches) if b]
    spans = [(start, end) for start, end in spans if start <= end]
    loops = [
        Loop(tuple(re.sub(r"0x\w+ <.*", "start", line) for _, line in lines[start : end + 1]))
        for start, end in spans
        if not any(start <= first and last < end for first, last in spans)
    ]
    return sorted(loops, key=lambda loop: -loop.products)
