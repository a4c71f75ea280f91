"""The example models with seeded weights, and a batch for each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from flax import nnx

from docs.examples import deformable_resnet, resnet, unet3d

# Every contestant uses SGD with momentum, whose state after one step is the gradient.
LEARNING_RATE, MOMENTUM = 1e-4, 0.9


@dataclasses.dataclass(frozen=True)
class Workload:
    """Our model, which the rivals copy. `x` and `target` are in its format."""

    model: resnet.ResNet18 | unet3d.UNet
    x: npt.NDArray[Any]
    target: npt.NDArray[Any]


def _resnet(deformable: bool) -> Workload:
    model, rng = resnet.ResNet18(nnx.Rngs(0)), np.random.default_rng(0)
    if deformable:
        deformable_resnet.make_deformable(*model.layer3, *model.layer4)
        # Offsets of about a pixel, since at 0 every sample is on a kink. They come mostly from the
        # bias: with large random weights, PyTorch's float32 gradients are 2% from its float64 ones.
        for _, variable in nnx.to_flat_state(nnx.state(model, deformable_resnet.OffsetParam)):
            scale = 1 if variable.ndim == 1 else 1e-3
            variable.set_value(jnp.asarray(rng.normal(0, scale, variable.shape), jnp.float32))
    x = rng.standard_normal((4, 3, 224, 224), np.float32)
    return Workload(model, x, rng.integers(1000, size=len(x), dtype=np.int32))


def _unet(upsampling: str) -> Workload:
    model = unet3d.UNet((16, 32, 64), upsampling, nnx.Rngs(0))
    return Workload(model, *unet3d.volumes(np.random.default_rng(0), 1, 48))


MODELS: dict[str, Callable[[], Workload]] = {
    "ResNet-18": functools.partial(_resnet, deformable=False),
    "ResNet-18, deformable": functools.partial(_resnet, deformable=True),
    "U-Net, trilinear": functools.partial(_unet, "trilinear"),
    "U-Net, transposed": functools.partial(_unet, "transposed"),
}


def tolerance(result: str) -> float:
    # A rounding can flip a ReLU or a maximum, which moves the gradients but not the loss.
    return 1e-5 if result == "loss" else 1e-2
