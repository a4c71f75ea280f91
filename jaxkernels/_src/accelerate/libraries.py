"""Our support for NNX and Keras, which is loaded only once the user has imported them."""

import sys
import types
from typing import Any


def has_nnx() -> bool:
    return "flax.nnx" in sys.modules


def has_keras() -> bool:
    keras: Any = sys.modules.get("keras")
    return hasattr(keras, "StatelessScope") and bool(keras.config.backend() == "jax")


def nnx() -> types.ModuleType:
    from jaxkernels._src.accelerate import modules

    return modules


def keras() -> types.ModuleType:
    from jaxkernels._src.accelerate import keras_models

    return keras_models


def is_nnx_object(value: Any) -> bool:
    return has_nnx() and bool(nnx().is_object(value))


def is_keras_layer(value: Any) -> bool:
    return has_keras() and isinstance(value, sys.modules["keras"].Layer)
