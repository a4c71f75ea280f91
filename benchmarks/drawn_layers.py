"""Single layers in plain JAX, whose shapes and options are drawn at random."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Shape = tuple[int, ...]

_WIDTHS = (3, 8, 17, 32, 48, 64, 96, 100, 128, 192, 256, 384, 512, 768, 1000, 1024, 3072)
_ROWS = (1, 1, 2, 4, 8, 16, 49, 64, 197, 256, 577, 1024, 3136, 12544)
_EXTENTS = {1: (100, 500, 3000, 16000), 2: (7, 14, 19, 28, 56, 75, 112, 224), 3: (4, 8, 13, 16, 32)}


class Layer(NamedTuple):
    text: str
    # Of the weight, the input, and the type of a product's sums, which may be None.
    apply: Callable[[jax.Array, jax.Array, Any], jax.Array]
    weight: Shape
    x: Shape


def _einsum(formula: str, x: Shape, weight: Shape) -> Layer:
    def apply(w: jax.Array, x: jax.Array, sums: Any) -> jax.Array:
        return jnp.einsum(formula, x, w, preferred_element_type=sums)

    return Layer(formula, apply, weight, x)


def _product(rng: random.Random, *formulas: str) -> Layer:
    sizes = {"m": rng.choice(_ROWS), "k": rng.choice(_WIDTHS), "n": rng.choice(_WIDTHS)}
    sizes |= {
        "b": rng.choice((2, 3, 8, 32)),
        "h": rng.choice((2, 6, 12)),
        "d": rng.choice((24, 64)),
    }
    formula = rng.choice(formulas)
    operands = formula.partition("->")[0].split(",")
    return _einsum(formula, *(tuple(sizes[axis] for axis in axes) for axes in operands))


def _dense(rng: random.Random) -> Layer:
    plain = ("mk,kn->mn", "mk,kn->mn", "bmk,kn->bmn")
    return _product(rng, *plain, "mk,nk->mn", "km,kn->mn", "mk,khd->mhd", "mhd,hdn->mn")


def _batched(rng: random.Random) -> Layer:
    return _product(rng, "bmk,bkn->bmn", "bmk,bnk->bmn", "bkm,bkn->bmn", "bmhd,bnhd->bhmn")


def _best_match(rng: random.Random) -> Layer:
    layer = _product(rng, "mk,nk->mn")
    return layer._replace(text="(a @ b.T).max(1)", apply=lambda *a: layer.apply(*a).max(1))


def _image(rng: random.Random, rank: int) -> Shape:
    return rng.choice((1, 1, 2, 8)), *[rng.choice(_EXTENTS[rank])] * rank, rng.choice(_WIDTHS[:13])


def _convolution(
    text: str, x: Shape, weight: Shape, stride: int, *, transposed: bool = False
) -> Layer:
    axes, groups = "DHW"[2 - len(x) :], x[-1] // weight[-2]
    convolve = lax.conv_transpose if transposed else lax.conv_general_dilated
    options = {"dimension_numbers": (f"N{axes}C", f"{axes}IO", f"N{axes}C")}
    options |= {} if transposed else {"feature_group_count": groups}

    def apply(w: jax.Array, x: jax.Array, sums: Any) -> jax.Array:
        return convolve(x, w, (stride,) * len(axes), "SAME", preferred_element_type=sums, **options)

    return Layer(f"{text}, stride {stride}", apply, weight, x)


def _conv(rng: random.Random) -> Layer:
    rank, form = rng.choice((1, 2, 2, 2, 3)), rng.choice(("dense", "dense", "grouped", "depthwise"))
    x = _image(rng, rank)
    groups = {"dense": 1, "grouped": math.gcd(x[-1], rng.choice((2, 8, 32))), "depthwise": x[-1]}[
        form
    ]
    features = x[-1] if groups > 1 else rng.choice(_WIDTHS[:13])
    weight = (*[rng.choice((1, 3, 3, 5, 7))] * rank, x[-1] // groups, features)
    return _convolution(form, x, weight, rng.choice((1, 1, 2)))


def _transposed(rng: random.Random) -> Layer:
    x = _image(rng, rank := rng.choice((1, 2, 2, 3)))
    weight = (*[rng.choice((2, 3, 4))] * rank, x[-1], rng.choice(_WIDTHS[:11]))
    return _convolution("transposed", x, weight, 2, transposed=True)


def _stft(rng: random.Random) -> Layer:
    taps, hop = rng.choice(((400, 160), (512, 128), (1024, 256)))
    x = rng.choice((1, 4)), rng.choice((16000, 48000, 160000)), 1
    return _convolution("STFT", x, (taps, 1, taps + 2), hop)


def _pool(rng: random.Random) -> Layer:
    x = _image(rng, rank := rng.choice((1, 2, 2, 3)))
    form = rng.choice(("max", "mean", "global max", "global mean"))
    window, stride = rng.choice(((2, 2), (3, 2), (3, 1)))

    def apply(w: jax.Array, x: jax.Array, sums: Any) -> jax.Array:
        if "global" in form:
            return (jnp.max if "max" in form else jnp.mean)(x, tuple(range(1, rank + 1)))
        geometry = (1, *[window] * rank, 1), (1, *[stride] * rank, 1), "SAME"
        if form == "max":
            return lax.reduce_window(x, -jnp.inf, lax.max, *geometry)
        return lax.reduce_window(x, 0.0, lax.add, *geometry) / window**rank

    return Layer(form if "global" in form else f"{form} of {window}, stride {stride}", apply, (), x)


def _attention(rng: random.Random) -> Layer:
    """The weight holds the keys and the values."""
    batch, heads, size = (
        rng.choice((1, 2, 16)),
        rng.choice((1, 4, 12)),
        rng.choice((16, 40, 64, 128)),
    )
    queries = rng.choice(_ROWS)
    keys, form = rng.choice((queries, queries, 77, 256)), rng.choice(("einsum", "jax.nn", "causal"))

    def apply(w: jax.Array, x: jax.Array, sums: Any) -> jax.Array:
        if form != "einsum" and x.dtype != jnp.float16:  # JAX's own fails in float16 on a CPU.
            return jax.nn.dot_product_attention(x, *w, is_causal=form == "causal")
        scores = jnp.einsum("bqhd,bkhd->bhqk", x, w[0]) / math.sqrt(size)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), w[1])

    return Layer(form, apply, (2, batch, keys, heads, size), (batch, queries, heads, size))


def _norm(rng: random.Random) -> Layer:
    x, form = _image(rng, 2), rng.choice(("layer", "RMS", "group", "batch", "softmax"))

    def apply(w: jax.Array, x: jax.Array, sums: Any) -> jax.Array:
        if form == "softmax":
            return jax.nn.softmax(x)
        # As libraries do, the statistics are float32.
        y = x.astype(jnp.float32)
        if form == "RMS":
            y *= lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-6)
        elif form == "group":
            y = y.reshape(*x.shape[:-1], math.gcd(x.shape[-1], 8), -1)
            y = jax.nn.standardize(y, (1, 2, 4)).reshape(x.shape)
        else:
            y = jax.nn.standardize(y, -1 if form == "layer" else (0, 1, 2))
        return (y * w[0] + w[1]).astype(x.dtype)

    return Layer(form, apply, (2, x[-1]), x)


def _resize(rng: random.Random) -> Layer:
    x, method = _image(rng, 2), rng.choice(("nearest", "linear", "cubic", "lanczos3", "repeat"))
    factor = rng.choice((2, 4) if method == "repeat" else (0.3, 0.5, 1.5, 2, 4))
    shape = x[0], *(round(extent * factor) for extent in x[1:3]), x[3]

    def apply(w: jax.Array, x: jax.Array, sums: Any) -> jax.Array:
        if method == "repeat":
            return x.repeat(factor, 1).repeat(factor, 2)
        return jax.image.resize(x, shape, method)

    return Layer(f"{method} by {factor}", apply, (), x)


_STEPS = {
    **{name: getattr(jax.nn, name) for name in ("relu", "gelu", "silu", "softplus", "hard_swish")},
    "tanh": jnp.tanh,
    "sin": jnp.sin,
    "clip": lambda y: jnp.clip(y, -1, 2),
    "affine": lambda y: 0.5 * y + 0.25,
}


def _chain(rng: random.Random) -> Layer:
    layer, steps = rng.choice((_dense, _conv))(rng), rng.choices(list(_STEPS), k=rng.randint(1, 4))

    def apply(w: jax.Array, x: jax.Array, sums: Any) -> jax.Array:
        y = layer.apply(w, x, sums)
        y = y * 1e-5 if y.dtype == jnp.int32 else y
        for step in steps:
            y = _STEPS[step](y)
        return y

    return layer._replace(text=", ".join([layer.text, *steps]), apply=apply)


# Those that take a type for their sums.
PRODUCTS = {
    "dense": _dense,
    "batched": _batched,
    "best_match": _best_match,
    "conv": _conv,
    "transposed": _transposed,
    "stft": _stft,
    "chain": _chain,
}
KINDS = PRODUCTS | {"pool": _pool, "attention": _attention, "norm": _norm, "resize": _resize}
