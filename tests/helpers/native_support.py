"""Runs native kernels with their gradients, and reads which ones a program holds."""

import re

import jax
import support


def kernels(lowered):
    """The label of each native call in a lowered program: its operator, then its algorithms."""
    return re.findall(r'@jaxkernels_native_v3\(.*?name = "(.*?)"', lowered.as_text())


def kernels_of(function, *args):
    return kernels(jax.jit(function).lower(*args))


def run_with_gradients(function, arrays, cotangent):
    """`function(**arrays)`, the gradient of each array, and the kernels that computed them."""

    def run(arrays, cotangent):
        y, pull = jax.vjp(lambda arrays: function(**arrays), arrays)
        return y, pull(cotangent.astype(y.dtype))[0]

    lowered = jax.jit(run).lower(arrays, cotangent)
    return *lowered.compile()(arrays, cotangent), kernels(lowered)


def assert_same(actual, expected):
    """Two results of `run_with_gradients`, element by element."""
    support.assert_close(actual[0], expected[0], what="the result")
    for name, gradient in actual[1].items():
        support.assert_close(gradient, expected[1][name], what=f"the gradient of {name}")
