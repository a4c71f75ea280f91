"""Writes a native call as a release stores it. Run it with that release, on two cores.

A whole executable loads only in the jaxlib that wrote it, so this keeps our part: the attributes.
"""

import json
import pathlib
from unittest import mock

import jax
import numpy as np
from llvmlite import binding

import jaxkernels as jk
from jaxkernels._src.native import entry, launch

_HASWELL = binding.FeatureMap(avx=True, avx2=True, fma=True, f16c=True)
# By the handler that a release calls. Version 0.2.0's threads claim tasks, if there are enough.
_CALLS = {
    "jaxkernels_native": ("stored_call.json", (2, 9, 9, 8)),
    "jaxkernels_native_v2": ("stored_call_with_claims.json", (4, 48, 48, 8)),
}


def main():
    file, shape = _CALLS[entry.NAME]
    calls, prepare = [], launch.prepare

    def record(*arguments):
        calls.append(prepare(*arguments))
        return calls[-1]

    with (
        mock.patch.object(binding, "get_host_cpu_features", lambda: _HASWELL),
        mock.patch.object(binding, "get_host_cpu_name", lambda: "haswell"),
        mock.patch.object(launch, "prepare", record),
    ):
        layer = jax.jit(lambda x, w: jk.conv2d(x, w, padding=1, implementation="native"))
        layer.lower(np.ones(shape, np.float32), np.ones((3, 3, 8, 8), np.float32))
    ((scratch, _, attributes),) = calls
    text = json.dumps({"scratch": scratch, "attributes": attributes}, default=int, indent=1)
    pathlib.Path(__file__).with_name(file).write_text(text + "\n")


if __name__ == "__main__":
    main()
