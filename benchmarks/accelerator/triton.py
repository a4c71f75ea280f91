"""The GPU kernels on Pallas's Triton backend, on a JAX that has both it and Mosaic GPU.

This stage has a process of its own, because JAX's caches do not know which backend made a trace.
"""

import itertools
from collections.abc import Iterator
from unittest import mock

import jax

from benchmarks.accelerator import ours, workloads
from benchmarks.accelerator.entry import Entry
from benchmarks.accelerator.target import Target
from jaxkernels._src.pallas.gpu import launch

describe, check_device = ours.describe, ours.check_device


def entries(target: Target) -> Iterator[Entry]:
    if launch.compiler() == "triton" or jax.__version_info__ >= (0, 12, 2):
        return
    with mock.patch.object(launch, "compiler", lambda: "triton"):
        for (name, workload), train in itertools.product(target.suite.items(), (False, True)):
            if name in workloads.ON_TRITON:
                yield ours.entry("triton", target.on_kernels(workload), name, train)
