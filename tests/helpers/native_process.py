"""Runs scripts that use native kernels, each in a new process."""

import os
import pathlib
import subprocess
import sys
import tempfile
import textwrap

from absl.testing import absltest, parameterized

from jaxkernels._src.native import target

_PROLOGUE = """
import hashlib, os, pathlib, pickle, sys, warnings
from unittest import mock
import jax, numpy as np
from jax.experimental import serialize_executable
folder = pathlib.Path(sys.argv[1])
"""
_IMPORT = """
import jaxkernels as jk

rng = np.random.default_rng(0)
x, weight = (rng.standard_normal(s, np.float32) for s in [(4, 24, 24, 32), (3, 3, 32, 32)])
layer = jax.jit(lambda weight, x: jk.conv2d(x, weight, padding=1))
def show(y):
    print(hashlib.sha256(np.asarray(y)).hexdigest())
def is_native(function, *arrays):
    return "jaxkernels_native" in function.lower(*arrays).as_text()
def store(function, *arrays):
    assert is_native(function, *arrays)
    compiled = function.lower(*arrays).compile()
    (folder / "program").write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    return compiled
def load():
    stored = pickle.loads((folder / "program").read_bytes())
    return serialize_executable.deserialize_and_load(*stored, execution_devices=jax.devices()[:1])
"""
# Only so that a hang ends.
_PATIENCE = 600


@absltest.skipUnless(target.is_tested(), "Here, None does not choose the native kernels.")
class TestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def run_script(self, *scripts, before_import="", **environment):
        """The words that `scripts` print. They may use what `_PROLOGUE` and `_IMPORT` define."""
        text = "\n".join(map(textwrap.dedent, (_PROLOGUE, before_import, _IMPORT, *scripts)))
        done = subprocess.run(
            [sys.executable, "-c", text, self.folder],
            env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
            capture_output=True,
            text=True,
            timeout=_PATIENCE,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout.split()
