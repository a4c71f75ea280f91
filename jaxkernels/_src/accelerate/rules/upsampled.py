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

from jaxkernels._src.accelerate.rules.resize_steps import Resize
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, kind, size_of, type_of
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


def _private_resize(graph: Graph, atom: Atom, resizes: Mapping[Var, Resize]) -> Resize | None:
    """The resize that gives `atom`, through any transposes, if nothing else reads it."""
    if not (isinstance(atom, Var) and graph.only_user(atom)):
        return None
    if not (transpose := graph.producer(atom, "transpose")):
        return resizes.get(atom)
    earlier = _private_resize(graph, transpose.invars[0], resizes)
    return earlier and Resize(atom, {}, transpose.params["permutation"]).after(earlier)


def commuted(
    graph: Graph,
    eqn: JaxprEqn,
    resizes: Mapping[Var, Resize],
    resized: Callable[[Mapping[int, Taps], jax.Array], jax.Array],
) -> Replacement | None:
    """`resizes` are those that kernels take, and `resized` runs one."""
    if kind(eqn) not in ("conv_general_dilated", "dot_general") or not (axes := _axes(eqn)):
        return None
    (x, weight), parts = eqn.invars, eqn.invars[:1]
    if (joined := graph.producer(x, "concatenate")) and joined.params["dimension"] == axes.image:
        parts = joined.invars
    inputs = type_of(x).shape[axes.image]

    def tables_in_result(resize: Resize) -> dict[int, Taps]:
        return {axes.in_result[resize.order.index(a)]: taps for a, taps in resize.tables.items()}

    def moved(part: Atom) -> Resize | None:
        resize = _private_resize(graph, part, resizes)
        if not resize or resize.order[axes.image] in resize.tables or not graph.only_user(x):
            return None
        # In a narrower type, the sums would be rounded once more for each part.
        if {type_of(a).dtype for a in (resize.image, x, weight, *eqn.outvars)} != {np.dtype("f4")}:
            return None
        places = tables_in_result(resize)
        if max(places) - min(places) != max(resize.tables) - min(resize.tables):
            return None
        own, outputs = type_of(part).shape[axes.image], size_of(weight) // inputs
        saved = own * outputs * (1 - math.prod(t.size / t.out for t in resize.tables.values()))
        return resize if saved > _RESIZE_COST * max(outputs * (1 + bool(joined)) - own, 0) else None

    if not any(found := [*map(moved, parts)]):
        return None

    def run(weight: jax.Array, *images: jax.Array) -> Any:
        sizes = [type_of(part).shape[axes.image] for part in parts]
        weights = lax.split(weight, sizes, axes.weight)
        terms = []
        for resize, image, own in zip(found, images, weights, strict=True):
            if resize:
                sums = eqn.primitive.bind(lax.transpose(image, resize.order), own, **eqn.params)
                terms.append(resized(tables_in_result(resize), sums))
        if kept := [i for i, resize in enumerate(found) if not resize]:
            image = jnp.concatenate([images[i] for i in kept], axes.image)
            own = jnp.concatenate([weights[i] for i in kept], axes.weight)
            terms.append(eqn.primitive.bind(image, own, **eqn.params))
        return sum(terms[1:], terms[0])

    images = [resize.image if resize else part for resize, part in zip(found, parts, strict=True)]
    return Replacement(run, [weight, *images])
