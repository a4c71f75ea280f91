"""Races single layers of drawn shapes against plain `jit`. It needs nothing but JAX.

Usage: python -m benchmarks.plain [flags]
"""

import functools
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax.extend import core

import jaxkernels as jk
from benchmarks import contestant, drawn_layers, report, timing
from jaxkernels.bench import _table

# Those of the operands and of a product's sums, and how far the two results may be apart.
_TYPES = {
    "float32": (jnp.float32, None, 1e-3),
    "bfloat16": (jnp.bfloat16, None, 0.1),
    "float16": (jnp.float16, None, 0.02),
    "bfloat16_to_float32": (jnp.bfloat16, jnp.float32, 0.1),
    "int8": (jnp.int8, jnp.int32, 1e-5),
}
_CALLS = ("accelerate", "prepare", "gradient")
_ESTIMATED_MS = (0.1, 8)
_ATTEMPTS = 200

flags.DEFINE_integer("seed", 0, "With a draw's number and the next three flags, it fixes the draw.")
timing.define_subset("kinds", drawn_layers.KINDS, "Of layer.")
timing.define_subset("types", _TYPES, "Of the operands.")
timing.define_subset("calls", _CALLS, "How we are called.")
flags.DEFINE_integer("count", 100, "How many layers to draw.", lower_bound=1)
flags.DEFINE_integer("first", 0, "The number of the first draw.", lower_bound=0)
flags.adopt_module_key_flags(timing)
FLAGS = flags.FLAGS


def _estimated_ms(jaxpr: core.Jaxpr) -> float:
    """Plain JAX's time, roughly. Measuring it would make the draws depend on the machine."""
    total = 0.0
    for equation in jaxpr.eqns:
        size, name = sum(v.aval.size for v in equation.outvars), equation.primitive.name
        operands, options = [v.aval for v in equation.invars], equation.params
        total += sum(map(_estimated_ms, core.jaxprs_in_params(options)))
        total += (size + sum(operand.size for operand in operands)) / 2e7
        if name == "dot_general":
            depth = math.prod(operands[0].shape[i] for i in options["dimension_numbers"][0][0])
            total += size * depth / (1e7 if operands[0].dtype == jnp.int8 else 5e7)
        elif name == "conv_general_dilated":
            depth = operands[1].size / operands[1].shape[options["dimension_numbers"].rhs_spec[0]]
            grouped = options["feature_group_count"] * options["batch_group_count"] > 1
            total += size * depth / (5e5 if grouped or operands[0].dtype == jnp.int8 else 2e7)
        elif "window_dimensions" in options:
            total += size * math.prod(options["window_dimensions"]) / 1e6
    return total


def _function(layer: drawn_layers.Layer, sums: Any, call: str) -> Callable[..., Any]:
    def forward(weight: jax.Array, x: jax.Array) -> jax.Array:
        return layer.apply(weight, x, sums)

    def gradients(weight: jax.Array, x: jax.Array) -> Any:
        y, backward = jax.vjp(forward, weight, x)
        # A constant cotangent would be folded, and a norm's gradient along `y` is only rounding.
        return backward(jnp.abs(y))

    return gradients if call == "gradient" else forward


def _draw(number: int) -> tuple[dict[str, Any], drawn_layers.Layer]:
    rng = random.Random(f"{FLAGS.seed} {number}")
    for _ in range(_ATTEMPTS):
        kind, name, call = map(rng.choice, (FLAGS.kinds, FLAGS.types, FLAGS.calls))
        dtype, sums, _ = _TYPES[name]
        if (sums and kind not in drawn_layers.PRODUCTS) or (name, call) == ("int8", "gradient"):
            continue
        for _ in range(_ATTEMPTS):
            layer = drawn_layers.KINDS[kind](rng)
            shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in (layer.weight, layer.x)]
            try:
                jaxpr = jax.make_jaxpr(_function(layer, sums, call))(*shapes).jaxpr
            except TypeError:  # JAX has no gradient of a convolution with wider sums.
                break
            if _ESTIMATED_MS[0] <= _estimated_ms(jaxpr) <= _ESTIMATED_MS[1]:
                sizes = ["x".join(map(str, shape)) for shape in (layer.x, layer.weight) if shape]
                row = {"seed": FLAGS.seed, "draw": number, "kind": kind, "type": name, "call": call}
                workload = f"{layer.text}: {' by '.join(sizes)}"
                return row | {"workload": workload, "jax": jax.__version__}, layer
    raise app.UsageError(f"JAX has no layer of {FLAGS.kinds} in {FLAGS.types} for {FLAGS.calls}")


def _arguments(layer: drawn_layers.Layer, dtype: Any) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    if dtype == jnp.int8:
        return [jnp.asarray(rng.integers(-128, 128, s, np.int8)) for s in (layer.weight, layer.x)]
    weight, x = (rng.standard_normal(shape, np.float32) for shape in (layer.weight, layer.x))
    # Small weights keep float16's sums finite.
    return [jax.device_put(np.asarray(array, dtype)) for array in (weight / 16, x)]


def _race(row: report.Race) -> report.Race:
    (_, layer), (dtype, sums, allowed), call = _draw(row["draw"]), _TYPES[row["type"]], row["call"]
    function, (weight, x) = _function(layer, sums, call), _arguments(layer, dtype)
    ours = jk.prepare(function, weight) if call == "prepare" else jax.jit(jk.accelerate(function))
    entries = {
        report.OURS: (ours, (x,) if call == "prepare" else (weight, x)),
        report.PLAIN: (jax.jit(function), (weight, x)),
    }

    def run(name: str) -> Any:
        jitted, args = entries[name]
        return jax.block_until_ready(jitted(*args))

    results = (jax.tree.leaves(run(name)) for name in entries)
    distance = float(np.max([contestant.distance(*pair) for pair in zip(*results, strict=True)]))
    return {
        "distance": distance,
        "agrees": distance <= allowed,
        "ms": timing.fastest({name: functools.partial(run, name) for name in entries}),
        "temporary_bytes": {
            name: jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes
            for name, (jitted, args) in entries.items()
        },
    }


def _cells(race: report.Race) -> dict[str, str]:
    return {
        **{key: str(race[key]) for key in ("draw", "kind", "workload", "type", "call")},
        "over plain JAX": report.format_ratio(report.speed(race, report.PLAIN)),
        "its ms": f"{race['ms'][report.PLAIN]:.3g}",
        "temp MB": report.megabytes(race["temporary_bytes"][report.OURS]),
        "its temp MB": report.megabytes(race["temporary_bytes"][report.PLAIN]),
        "distance": f"{race['distance']:.1e}",
    }


def _tables(races: Sequence[report.Race]) -> str:
    races = sorted(races, key=lambda race: report.speed(race, report.PLAIN))
    return f"{_table.markdown([*map(_cells, races)])}\n\n{report.plain_summary(races)}"


def main(argv: Sequence[str]) -> None:
    timing.set_up(argv)
    if not (FLAGS.kinds and FLAGS.types and FLAGS.calls):
        raise app.UsageError("--kinds, --types and --calls may not be empty")
    plan = [_draw(number)[0] for number in range(FLAGS.first, FLAGS.first + FLAGS.count)]
    timing.run("benchmarks.plain", (), plan, _race, _tables)


if __name__ == "__main__":
    FLAGS.set_default("rounds", 3)
    app.run(main)
