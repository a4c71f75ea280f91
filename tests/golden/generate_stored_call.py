"""Writes stored_call.json: a native call as version 0.1.0 stores it. Run it with that version.

A whole executable loads only in the jaxlib that wrote it, so this keeps our part: the attributes.
"""

import json
import pathlib
from unittest import mock

import jax
import numpy as np
from llvmlite import binding

import jaxkernels as jk
from jaxkernels._src.native import launch

_HASWELL = binding.FeatureMap(avx=True, avx2=True, fma=True, f16c=True)


def main():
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
        layer.lower(np.ones((2, 9, 9, 8), np.float32), np.ones((3, 3, 8, 8), np.float32))
    ((scratch, _, attributes),) = calls
    text = json.dumps({"scratch": scratch, "attributes": attributes}, default=int, indent=1)
    pathlib.Path(__file__).with_name("stored_call.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
