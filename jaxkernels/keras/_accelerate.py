"""`jaxkernels.accelerate` for the steps of a Keras model."""

import functools
from typing import Literal, TypeVar

import keras  # type: ignore[import-untyped]

from jaxkernels._src.accelerate import api, keras_models

_Model = TypeVar("_Model", bound=keras.Model)


def accelerate(model: _Model, *, precision: Literal["bfloat16"] | None = None) -> _Model:
    """Makes a Keras model's `fit`, `evaluate` and `predict` run on our CPU kernels.

    Call it before or after `compile`. It holds across `compile`, freezing layers and loading
    weights, and covers `train_on_batch` and its kin and a `train_step` of your own. A saved,
    pickled or cloned model is an ordinary one, which loads without jaxkernels. A model that Keras
    does not jit, as with `run_eagerly=True`, runs as it did.

    Args:
      model: a `keras.Model`, with Keras on its JAX backend.
      precision: as for `jaxkernels.accelerate`.

    Returns:
      The same model.
    """
    if (backend := keras.config.backend()) != "jax":
        raise RuntimeError(
            f"Keras runs on {backend}, but jaxkernels needs JAX: set KERAS_BACKEND=jax before "
            "importing Keras"
        )
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"jaxkernels.keras.accelerate takes a keras.Model, got {type(model).__name__}; "
            "jaxkernels.accelerate takes a function"
        )
    if getattr(keras.config, "is_nnx_enabled", bool)():
        raise RuntimeError(
            "in its NNX mode Keras does not let a model's steps be replaced: unset "
            "KERAS_NNX_ENABLED, or put jaxkernels.accelerate around an NNX training step"
        )
    api.rewrite_for(precision)  # Refuses a wrong value now, and not at the first step.
    keras_models.transform_steps(model, functools.partial(api.accelerate, precision=precision))
    return model
