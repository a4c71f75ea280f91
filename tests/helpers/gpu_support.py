"""What the tests of the GPU kernels share."""

import functools
import unittest
from unittest import mock

import jax
import support

from jaxkernels._src.pallas.gpu import launch

on_gpu = unittest.skipUnless(jax.default_backend() == "gpu", "Needs an NVIDIA GPU.")


@functools.cache
def _quick_compilation():
    """Options that shorten compiling, which is nearly all that an interpreted kernel costs."""
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    older_emitters = options | {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0).lower().compile(older_emitters)
    except jax.errors.JaxRuntimeError:
        return options
    return older_emitters


def jit(function):
    return jax.jit(function, compiler_options=_quick_compilation())


def assert_training_lowers(function, arrays):
    """For a card, with this JAX's backend; no plugin is needed. Returns the trace's `lower`."""
    lower = jax.jit(jax.value_and_grad(lambda a: function(a).sum())).trace(arrays).lower
    text = lower(lowering_platforms=("cuda",)).as_text()
    call = {"mosaic": "@mosaic_gpu", "triton": "xla.gpu.triton"}[launch.compiler()]
    assert text.count(call) >= 2, f"a forward or a backward {call} is missing"
    return lower


class Interpreted:
    implementation = "interpret_gpu"

    def setUp(self):
        super().setUp()
        self.compile_quickly()
        plain = support.value_and_gradients

        def quick(function, *args):
            return jit(functools.partial(plain, function))(*args)

        self.enter_context(mock.patch.object(support, "value_and_gradients", quick))
