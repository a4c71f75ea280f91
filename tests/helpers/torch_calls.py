"""Calls as source text, run word for word on PyTorch and on `jaxkernels.compat.torch`."""

import functools
import importlib.util
import re
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import support

from jaxkernels.compat import torch as ours

HAS_TORCH = all(map(importlib.util.find_spec, ("torch", "torchvision")))
# Tiny programs spend their time in the compiler's optimisations.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


class Call(NamedTuple):
    source: str
    arrays: dict

    @property
    def differentiated(self):
        """The float arrays, except boxes, for which torchvision has no gradient."""
        return [
            n for n, array in self.arrays.items() if array.dtype.kind == "f" and "boxes" not in n
        ]


def _cotangent(y):
    # Around 0 it would cancel in a bias's gradient, and leave only rounding to compare.
    return (np.cos(np.arange(np.prod(y.shape))) + 0.5).reshape(tuple(y.shape)).astype(np.float32)


def run_ours(call):
    """The value, the indices if there are any, and each gradient, by name."""
    functions = {name: getattr(ours, name) for name in ours.__all__}

    def evaluate(arrays):
        result = eval(call.source, functions | call.arrays | arrays)
        return (result[0], {"indices": result[1]}) if isinstance(result, tuple) else (result, {})

    @quick_jit
    def run(arrays):
        if not arrays:
            y, indices = evaluate({})
            return {"value": y, **indices}
        y, pull, indices = jax.vjp(evaluate, arrays, has_aux=True)
        (gradients,) = pull(jnp.asarray(_cotangent(y)).astype(y.dtype))
        return {"value": y, **indices, **{f"gradient of {n}": g for n, g in gradients.items()}}

    return run({name: call.arrays[name] for name in call.differentiated})


def torch_functions():
    import torch.nn.functional
    import torchvision.ops

    return {
        name: getattr(torch.nn.functional, name, None) or getattr(torchvision.ops, name)
        for name in ours.__all__
    }


def run_torch(call):
    """What `run_ours` should return, or `None` if PyTorch refuses the call."""
    import torch

    names = call.differentiated
    tensors = {n: torch.tensor(array, requires_grad=n in names) for n, array in call.arrays.items()}
    try:
        with warnings.catch_warnings(action="ignore"):
            result = eval(call.source, torch_functions() | tensors)
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None
    y, *indices = result if isinstance(result, tuple) else (result,)
    results = dict(zip(("value", "indices"), (y, *indices), strict=False))
    if 0 in y.shape[1:]:
        return None  # PyTorch lets an empty output through here and there; we never do.
    cotangent = torch.tensor(_cotangent(y)).to(y.dtype)
    if names and _backward_is_unreliable(call, y):
        results["gradient of x"] = _transposed_forward(call, cotangent)
    elif names:
        y.backward(cotangent)
        results |= {f"gradient of {name}": tensors[name].grad for name in names}
    return {name: tensor.detach().numpy() for name, tensor in results.items()}


def _backward_is_unreliable(call, y):
    """Whether PyTorch's backward pass is missing, or may read other pixels than its forward."""
    if not call.source.startswith("interpolate"):
        return False
    keeps_an_extent = any(np.equal(y.shape[2:], call.arrays["x"].shape[2:]))
    return keeps_an_extent or not re.search("linear|bicubic|lanczos|'area'", call.source)


def _transposed_forward(call, cotangent):
    """The gradient of a resize, from what PyTorch's forward pass makes of each single pixel."""
    shape = call.arrays["x"].shape
    pixels = cotangent.new_ones(np.prod(shape[2:])).diag().reshape(-1, 1, *shape[2:])
    matrix = eval(call.source, torch_functions() | {"x": pixels}).flatten(1)
    return (cotangent.flatten(2) @ matrix.T).reshape(shape)


def assert_agrees(call, expected):
    """Our results are `expected`, or where that is `None`, we refuse the call too."""
    shapes = {name: f"{array.dtype}{list(array.shape)}" for name, array in call.arrays.items()}
    where = f"{call.source} with {shapes}"
    wide = any(array.dtype == np.float64 for array in call.arrays.values())
    with jax.enable_x64(wide), jax.default_matmul_precision("highest"):
        try:
            actual = run_ours(call)
        except (TypeError, ValueError) as error:
            assert expected is None, f"PyTorch accepts {where}, but we say: {error}"
            return
    assert expected is not None, f"PyTorch refuses {where}, but we accept it"
    assert actual.keys() == expected.keys(), where
    assert actual["value"].dtype == expected["value"].dtype, where
    for name, array in expected.items():
        support.assert_close(actual[name], array, what=f"the {name} in {where}")
