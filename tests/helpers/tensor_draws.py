"""Draws programs of products and reductions, whose operands are moved, sliced and repeated."""

import math
import random

import jax
import jax.numpy as jnp
import support

_SIZES = (2, 3, 8, 16, 17, 24, 32, 40, 64)
_MOST_ELEMENTS = 1 << 17


class Program:
    """A function of `arguments`. The seed fixes its steps, which are drawn again at each call."""

    def __init__(self, seed, dtype="float32"):
        self._seed, self._dtype, self.arguments = seed, dtype, []
        jax.eval_shape(lambda: self._run(self._new_argument))

    def _new_argument(self, shape):
        self.arguments.append(support.random(shape, self._dtype, seed=len(self.arguments)))
        return jnp.asarray(self.arguments[-1])

    def __call__(self, *arguments):
        remaining = iter(arguments)
        return self._run(lambda shape: next(remaining))

    def _run(self, argument):
        self._rng, self._argument, self._values = random.Random(self._seed), argument, []
        return self._results()

    def _results(self):
        shape = [*self._rng.choices((1, 2, 3, 8), k=self._rng.randint(0, 2)), *self._sizes(2)]
        self._values = [self._operand(shape)]
        steps = [self._product] * 4 + [self._moved, self._combined, self._normed] * 2
        steps += [self._reduced, self._masked, self._joined, self._with_itself, jnp.tanh]
        for step in (self._product, *self._rng.choices(steps, k=self._rng.randint(3, 8))):
            y = step(self._rng.choice(self._values[-2:] + self._values[-1:] * 4))
            self._values += [y] * (y.ndim >= 2 and y.size <= _MOST_ELEMENTS)
        values, self._values = self._values, []
        return [values[-1], *self._rng.sample(values, self._rng.random() < 0.3)]

    def _sizes(self, count):
        return self._rng.choices(_SIZES[2:], k=count)

    def _axis(self, x):
        return self._rng.choice([*range(x.ndim), x.ndim - 1])

    def _operand(self, shape):
        """An array of this shape: an earlier value, or a view of a new argument."""
        rng, shape = self._rng, list(shape)
        earlier = [v for v in self._values if sorted(v.shape) == sorted(shape)]
        axis, how = rng.randrange(len(shape)), rng.randrange(12)
        if earlier and how < 6:
            x, axes = rng.choice(earlier), []
            for size in shape:
                axes.append(next(a for a in range(x.ndim) if x.shape[a] == size and a not in axes))
            return x.transpose(axes)

        def resized(size):
            return self._operand([*shape[:axis], size, *shape[axis + 1 :]])

        if how == 0:
            order = rng.sample(range(len(shape)), len(shape))
            return self._operand([shape[order.index(a)] for a in range(len(shape))]).transpose(
                order
            )
        if how == 1:
            return jnp.broadcast_to(resized(1), shape)
        if how == 2:
            start, stride = rng.choice((0, 0, 3)), rng.choice((1, 1, 2))
            whole = resized(start + stride * shape[axis] + rng.choice((0, 2)))
            return jax.lax.slice_in_dim(whole, start, start + stride * shape[axis], stride, axis)
        if how == 3 and shape[axis] % 2 == 0:
            return resized(shape[axis] // 2).repeat(2, axis)
        if how == 4:
            return jnp.split(resized(2 * shape[axis]), 2, axis)[rng.randrange(2)]
        return self._argument(tuple(shape))

    def _product(self, x):
        rng, axes = self._rng, [*range(x.ndim)]
        summed = [*dict.fromkeys(self._axis(x) for _ in range(rng.choice((1, 1, 1, 2))))]
        batch = [a for a in axes[:-2] if a not in summed and rng.random() < 0.6]
        # Earlier sizes come back, as the tokens of attention do.
        free = [rng.choice([*_SIZES, *rng.choice(self._values).shape])]
        own = [*batch, *rng.sample([*summed, x.ndim], len(summed) + 1)]
        other = self._operand([(*x.shape, *free)[a] for a in own])
        result = [*(a for a in axes if a not in summed), x.ndim]
        operands = [(x, axes), (other, own)][:: rng.choice((1, 1, -1))]
        scale = math.prod(x.shape[a] for a in summed) ** -0.5
        return jnp.einsum(*operands[0], *operands[1], result) * scale

    def _with_itself(self, x):
        return x @ x.mT / x.shape[-1]

    def _moved(self, x):
        rng, axis = self._rng, self._axis(x)
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        factor = rng.choice([n for n in (1, 2, 3, 4, 8) if size % n == 0])
        return rng.choice(
            (
                lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
                lambda: x.reshape(*before, factor, size // factor, *after),
                lambda: x.reshape(*before, -1, *after[1:]),
                lambda: jax.lax.slice_in_dim(x, rng.randrange(size), size, rng.randint(1, 2), axis),
                lambda: jnp.split(x, factor, axis)[rng.randrange(factor)],
                lambda: jnp.roll(x, 3, axis),
                lambda: jnp.flip(x, axis),
                lambda: jnp.pad(x, [(1, 2) if a == axis else (0, 0) for a in range(x.ndim)]),
            )
        )()

    def _broadcasting(self, x):
        return self._operand([self._rng.choice((size, size, 1)) for size in x.shape])

    def _combined(self, x):
        return self._rng.choice((jnp.add, jnp.multiply, jnp.subtract))(x, self._broadcasting(x))

    def _masked(self, x):
        mask = self._argument(tuple(self._rng.choice((size, 1)) for size in x.shape)) > 0
        return jnp.where(mask, x, self._rng.choice((0.0, -3.0)))

    def _joined(self, x):
        return jnp.concatenate([x, self._operand(x.shape)], self._axis(x))

    def _axes(self, x):
        return tuple({self._axis(x) for _ in range(self._rng.choice((1, 1, 2)))})

    def _normed(self, x):
        axes = self._axes(x)
        if self._rng.random() < 0.6:
            return jax.nn.softmax(x, axes)
        return jax.nn.standardize(x, axes, epsilon=0.1)

    def _reduced(self, x):
        reduce = self._rng.choice((jnp.mean, jnp.mean, jax.nn.logsumexp))
        return reduce(x, self._axes(x), keepdims=self._rng.random() < 0.5)


class SharedScores(Program):
    """Scores that are each read several times, in ways of which a sweep can take only some."""

    def _results(self):
        rng, results = self._rng, []
        sizes = {"b": 4, "n": rng.choice((8, 12, 24)), "m": rng.choice((8, 9, 24)), "d": 8}

        def operand(axes):
            return self._operand([sizes[axis] for axis in axes])

        def scores():
            axes = rng.choice((("bnd", "bmd"), ("bnd", "bdm"), ("nbd", "mbd"), ("nbd", "nmd")))
            return jnp.einsum("{},{}->bnm".format(*axes), *map(operand, axes)) / 2

        def product(x):
            axes = rng.choice(
                (("bmd", "bnd"), ("bnd", "bmd"), ("nmd", "bnd"), ("bnm", "bn"), ("bnm", "b"))
            )
            return jnp.einsum("bnm,{}->{}".format(*axes), x, operand(axes[0]))

        pool = [scores()]
        steps = (
            lambda x: x + scores(),
            lambda x: x * jnp.tanh(rng.choice(pool)),
            lambda x: x.mT.reshape(x.shape),
            self._combined,
            self._normed,
        )
        for _ in range(rng.randint(3, 5)):
            pool.append(rng.choice(steps)(rng.choice(pool)))
            results.append(rng.choice((product, product, self._reduced))(rng.choice(pool)))
        return [*results, product(pool[-1])]
