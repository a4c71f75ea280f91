"""Compares `jaxkernels.compat.torch` with PyTorch on seeded random calls.

`JAXKERNELS_TORCH_CALLS` sets their number.
"""

import os

import jax
import numpy as np
import support
import torch_calls
import torch_draws
from absl.testing import absltest, parameterized

_CALLS = int(os.environ.get("JAXKERNELS_TORCH_CALLS", "36"))


def _has_inter_area():
    call = torch_calls.Call("interpolate(x, 1, mode='inter-area')", {"x": np.ones((1, 1, 2, 2))})
    return torch_calls.run_torch(call) is not None


@absltest.skipUnless(torch_calls.HAS_TORCH, "PyTorch or torchvision is not installed.")
class DifferentialTest(support.TestCase):
    @parameterized.parameters(range(_CALLS))
    def test_call(self, seed):
        if seed % 100 == 99:
            jax.clear_caches()  # Thousands of compiled programs would exhaust the memory.
        call = torch_draws.draw(seed)
        if "inter-area" in call.source and not _has_inter_area():
            self.skipTest("This version of PyTorch has no mode='inter-area'.")
        torch_calls.assert_agrees(call, torch_calls.run_torch(call))


if __name__ == "__main__":
    absltest.main()
