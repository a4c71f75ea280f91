"""MNN, which runs ONNX models after converting them.

`MNN.tools.mnnconvert` and its command install a package and report usage, so neither is used here.
"""

import pathlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import MNN

from jaxkernels._src.native import system

# `_tools` is the converter itself. It gets a process of its own, since a model can crash it.
_CONVERT = "import sys, _tools; _tools.mnnconvert(sys.argv)"


def load(model: bytes, inputs: dict[str, Any]) -> Callable[[], Any]:
    """The call that gives the output `y` of a channels-first float32 model."""
    with tempfile.TemporaryDirectory() as folder:
        source, converted = pathlib.Path(folder, "model.onnx"), pathlib.Path(folder, "model.mnn")
        source.write_bytes(model)
        command = [sys.executable, "-c", _CONVERT, "-f", "ONNX", "--bizCode", "race"]
        command += ["--modelFile", source, "--MNNModel", converted]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
        if done.returncode or not converted.exists():
            raise RuntimeError(f"cannot convert: {(done.stdout + done.stderr).strip()[-200:]}")
        settings = {"backend": 0, "numThread": system.allowed_cores(), "precision": "high"}
        runtime = MNN.nn.create_runtime_manager((settings,))
        module = MNN.nn.load_module_from_file(
            str(converted), list(inputs), ["y"], runtime_manager=runtime, shape_mutable=False
        )
    variables = [MNN.expr.const(x, list(x.shape), MNN.expr.NCHW) for x in inputs.values()]
    # What `read` returns lives only as long as its variable, and the module needs its runtime.
    alive = {"runtime": runtime}

    def run() -> Any:
        alive["y"] = MNN.expr.convert(module.forward(variables)[0], MNN.expr.NCHW)
        return alive["y"].read()

    return run
