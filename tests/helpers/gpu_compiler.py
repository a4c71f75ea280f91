"""Compiles kernels for a card that is not there, and reads their instructions.

Needs JAX's CUDA plugin, ptxas and nvdisasm. A process can compile Mosaic GPU kernels for one
architecture only, so `JAXKERNELS_TEST_SM` names it: 80, 90 (the default) or 100.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import re
import tempfile
from unittest import mock

import jax
from jax.experimental import topologies
from jax.experimental.mosaic.gpu import utils as mosaic_utils

from jaxkernels._src.pallas.gpu import launch

CAPABILITY = divmod(int(os.environ.get("JAXKERNELS_TEST_SM", "90")), 10)
NO_SPILLS = "xla_gpu_fail_ptx_compilation_on_register_spilling"

# The limits are the least that any card since sm_80 has.
_CARD = """
platform_name: "CUDA"
device_description_str: "{name}"
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 1536
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 101376
  shared_memory_per_core: 102400  l2_cache_size: 41943040
  device_memory_size: 85899345920  memory_bandwidth: 2000000000000
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}}
"""


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    # In bytes. Spills go there.
    stack: int
    # What ptxas says about it.
    report: str
    instructions: list[str]

    def count(self, pattern):
        return sum(bool(re.search(pattern, line)) for line in self.instructions)

    def loads_in_flight(self):
        """The most 16-byte loads that start before any of their registers is touched again."""
        most, pending = 0, []
        for line in self.instructions:
            registers = list(map(int, re.findall(r"\bR(\d+)", line)))
            if any(first <= register < first + 4 for first in pending for register in registers):
                pending = []
            if "LDG.E.128" in line:
                pending.append(registers[0])
                most = max(most, len(pending))
        return most


def has_plugin():
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


@functools.cache
def _mesh():
    major, minor = CAPABILITY
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    name = {8: "NVIDIA A100-SXM4-80GB", 9: "NVIDIA H100 80GB HBM3"}.get(major, "NVIDIA B200")
    text = _CARD.format(name=name, major=major, minor=minor, features=features)
    card = topologies.get_topology_desc(platform="cuda", target_config=text, topology="1x1x1")
    return jax.sharding.Mesh(card.devices, ("card",))


def build(function, *structs, **options):
    """The compiled program. A spill raises, except in a Mosaic GPU kernel."""
    on_card = jax.NamedSharding(_mesh(), jax.P())
    structs = jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=on_card), structs
    )
    with (
        jax.sharding.use_abstract_mesh(_mesh().abstract_mesh),
        mock.patch.object(launch, "capability", lambda: CAPABILITY),
        # Without a device, Mosaic GPU lowers for Hopper whatever the target.
        mock.patch.object(mosaic_utils, "_infer_arch", lambda: CAPABILITY)
        if launch.compiler() == "mosaic"
        else contextlib.nullcontext(),
    ):
        lowered = jax.jit(function).lower(*structs)
        return lowered.compile({NO_SPILLS: True} | options)


def kernels(function, *structs):
    """The program's Mosaic GPU kernels."""
    # With MOSAIC_GPU_DUMP_TO, Mosaic GPU would also write every MLIR pass, which is slow.
    dumps = {f"MOSAIC_GPU_DUMP_{kind}": "1" for kind in ("PTXAS", "SASS")}
    with tempfile.TemporaryFile("w+") as output:
        with mock.patch.dict(os.environ, dumps), _standard_output_to(output):
            build(function, *structs)
        output.seek(0)
        listings = re.findall(
            r"ptxas .*?\n\s*\.target.*?(?=^ptxas |\Z)", output.read(), re.S | re.M
        )
    return list(map(_parse, listings))


@contextlib.contextmanager
def _standard_output_to(file):
    """That of the C++ code too."""
    original = os.dup(1)
    os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def _parse(listing):
    report, _, code = listing.partition(".target")
    name = re.search(r"entry function '(\w+?)(_mosaic_gpu)?(_kernel)?(_\d+)?'", report)[1]
    stack = int(re.search(r"(\d+) bytes stack", report)[1])
    return Kernel(name, stack, report, re.findall(r"\*/\s+(.+?) ?;", code))
