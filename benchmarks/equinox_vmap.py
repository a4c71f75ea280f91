"""Times Equinox layers on CPU under per-example `vmap`, and called once on the whole batch.

Usage: python -m benchmarks.equinox_vmap [flags]
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from absl import app, flags

import jaxkernels as jk
from benchmarks import report, timing
from benchmarks.contestant import Contestant, check_agreement
from jaxkernels.bench import _table

_CHW: dict[str, Any] = {"data_format": "channels_first"}
_SHAPE = (8, 64, 56, 56)
_MAPPED, _BATCHED = "vmap", "batched"


class Conv(eqx.Module):
    stock: eqx.nn.Conv2d

    def __init__(self, inputs: int, outputs: int, groups: int = 1):
        self.stock = eqx.nn.Conv2d(inputs, outputs, 3, groups=groups, key=jax.random.key(0))

    def __call__(self, x: jax.Array) -> jax.Array:
        weight, bias = self.stock.weight, self.stock.bias.ravel()
        return jk.conv2d(x, weight, bias, padding=1, groups=self.stock.groups, **_CHW)


class DeformConv(eqx.Module):
    offsets: Conv
    weight: jax.Array

    def __init__(self, channels: int):
        self.offsets, self.weight = Conv(channels, 18), Conv(channels, channels).stock.weight

    def __call__(self, x: jax.Array) -> jax.Array:
        return jk.deform_conv2d(x, self.offsets(x), self.weight, padding=1, **_CHW)


def _without_parameters(operator: Callable[..., jax.Array], **options: Any) -> Any:
    return lambda _: eqx.nn.Lambda(functools.partial(operator, **options, **_CHW))


# From the number of channels to a layer, which takes one example or a batch alike.
LAYERS: dict[str, Callable[[int], Any]] = {
    "conv2d": lambda channels: Conv(channels, channels),
    "depthwise conv2d": lambda channels: Conv(channels, channels, groups=channels),
    "deform_conv2d": DeformConv,
    "max_pool": _without_parameters(jk.max_pool, window=(3, 3), stride=2, padding=1),
    "avg_pool": _without_parameters(jk.avg_pool, window=(2, 2), stride=2),
    "global_avg_pool": _without_parameters(jk.global_avg_pool, rank=2),
    "interpolate": _without_parameters(jk.interpolate, scale=(2, 2), method="linear"),
}


def step(layer: Any, x: jax.Array, *, mapped: bool, training: bool) -> list[jax.Array]:
    """The output, and in training the gradient of every parameter and of `x`."""

    def forward(layer: Any, x: jax.Array) -> jax.Array:
        return jax.vmap(layer)(x) if mapped else layer(x)

    if not training:
        return [forward(layer, x)]
    y, pull = eqx.filter_vjp(forward, layer, x)
    return [y, *jax.tree.leaves(pull(y))]


def _race(name: str, mode: str) -> dict[str, Any]:
    layer, x = LAYERS[name](_SHAPE[1]), jax.random.normal(jax.random.key(1), _SHAPE, jnp.float32)
    parameters, static = eqx.partition(layer, eqx.is_array)

    def contestant(side: str) -> Contestant:
        options = {"mapped": side == _MAPPED, "training": mode == "training"}
        jitted = jax.jit(lambda parameters, x: step(eqx.combine(parameters, static), x, **options))
        return Contestant(
            side,
            lambda: jax.block_until_ready(jitted(parameters, x)),
            lambda results: {f"result {i}": array for i, array in enumerate(results)},
        )

    field = [contestant(_MAPPED), contestant(_BATCHED)]
    check_agreement(field, lambda _: 1e-5)
    return {"workload": name, "mode": mode, "ms": timing.fastest({c.name: c.run for c in field})}


def _cells(race: report.Race) -> dict[str, str]:
    ms = race["ms"]
    return {
        "layer": race["workload"],
        "mode": race["mode"],
        "batched ms": f"{ms[_BATCHED]:.2f}",
        "vmap ms": f"{ms[_MAPPED]:.2f}",
        "vmap's speed": f"{ms[_BATCHED] / ms[_MAPPED]:.2f}x",
    }


def main(argv: Sequence[str]) -> None:
    names = timing.chosen(argv, flags.FLAGS.only, LAYERS)
    timing.set_up()
    races = list(itertools.starmap(_race, itertools.product(names, ("forward", "training"))))
    timing.record("benchmarks.equinox_vmap", {"equinox": eqx.__version__}, races)
    print(_table.markdown(list(map(_cells, races))))


if __name__ == "__main__":
    flags.DEFINE_string("only", "", f"An expression to find in: {'; '.join(LAYERS)}.")
    flags.adopt_module_key_flags(timing)
    app.run(main)
