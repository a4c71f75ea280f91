"""A script that runs one small kernel and checks its result, in a process that may be lost."""

import numpy as np

import jaxkernels as jk
from jaxkernels._src.native import system


def _try_a_kernel() -> None:
    """It has two stages, several tasks, tables and constants, like the kernels that follow it."""
    system.NEEDS_TRIAL = False
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 16, 16, 8), np.float32)
    weight = rng.standard_normal((3, 3, 8, 16), np.float32)
    found = jk.conv2d(x, weight, padding=1, activation="relu6", implementation="native")
    expected = jk.reference.conv2d(x, weight, padding=1, activation="relu6")
    if not np.allclose(found, expected, atol=1e-3):
        raise SystemExit("the kernel's result is wrong")
    print(system.PASSED)


if __name__ == "__main__":
    _try_a_kernel()
