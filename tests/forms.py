"""Forces an operator into one of its forms. No other test file knows how forms are chosen.

Left alone, the small inputs of a test would reach only the form that compiles fastest.
"""

import contextlib
import dataclasses
from unittest import mock

import jax

from jaxkernels._src import dispatch
from jaxkernels._src.conv import cpu as conv_cpu
from jaxkernels._src.conv import plan
from jaxkernels._src.deform_conv import cpu as deform_cpu

# Part of every jit's cache key, so that a trace of one form is never reused for another.
_form = jax.make_user_context(None)

# For each axis of conv3d, the outputs in one Winograd tile; 1 is direct convolution.
WINOGRAD_PLANS = ((4, 4, 4), (2, 2, 2), (1, 4, 2), (2, 1, 1))
# One that lets a NaN reach outputs whose windows do not hold it.
SPREADING_PLAN = (1, 1, 4)
# The operations of lowered StableHLO that only the CPU forms use.
CPU_ONLY_OPERATIONS = ("inlineable", "stablehlo.while")


@contextlib.contextmanager
def portable():
    """What a GPU or TPU runs, on the default device."""

    def take_default(*arrays, default, **_):
        return default(*arrays)

    with _form("portable"), mock.patch.object(dispatch, "by_platform", take_default):
        yield


@contextlib.contextmanager
def cpu():
    """What a CPU runs for large inputs."""
    with (
        _form("cpu"),
        jax.default_device(jax.devices("cpu")[0]),
        mock.patch.object(conv_cpu, "_FEW_PRODUCTS", 0),
        mock.patch.object(deform_cpu, "_FEW_SAMPLES", 0),
    ):
        yield


@contextlib.contextmanager
def tiny_blocks():
    """The convolutions' CPU forms, looping over several blocks of which the last overlaps."""
    fill_block = plan.blocked

    def two_tiles(*args):
        return tuple(dataclasses.replace(t, tiles=min(t.tiles, 2)) for t in fill_block(*args))

    with (
        cpu(),
        _form("tiny_blocks"),
        mock.patch.object(plan, "blocked", two_tiles),
        mock.patch.object(deform_cpu, "_block_pixels", lambda spec, _: spec.pixels * 2 // 5 + 1),
    ):
        yield


@contextlib.contextmanager
def winograd(tiles, form="cpu"):
    """conv3d with one of `WINOGRAD_PLANS`, wherever its precision allows Winograd at all."""

    def choose(spec, batch):
        return plan.blocked(spec, batch, tiles if plan.allows_winograd(spec) else (1, 1, 1))

    with use(form), _form((form, tiles)), mock.patch.object(plan, "choose", choose):
        yield


_BY_NAME = {
    "automatic": contextlib.nullcontext,
    "portable": portable,
    "cpu": cpu,
    "tiny_blocks": tiny_blocks,
}
# The forms of pooling and interpolation, and those of the two convolutions.
PLAIN = ("portable", "cpu")
BLOCKED = (*PLAIN, "tiny_blocks")


def use(name):
    """The context manager of the form called `name`; `"automatic"` forces nothing."""
    return _BY_NAME[name]()
