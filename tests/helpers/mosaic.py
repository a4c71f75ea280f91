"""Compiles for a TPU on a machine without one. Needs libtpu, which `.ci/compile-tpu` installs."""

import functools
import importlib.util
import os

import jax
from jax.experimental import topologies

CHIPS = ("v5e", "v6e")
# Without these, libtpu asks a cloud's metadata address what it runs on.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
}


def has_compiler():
    return importlib.util.find_spec("libtpu") is not None


@functools.cache
def devices(chip):
    """Four chips that exist only as a description."""
    for name, value in _OFFLINE.items():
        os.environ.setdefault(name, value)
    return topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices


def build(chip, function, *structs):
    """The compiled program. Too much VMEM or SMEM, or a layout that the chip lacks, raises."""
    mesh = jax.sharding.Mesh(devices(chip)[:1], ("chip",))
    on_chip = jax.NamedSharding(mesh, jax.P())
    structs = jax.tree.map(
        lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=on_chip), structs
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function).lower(*structs).compile()
