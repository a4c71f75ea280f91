"""Validation of the activations' input."""

import numpy as np

from jaxkernels._src import arguments


def parse(x: arguments.Array | float) -> arguments.Array | float:
    """Checks that `x` is a float array of any shape, or a Python float."""
    arguments.array_type(arguments.names().x, np.float64(x) if isinstance(x, float) else x)
    return x
