"""Finds the layers that have to stay in floating point."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src.accelerate.quantize import integers, samples
from jaxkernels._src.accelerate.quantize.calibration import Plan, Rounded
from jaxkernels._src.accelerate.quantize.layers import LinearLayer
from jaxkernels._src.accelerate.quantize.networks import Network
from jaxkernels._src.accelerate.quantize.replay import Replay
from jaxkernels._src.accelerate.quantize.samples import Sample, Samples

# Shows the progress through some items, under a title.
Progress = Callable[[Iterable[Any], str], Iterable[Any]]

# Ranking runs the network once for each layer and each of so many samples.
_PROBES = 4
# Every attempt compiles a program, so each aims this far under the tolerance.
_MARGIN = 0.95


def within(
    tolerance: float | None, plan: Plan, networks: Sequence[Network], kept: Samples, show: Progress
) -> tuple[Plan, float]:
    """`plan`, less the layers that hurt most, and its error."""
    harm: dict[Hashable, float] = {}
    for attempt in itertools.count():
        error = _error(plan, networks, show(kept, "measuring"))
        left = [key for key, choice in plan.items() if isinstance(choice, Rounded)]
        if tolerance is None or error <= tolerance or not left:
            break
        harm = harm or _harm(plan, left, networks, kept, show)
        left.sort(key=harm.__getitem__, reverse=True)
        # The layers' errors are nearly independent, so their squares add up.
        remaining = np.cumsum([harm[key] ** 2 for key in reversed(left)])
        allowed = remaining[-1] * (_MARGIN * tolerance / error) ** 2
        count = max(int(np.sum(remaining > allowed)), 2 ** max(attempt - 1, 0))
        plan = plan | {
            key: f"alone it makes an error of {harm[key]:.2g}, too much of the tolerance"
            for key in left[:count]
        }
    return plan, error


def _error(plan: Plan, networks: Sequence[Network], kept: Iterable[Sample]) -> float:
    programs = [samples.compiled(n, functools.partial(integers.run, n, plan)) for n in networks]
    return samples.error((programs[own.network](*own.arrays), own.results) for own in kept)


class _Simulating(Replay):
    """Rounds in floating point. Arguments say which layers do, so one program serves for all."""

    setting: tuple[Plan, dict[Hashable, Any]]

    def layer(self, layer: LinearLayer) -> Any:
        plan, switches = self.setting
        x = self.read(layer.x)
        if not isinstance(rounded := plan.get(layer.key), Rounded):
            return layer.apply(x, self.read(layer.eqn.invars[layer.side]))
        is_on, weight, offset = switches[layer.key]
        step, zero = rounded.grid.step[layer.inputs], rounded.grid.zero[layer.inputs]
        code = integers.nearest_code(integers.multiply_add(x, 1 / step, zero), rounded.grid.dtype)
        near = integers.multiply_add(code, step, -zero * step).astype(x.dtype)
        y = layer.apply(jnp.where(is_on, near, x), weight)
        return y + offset.reshape(layer.outputs.shape).astype(y.dtype)


def _switch(layer: LinearLayer, rounded: Any = None) -> Any:
    """The arguments that leave `layer` exact, or make it as `rounded`."""
    weight, offset = layer.weight, np.zeros(layer.outputs.size)
    if rounded:
        groups, _, width, _ = layer.shape
        codes = rounded.weight.transpose(layer.order).reshape(layer.shape)
        matrix = codes * rounded.step.reshape(groups, -1, 1, 1)
        offset = rounded.offset + layer.response(matrix, rounded.grid.zero)
        matrix /= rounded.grid.step.reshape(groups, 1, width, 1)
        weight = layer.as_weight(matrix).astype(weight.dtype)
    return jax.device_put((np.bool_(bool(rounded)), weight, offset.astype(np.float32)))


def _harm(
    plan: Plan, keys: list[Hashable], networks: Sequence[Network], kept: Samples, show: Progress
) -> dict[Hashable, float]:
    """The error that each of these layers makes when it alone is in integers."""
    layers = {own.key: own for n in networks for inner in n.nested() for own in inner.layers}
    exact = [_switch(layers[key]) for key in keys]

    @functools.cache
    def program(number: int) -> Callable[..., Any]:
        def simulate(*args: Any) -> list[Any]:
            switches = dict(zip(keys, args[-1], strict=True))
            return _Simulating(networks[number], (plan, switches)).run(*args[:-1])

        return samples.compiled(networks[number], simulate, exact)

    probes = [*itertools.islice(kept, 0, None, -(-len(kept) // _PROBES))]
    wanted = [program(probe.network)(*probe.arrays, exact) for probe in probes]
    harm = {}
    for place, key in enumerate(show(keys, "ranking layers")):
        switches = [*exact[:place], _switch(layers[key], plan[key]), *exact[place + 1 :]]
        results = (program(probe.network)(*probe.arrays, switches) for probe in probes)
        harm[key] = min(samples.error(zip(results, wanted, strict=True)), 1e9)
    return harm
