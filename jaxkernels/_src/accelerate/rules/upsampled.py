"""Runs a 1x1 or dense layer before the upsampling that it reads, where there are fewer pixels.

One mixes the channels of each pixel, and the other the pixels of each channel, so they commute.
A segmentation head often reads several upsampled images side by side, which become a sum.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.accelerate.rules.resize_steps import Step
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, kind, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.taps.table import Taps

# Resizing an element, and storing it, takes as long as so many multiplications.
_RESIZE_COST = 32


class _Axes(NamedTuple):
    """The summed axis of the image and of the weight, and where the image's other axes end up."""

    image: int
    weight: int
    in_result: dict[int, int]


def _axes(eqn: JaxprEqn) -> _Axes | None:
    """Those of a layer that takes each pixel of its first operand by itself."""
    params, (image, weight) = eqn.params, map(type_of, eqn.invars)
    if kind(eqn) == "dot_general":
        (left, right), (batch, _) = params["dimension_numbers"]
        free = [axis for axis in range(image.ndim) if axis not in left]
        is_plain = len(left) == 1 and not batch
        return _Axes(left[0], right[0], {a: i for i, a in enumerate(free)}) if is_plain else None
    lhs, rhs, out = params["dimension_numbers"]
    ones = [weight.shape[axis] for axis in rhs[2:]]
    ones += [*params["window_strides"], *params["lhs_dilation"]]
    ones += [params["feature_group_count"], params["batch_group_count"]]
    is_plain = all(n == 1 for n in ones) and not any(map(any, params["padding"]))
    places = {a: b for a, b in zip(lhs, out, strict=True) if a != lhs[1]}
    return _Axes(lhs[1], rhs[1], places) if is_plain else None


def _private_resize(graph: Graph, atom: Atom, resizes: Mapping[Var, Step]) -> Step | None:
    """The resize that gives `atom`, through any transposes, if nothing else reads it."""
    if not (isinstance(atom, Var) and graph.only_user(atom)):
        return None
    if not (transpose := graph.producer(atom, "transpose")):
        return resizes.get(atom)
    step, order = (
        _private_resize(graph, transpose.invars[0], resizes),
        transpose.params["permutation"],
    )
    return step and step._replace(order=tuple(step.order[axis] for axis in order))


def commuted(
    graph: Graph,
    eqn: JaxprEqn,
    resizes: Mapping[Var, Step],
    resize: Callable[[Mapping[int, Taps], jax.Array], jax.Array],
) -> Replacement | None:
    """`resizes` are those that kernels take, and `resize` runs one."""
    if kind(eqn) not in ("conv_general_dilated", "dot_general") or not (axes := _axes(eqn)):
        return None
    (x, weight), parts = eqn.invars, eqn.invars[:1]
    if (joined := graph.producer(x, "concatenate")) and joined.params["dimension"] == axes.image:
        parts = joined.invars
    inputs = type_of(x).shape[axes.image]

    def moved(part: Atom) -> Step | None:
        step = _private_resize(graph, part, resizes)
        if not step or step.order[axes.image] in step.tables or not graph.only_user(x):
            return None
        # In a narrower type, the sums would be rounded once more for each part.
        if {type_of(a).dtype for a in (step.image, x, weight, *eqn.outvars)} != {np.dtype("f4")}:
            return None
        places = [axes.in_result[step.order.index(axis)] for axis in step.tables]
        if max(places) - min(places) != max(step.tables) - min(step.tables):
            return None
        own, outputs = type_of(part).shape[axes.image], type_of(weight).size // inputs
        saved = own * outputs * (1 - math.prod(t.size / t.out for t in step.tables.values()))
        return step if saved > _RESIZE_COST * max(outputs * (1 + bool(joined)) - own, 0) else None

    if not any(steps := [*map(moved, parts)]):
        return None

    def run(weight: jax.Array, *images: jax.Array) -> Any:
        sizes = [type_of(part).shape[axes.image] for part in parts]
        weights = lax.split(weight, sizes, axes.weight)
        terms = []
        for step, image, own in zip(steps, images, weights, strict=True):
            if step:
                sums = eqn.primitive.bind(lax.transpose(image, step.order), own, **eqn.params)
                tables = {axes.in_result[step.order.index(a)]: t for a, t in step.tables.items()}
                terms.append(resize(tables, sums))
        if kept := [i for i, step in enumerate(steps) if not step]:
            image = jnp.concatenate([images[i] for i in kept], axes.image)
            own = jnp.concatenate([weights[i] for i in kept], axes.weight)
            terms.append(eqn.primitive.bind(image, own, **eqn.params))
        return sum(terms[1:], terms[0])

    images = [step.image if step else part for step, part in zip(steps, parts, strict=True)]
    return Replacement(run, [weight, *images])
