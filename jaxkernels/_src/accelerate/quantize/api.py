"""Whole functions in 8-bit integers."""

from __future__ import annotations

import functools
import numbers
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxkernels._src.accelerate import api, prepared, tracing
from jaxkernels._src.accelerate.quantize import (
    calibration,
    integers,
    nans,
    networks,
    replay,
    search,
)
from jaxkernels._src.accelerate.quantize.networks import Network
from jaxkernels._src.accelerate.quantize.observation import Observations, Observing
from jaxkernels._src.accelerate.quantize.samples import Sample, Samples, compiled
from jaxkernels._src.accelerate.rewrite import rewrite
from jaxkernels._src.graph.equations import type_of


class Quantized(prepared.Prepared):
    """What `jaxkernels.quantize` returns."""

    error: float


def quantize(
    fun: Callable[..., Any], *weights: Any, samples: Iterable[Any], tolerance: float | None = 0.05
) -> Quantized:
    """What `prepare` returns, with convolutions and dense layers in int8.

    A value beyond the samples' range is clipped, but an example that holds a NaN or an infinity
    gives NaN. The result is an ordinary JAX program, which takes other shapes too, and can be
    exported or stored. It cannot be differentiated. Layers that would not gain, such as
    depthwise ones, stay float. `explain` gives each layer's type, and why.

    Args:
      fun: a function or a callable model, as for `prepare`.
      weights: its first arguments.
      samples: typical inputs, which are read once. Each is the one argument of `run`, or a tuple of
        its arguments. Sixteen are enough. They wait in a temporary file, and not in memory.
      tolerance: the layers that hurt most stay in floating point until `run.error` is at most this.
        `None` quantizes all that gain speed.

    Returns:
      `run`, for which `run(*args)` is close to `fun(*weights, *args)`. `run.error` is the relative
      L2 distance between the two on the samples, for the worst floating-point result.

    Examples:
      >>> import jax
      >>> import jaxkernels as jk
      >>> weight = jax.random.normal(jax.random.key(0), (64, 64))
      >>> samples = jax.random.normal(jax.random.key(1), (16, 32, 64))
      >>> run = jk.quantize(lambda weight, x: x @ weight, weight, samples=samples)
      >>> run.error < 0.02
      True
    """
    api.check_callable("quantize", fun)
    _check(samples, tolerance)
    plan: calibration.Plan = {}
    run = Quantized(fun, weights, rewrite, edit=functools.partial(_in_integers, plan))
    with tempfile.TemporaryFile() as file:
        kept, seen = Samples(file), Observations()
        traced = _observe(prepared.Prepared(fun, weights, rewrite), samples, kept, seen)
        whole = calibration.plan(traced, seen)
        chosen, run.error = search.within(tolerance, whole, traced, kept, _with_bar)
    plan.update(chosen)
    if not _has_integers(plan):
        why = (
            f"none can be in int8 within a tolerance of {tolerance}"
            if _has_integers(whole)
            else "it found no convolution or dense layer that would gain speed"
        )
        warnings.warn(f"quantize left every layer in floating point: {why}", stacklevel=2)
    return run


def _check(samples: object, tolerance: Any) -> None:
    is_iterable = isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
    if not is_iterable or isinstance(samples, Mapping | str):
        raise TypeError(
            f"samples must be an iterable of inputs, such as a list, got {type(samples).__name__}"
        )
    is_number = isinstance(tolerance, numbers.Real) or getattr(tolerance, "shape", None) == ()
    if tolerance is not None and (not is_number or isinstance(tolerance, bool)):
        raise TypeError(f"tolerance must be a number or None, got {tolerance!r}")
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be at least 0, got {tolerance}")


def _has_integers(plan: calibration.Plan) -> bool:
    return any(isinstance(choice, calibration.Rounded) for choice in plan.values())


def _with_bar(items: Iterable[Any], title: str) -> Iterable[Any]:
    from tqdm import tqdm  # It would slow down every `import jaxkernels`.

    # `None` shows the bar on a terminal only.
    bar: Iterable[Any] = tqdm(items, f"quantize: {title}", leave=False, disable=None)
    return bar


def _observe(
    exact: prepared.Prepared, samples: Iterable[Any], kept: Samples, seen: Observations
) -> list[Network]:
    """Fills `kept` and `seen`, and returns a network for each shape of sample."""
    observers: dict[prepared.PreparedProgram, tuple[int, Callable[..., Any]]] = {}
    found: list[Network] = []
    for number, sample in enumerate(_with_bar(samples, "observing")):
        program, arrays = exact.program(*(sample if type(sample) is tuple else [sample]))
        if any(isinstance(x, jax.core.Tracer) for x in (*program.trace.weights, *arrays)):
            raise TypeError(
                "quantize reads the values of its weights and samples, so call it outside `jit`, "
                "`grad` and `vmap`"
            )
        if not all(np.isfinite(x).all() for x in arrays if nans.is_float(jax.typeof(x))):
            raise ValueError(f"sample {number} holds a NaN or an infinity")
        if program not in observers:
            network = networks.of(program.trace.jaxpr, program.trace.weights)
            observers[program] = len(found), compiled(network, Observing(network, seen).run)
            found.append(network)
        place, observe = observers[program]
        kept.append(Sample(place, arrays, observe(*arrays)))
        jax.effects_barrier()
    if not found:
        raise ValueError("samples is empty: quantize needs typical inputs, and sixteen are enough")
    return found


def _in_integers(plan: calibration.Plan, trace: tracing.Trace) -> tracing.Trace:
    network = networks.of(trace.jaxpr, trace.weights)
    function = functools.partial(integers.run, network, plan)
    jaxpr, constants = replay.lean_trace(function, *map(type_of, network.arguments))
    return tracing.Trace(jaxpr, constants, trace.rebuild)
