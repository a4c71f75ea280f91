"""How `vmap` reaches a kernel: as more of its batch, or else as an axis along which it repeats."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

# Calls a kernel on arrays, with a `depth` of leading axes along which it repeats.
Bind = Callable[..., Sequence[jax.Array]]


def _moved(array: jax.Array, dim: int | None, to: int) -> jax.Array:
    return jnp.expand_dims(array, to) if dim is None else jnp.moveaxis(array, dim, to)


def mapped(
    bind: Bind,
    arrays: Sequence[jax.Array],
    dims: Sequence[int | None],
    size: int,
    has_batch: Sequence[bool],
    depth: int,
) -> tuple[Sequence[jax.Array], list[int | None]]:
    """The results for `size` examples along the `dims` of `arrays`, and the axis of each.

    `has_batch` has an entry for each of the arrays, and then one for the results.
    """
    operands = list(zip(arrays, dims, has_batch[:-1], strict=True))
    shared = sum(array.size for array, dim, is_batch in operands if is_batch and dim is None)
    own = sum(array.size for array, dim, _ in operands if dim is not None)
    # Joining copies what the examples share, such as one large image that many grids sample.
    copies_much = size * shared > 4 * own
    maps_weights = any(dim is not None and not is_batch for _, dim, is_batch in operands)
    if not has_batch[-1] or maps_weights or copies_much:
        results = bind(*(_moved(array, dim, 0) for array, dim, _ in operands), depth=depth + 1)
        return results, [0] * len(results)

    def joined(array: jax.Array, dim: int | None) -> jax.Array:
        array = _moved(array, dim, depth)
        shape = (*array.shape[:depth], size, *array.shape[depth + 1 :])
        return jax.lax.collapse(jnp.broadcast_to(array, shape), depth, depth + 2)

    def split(y: jax.Array) -> jax.Array:
        return y.reshape(*y.shape[:depth], size, y.shape[depth] // size, *y.shape[depth + 1 :])

    arguments = (joined(array, dim) if is_batch else array for array, dim, is_batch in operands)
    results = [*map(split, bind(*arguments, depth=depth))]
    return results, [depth] * len(results)
