"""Compares each leaf of a result by itself, to a limit that the data justify.

The limit is how far that leaf moves in plain JAX when the arguments change by a few roundings. So
it allows for a sum that cancels, and for a value that rounding takes across a kink.
"""

import jax
import jax.numpy as jnp
import numpy as np
import support

# The relative change of each argument. Winograd's error in float32 is about this large.
_CHANGES = {"float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_FACTOR = 4


def _changed(arguments, seed, sign):
    def change(array):
        if (size := _CHANGES.get(np.asarray(array).dtype.name)) is None:
            return array
        noise = support.random(np.shape(array), "float64", seed=seed)
        return (support.widen(array) * (1 + sign * size * noise)).astype(array.dtype)

    return jax.tree.map(change, arguments)


def _distance(a, b):
    a, b = support.widen(a), support.widen(b)
    is_finite = np.isfinite(a) & np.isfinite(b)
    return abs(a[is_finite] - b[is_finite]).sum()


def assert_same(actual, plain, *arguments):
    """`actual` is what `plain(*arguments)` gives, which should be jitted."""
    expected = plain(*arguments)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    nearby = [plain(*_changed(arguments, seed, sign)) for seed in (7, 8) for sign in (1, -1)]
    others = map(jax.tree.leaves, (expected, *nearby))
    for (path, ours), theirs, *moved in zip(
        jax.tree.leaves_with_path(actual), *others, strict=True
    ):
        name = f"leaf {jax.tree_util.keystr(path)} of shape {theirs.shape}"
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        for kind in (np.isnan, np.isposinf, np.isneginf):
            found, wanted, *near = (kind(support.widen(y)) for y in (ours, theirs, *moved))
            is_settled = np.all([wanted == other for other in near], 0)
            np.testing.assert_array_equal(found[is_settled], wanted[is_settled], name)
        is_float = jnp.issubdtype(theirs.dtype, jnp.floating)
        rounding = is_float and float(jnp.finfo(theirs.dtype).eps) * _distance(
            theirs, np.zeros(theirs.shape)
        )
        allowed = _FACTOR * (max(_distance(other, theirs) for other in moved) + rounding)
        distance = _distance(ours, theirs)
        assert distance <= allowed, f"{name} is off by {distance:.3g}, and {allowed:.3g} is allowed"
