"""The kernels of sliding and adaptive pools."""

from jaxkernels._src.native import kernel
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.ops.pool import tables
from jaxkernels._src.ops.pool.native import pixels, planes
from jaxkernels._src.ops.pool.spec import AdaptiveSpec, PoolSpec
from jaxkernels._src.taps.native import kernels, reductions
from jaxkernels._src.taps.table import Taps

_Spec = PoolSpec | AdaptiveSpec


def _taps(spec: _Spec, *, average: bool) -> list[Taps]:
    if isinstance(spec, PoolSpec):
        return list(tables.sliding(spec).values())
    return list(tables.adaptive(spec, average=average).values())


def _is_global(spec: _Spec) -> bool:
    return isinstance(spec, AdaptiveSpec) and max(spec.outs) == 1


def _pool(reduction: reductions.Reduction, spec: _Spec, x: Ref, *results: Ref) -> None:
    if _is_global(spec) and spec.channels_first:
        planes.pool(reduction, x, results)
    else:
        taps = _taps(spec, average=reduction.adds)
        kernels.apply(reduction, taps, spec.channels_first, [x], results)


def forward(spec: _Spec, x: Ref, y: Ref) -> None:
    """An average."""
    _pool(reductions.Sum(), spec, x, y)


def transposed(spec: _Spec, g: Ref, gradient: Ref) -> None:
    taps = [axis.transposed for axis in _taps(spec, average=True)]
    kernels.apply(reductions.Sum(), taps, spec.channels_first, [g], [gradient])


def maximum(spec: _Spec, x: Ref, y: Ref) -> None:
    if _is_global(spec) and not spec.channels_first and x.shape[-1] >= kernel.target().lanes:
        pixels.maximum(x, y)
    else:
        _pool(reductions.Maximum(), spec, x, y)


def argmax(spec: _Spec, x: Ref, *results: Ref) -> None:
    _pool(reductions.Argmax(), spec, x, *results)


def route(spec: _Spec, g: Ref, indices: Ref, gradient: Ref) -> None:
    taps = [axis.transposed for axis in _taps(spec, average=False)]
    kernels.apply(reductions.Route(), taps, spec.channels_first, [g, indices], [gradient])
