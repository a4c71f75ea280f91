"""Forces an operator into one of its forms. No other test file knows how forms are chosen.

Left alone, the small inputs of a test would reach only the form that compiles fastest.
"""

import contextlib
import functools
from unittest import mock

import jax

from jaxkernels._src import dispatch
from jaxkernels._src.expr import storage
from jaxkernels._src.native import choice, launch, target
from jaxkernels._src.ops.conv import plan
from jaxkernels._src.ops.conv.native import bands
from jaxkernels._src.ops.interpolate import xla as resize
from jaxkernels._src.sampler import blocks
from jaxkernels._src.taps import gathers
from jaxkernels._src.taps import products as banded
from jaxkernels._src.taps.native import kernels as rows

# Part of every jit's cache key, so that a trace of one form is never reused for another.
_form = jax.make_user_context(None)

# Those of AVX-512, AVX2 and NEON. LLVM compiles each for any processor. The threads are those that
# the work is planned for, whatever the size of XLA's pool.
TARGETS = {
    16: target.Target(
        lanes=16,
        registers=32,
        threads=7,
        checked=True,
        extensions=frozenset({"avx512bf16", "avx512vnni", "avx512bw"}),
    ),
    8: target.Target(
        lanes=8, registers=16, threads=2, checked=True, extensions=frozenset({"avx2"})
    ),
    4: target.Target(
        lanes=4,
        registers=32,
        threads=3,
        checked=True,
        is_neon=True,
        extensions=frozenset({"bf16", "dotprod"}),
    ),
}


@contextlib.contextmanager
def portable(platform="gpu"):
    """What a GPU or a TPU runs, on the default device."""

    def take(*arrays, default, **forms):
        return (default if dispatch.any_empty(arrays) else forms.get(platform, default))(*arrays)

    with _form(platform), mock.patch.object(dispatch, "by_platform", take):
        yield


@contextlib.contextmanager
def computed_taps():
    """`portable`, as for an axis so long that the program computes a resize's taps."""
    with portable(), _form("computed_taps"), mock.patch.object(resize, "_MAX_TABLE_ENTRIES", 0):
        yield


@contextlib.contextmanager
def halved():
    """`portable`, as for a narrow image so large that it is resized half at a time."""
    with portable(), _form("halved"), mock.patch.object(gathers, "_HALVED_ELEMENTS", 0):
        yield


@contextlib.contextmanager
def tpu_banded():
    """What a TPU runs for an axis that it multiplies a block at a time."""
    with (
        portable("tpu"),
        _form("tpu_banded"),
        mock.patch.object(banded, "_MAX_ENTRIES", 24),
        mock.patch.object(banded, "_MAX_SLICES", 1),
    ):
        yield


@contextlib.contextmanager
def _on_cpu(name, implementation):
    with (
        _form(name),
        jax.default_device(jax.devices("cpu")[0]),
        mock.patch.object(choice, "preferred_implementation", lambda: implementation),
    ):
        yield


@contextlib.contextmanager
def cpu():
    """What XLA runs on a CPU for large inputs."""
    with _on_cpu("cpu", "xla"), mock.patch.object(choice, "FEW_PRODUCTS", 0):
        yield


@contextlib.contextmanager
def tiny_blocks():
    """The same, looping over several blocks of which the last overlaps."""
    with (
        cpu(),
        _form("tiny_blocks"),
        mock.patch.object(blocks, "_size", lambda queries, *_: queries * 2 // 5 + 1),
    ):
        yield


@contextlib.contextmanager
def planned_for(processor):
    """The native kernels at any size, as that `Target` runs them."""
    with _on_cpu(processor, "native"), mock.patch.object(target, "current", lambda: processor):
        yield


def native(lanes=8):
    """The native kernels at any size, in their checked build."""
    return planned_for(TARGETS[lanes])


@contextlib.contextmanager
def whole_networks(lanes):
    """`native`, with sweeps and bands for small images too."""
    with (
        native(lanes),
        _form(("whole_networks", lanes)),
        mock.patch.object(storage, "_LEAST_SIZE", 256),
        mock.patch.object(bands, "_LEAST_VALUES", 0),
        mock.patch.object(bands, "_MAX_OVERLAP", 4),
        mock.patch.object(bands, "_BAND_PIXELS", 24),
        mock.patch.object(launch, "_prepare", launch._prepare.__wrapped__),
    ):
        yield


@contextlib.contextmanager
def winograd(lanes, suits):
    """`native`, with the fastest Winograd plan that `suits`, however small the call."""

    def choose(plans, _):
        return min(filter(suits, plans), key=lambda plan: plan.cycles, default=None)

    with (
        native(lanes),
        _form((lanes, suits)),
        mock.patch.object(plan, "_fastest", choose),
        mock.patch.object(launch, "_prepare", launch._prepare.__wrapped__),
    ):
        yield


@contextlib.contextmanager
def separable(lanes, form):
    """`native`, with pools and resizes `"direct"`, `"buffered"` or `"permuted"` where that runs."""
    with (
        native(lanes),
        _form((lanes, form)),
        mock.patch.object(rows, "_fastest", lambda forms: form if form in forms else "buffered"),
        mock.patch.object(launch, "_prepare", launch._prepare.__wrapped__),
    ):
        yield


_BY_NAME = {
    "automatic": contextlib.nullcontext,
    "portable": portable,
    "tpu": functools.partial(portable, "tpu"),
    "computed_taps": computed_taps,
    "tpu_banded": tpu_banded,
    "cpu": cpu,
    "tiny_blocks": tiny_blocks,
    "native": native,
    "native16": functools.partial(native, 16),
    "native4": functools.partial(native, 4),
}
# The XLA forms of most operators, those of the operators that sample, and the native ones.
PLAIN = ("portable", "cpu")
BLOCKED = (*PLAIN, "tiny_blocks")
# Those of the operators that apply tap tables.
TABLES = ("cpu", "tpu", "tpu_banded")
NATIVE = ("native", "native16", "native4")


def use(name):
    """The context manager of the form called `name`; `"automatic"` forces nothing."""
    return _BY_NAME[name]()
