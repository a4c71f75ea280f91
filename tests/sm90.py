"""Compiles for an H100 on a machine without one. Needs JAX's CUDA plugin and NVIDIA's ptxas."""

import functools
import importlib.util
import warnings

import jax
from jax.experimental import topologies

# NVIDIA's published limits for the SXM card, in the terms of XLA's device description.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85899345920  memory_bandwidth: 3350000000000
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


def has_plugin():
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


@functools.cache
def _mesh():
    card = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology="1x1x1")
    return jax.sharding.Mesh(card.devices, ("card",))


def build(function, *structs):
    """The compiled program. A register spill, or too much shared memory, raises."""
    on_card = jax.NamedSharding(_mesh(), jax.P())
    structs = jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=on_card), structs
    )
    with jax.sharding.use_abstract_mesh(_mesh().abstract_mesh), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        lowered = jax.jit(function).lower(*structs)
        return lowered.compile({"xla_gpu_fail_ptx_compilation_on_register_spilling": True})
