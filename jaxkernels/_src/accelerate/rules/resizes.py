"""Takes over resizes and their gradients, however they are written.

Each equation that resamples along an axis is read as a tap table. Those along neighbouring axes
join into one kernel, and so do the gathers of one image that are weighed and added.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src import arguments
from jaxkernels._src.accelerate.rules import images, match, resize_steps, upsampled
from jaxkernels._src.accelerate.rules.match import Context
from jaxkernels._src.accelerate.rules.resize_steps import Resize
from jaxkernels._src.expr import operations
from jaxkernels._src.graph import building, views
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.constants import Constants
from jaxkernels._src.graph.equations import Atom, kind, type_of
from jaxkernels._src.taps.native import layer, limits
from jaxkernels._src.taps.table import Taps

# Shorter rows leave the vectors mostly empty.
_SHORT_ROW = 8
# XLA picks pixels of so many channels at the speed of memory.
_LONG_COPY = 32


def _are_equal(a: Taps, b: Taps) -> bool:
    return np.array_equal(a.index, b.index) and np.array_equal(a.weight, b.weight)


def _added(a: Taps, b: Taps, sign: int) -> Taps:
    index, weight = np.hstack([a.index, b.index]), np.hstack([a.weight, sign * b.weight])
    return Taps.from_entries((a.out, a.size), np.arange(a.out)[:, None], index, weight)


class _Finder:
    def __init__(self, context: Context) -> None:
        self._graph, self._constants = context.graph, Constants(context.graph)
        self.found: dict[Var, Resize] = {}
        for eqn in self._graph.eqns:
            is_weight = eqn.outvars and context.is_weight(eqn.outvars[0])
            if not is_weight and (resize := self._read(eqn)):
                self.found[eqn.outvars[0]] = resize

    def _read(self, eqn: JaxprEqn) -> Resize | None:
        name = kind(eqn)
        if name in ("add", "sub"):
            return self._sum(eqn)
        if name == "mul":
            return self._weighed(*eqn.invars) or self._weighed(*eqn.invars[::-1])
        if name not in resize_steps.READERS or eqn.outvars[0] in self._constants:
            return None
        step = resize_steps.READERS[name](eqn, self._graph, self._constants)
        return step and self._joined(step._replace(kinds=frozenset([name])))

    def _joined(self, step: Resize) -> Resize:
        """`step`, of the image before any transposes, and before other axes were resized."""
        while transpose := self._graph.producer(step.image, "transpose"):
            step = step.after(Resize(transpose.invars[0], {}, transpose.params["permutation"]))
        if earlier := self._of(step.image):
            both = step.after(earlier)
            is_apart = len(both.tables) == len(step.tables) + len(earlier.tables)
            is_alike = type_of(both.image).dtype == type_of(step.image).dtype
            if is_apart and is_alike and max(both.tables) - min(both.tables) < arguments.MAX_RANK:
                return both
        return step

    def _of(self, atom: Atom) -> Resize | None:
        return self.found.get(atom) if isinstance(atom, Var) else None

    def _gathered(self, atom: Atom) -> Resize | None:
        resize, is_float = self._of(atom), str(getattr(atom.aval, "dtype", "")) in operations.FLOATS
        return resize if resize and is_float and resize.kinds == {"gather"} else None

    def _weighed(self, image: Atom, factor: Atom) -> Resize | None:
        """A gather times constants that differ along one of its indexed axes."""
        if not (step := self._gathered(image)) or factor not in self._constants:
            return None
        shape = type_of(image).shape
        if np.broadcast_shapes(type_of(factor).shape, shape) != shape:
            return None
        source, view = self._graph.source(factor, views.broadcast(type_of(factor).shape, shape))
        shaped = view.reshaped(shape)
        axes = [axis for axis, stride in enumerate(shaped.strides) if stride] if shaped else []
        if len(axes) != 1 or not shaped or not (taps := step.tables.get(step.order[axes[0]])):
            return None
        places = shaped.transposed(axes).at(np.arange(taps.out))
        weight = taps.weight * self._constants[source].reshape(-1, 1)[places].astype(float)
        if not np.isfinite(weight).all():
            return None
        tables = step.tables | {step.order[axes[0]]: Taps.from_slots(taps.size, taps.index, weight)}
        return step._replace(tables=tables)

    def _sum(self, eqn: JaxprEqn) -> Resize | None:
        """Of two gathers from one image, which differ along one axis."""
        a, b = map(self._gathered, eqn.invars)
        if not (a and b) or a.image is not b.image or a.order != b.order:
            return None
        shapes = {type_of(atom).shape for atom in eqn.invars}
        if len(shapes) > 1 or a.tables.keys() != b.tables.keys():
            return None
        axes = [axis for axis in a.tables if not _are_equal(a.tables[axis], b.tables[axis])]
        if len(axes) != 1:
            return None
        taps = _added(a.tables[axes[0]], b.tables[axes[0]], 1 if kind(eqn) == "add" else -1)
        return a._replace(tables=a.tables | {axes[0]: taps})


def _refusal(eqn: JaxprEqn, resize: Resize, context: Context) -> str | None:
    tables, (result,) = resize.tables, eqn.outvars
    x, y = type_of(resize.image), type_of(result)
    if resize.kinds <= {"broadcast_in_dim", "reduce_sum", "reshape"}:
        is_joined = {*map(kind, context.graph.users(result))} == {"concatenate"}
        # Along one axis, it is more often the heads of attention or the groups of a norm.
        if len(tables) == 1 or (is_joined and kind(eqn) == "reshape"):
            return "a sweep takes it without a pass of its own"
    is_copy = all(taps.only_selects for taps in tables.values()) and x.dtype == y.dtype
    are_floats = {str(x.dtype), str(y.dtype)} <= {*operations.FLOATS}
    if not (are_floats or (is_copy and x.dtype in limits.BYTES)):
        return f"the kernels do not resize {x.dtype} to {y.dtype}"
    if max(tables) - min(tables) >= arguments.MAX_RANK or not x.size:
        return f"the kernels take 1 to {arguments.MAX_RANK} neighbouring axes"
    if max(x.size, y.size) > arguments.MAX_IMAGE_ELEMENTS:
        return "it has more than 2**31 - 1 elements"
    last = tables[max(tables)]
    channels = math.prod(x.shape[max(tables) + 1 :])
    if max(last.size, last.out) * channels < _SHORT_ROW:
        return "its rows are too short for vectors"
    if is_copy and resize.kinds == {"gather"} and y.size < x.size and channels >= _LONG_COPY:
        return "XLA is as fast"
    reason = limits.table_refusal((taps.size, taps.out, taps.slots) for taps in tables.values())
    return reason or match.refusal(eqn, is_tiny=x.size + y.size <= images.FEW_ELEMENTS)


def _resized(context: Context, dtype: Any, tables: Mapping[int, Taps], x: jax.Array) -> jax.Array:
    spatial = images.Spatial.of(x.shape, [*tables], context)
    axes = range(spatial.first, spatial.first + spatial.rank)
    own = [tables.get(axis) or Taps.identity(x.shape[axis]) for axis in axes]
    return spatial.apply(functools.partial(layer.run, "resize", own, dtype, adds=True), x)


def taken(context: Context) -> Jaxpr:
    """The program with its resizes on kernels. Those refused keep their products or gathers."""
    graph = context.graph
    resizes = {
        result: resize
        for result, resize in _Finder(context).found.items()
        if (eqn := graph.producer(result)) and not _refusal(eqn, resize, context)
    }

    def rule(_: Any, eqn: JaxprEqn) -> Replacement | None:
        if not (resize := resizes.get(eqn.outvars[0]) if eqn.outvars else None):
            in_float32 = functools.partial(_resized, context, np.dtype(np.float32))
            return upsampled.commuted(graph, eqn, resizes, in_float32)
        run = functools.partial(_resized, context, type_of(eqn.outvars[0]).dtype, resize.tables)
        return Replacement(lambda x: lax.transpose(run(x), resize.order), [resize.image])

    return building.rewritten(graph.jaxpr, rule) if resizes else graph.jaxpr
