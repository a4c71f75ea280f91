"""Drawn programs give what plain JAX gives, in their values and their gradients."""

import functools

import forms
import jax
import jax.numpy as jnp
import native_support
import numpy as np
import program_draws
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk


def _images(shape, seed):
    """Data as it really is: plain, masked, and beside a large mean."""
    x = support.random(shape, seed=seed)
    return x, x * (support.random((*shape[:-1], 1), seed=seed + 1) > 0.5), 20 + x


def _loss(network, params, x):
    return sum((y * support.random(y.shape)).sum() for y in network(params, x))


def _assert_same(ours, theirs, allowed):
    """In norm, since rounding may move a value across a kink, and its gradient with it."""
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
    a, b = (np.concatenate([*map(np.ravel, jax.tree.leaves(tree))]) for tree in (ours, theirs))
    for kind in (np.isnan, np.isposinf, np.isneginf):
        np.testing.assert_array_equal(kind(a), kind(b))
    a, b = (support.widen(array[np.isfinite(array)]) for array in (a, b))
    np.testing.assert_array_less(abs(a - b).sum(), allowed * abs(b).sum() + 1e-30)


def _seeds(first, count):
    return parameterized.parameters(range(first, first + count * support.SAMPLES))


class DrawnProgramsTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()

    def draw(self, seed, **options):
        self.enter_context(forms.whole_networks((16, 8, 4)[seed % 3]))
        return program_draws.Network(seed, **options)

    @_seeds(0, 24)
    def test_values(self, seed):
        # XLA spreads a NaN to the other groups of a convolution.
        network = self.draw(seed, grouped=seed % 4 < 2)
        plain = functools.partial(jax.jit(network), network.params)
        if seed % 2:
            fast = jk.prepare(network, network.params)
        else:
            fast = functools.partial(jax.jit(jk.accelerate(network)), network.params)
        self.assertIn("native", jk.explain(network, network.params, np.zeros(network.shape, "f4")))
        for x in _images(network.shape, seed):
            _assert_same(fast(x), plain(x), 2e-5)
        if seed % 4 >= 2 and "pool" not in network.kinds:
            for outlier in (np.nan, np.inf):
                x.flat[x.size // 3] = outlier
                _assert_same(fast(x), plain(x), 2e-5)

    @_seeds(1000, 18)
    def test_gradients(self, seed):
        network = self.draw(seed)
        loss = functools.partial(_loss, network)
        gradient = functools.partial(jax.grad, argnums=(0, 1))
        fast = jax.jit(jk.accelerate(gradient(loss)) if seed % 2 else gradient(jk.accelerate(loss)))
        plain = jax.jit(gradient(loss))
        for x in _images(network.shape, seed)[:2]:
            _assert_same(fast(network.params, x), plain(network.params, x), 1e-4)
        self.assertNotIn("stablehlo.convolution", fast.lower(network.params, x).as_text())

    @_seeds(2000, 4)
    def test_donated_inputs(self, seed):
        network = self.draw(seed)

        def step(params, x):
            changes = jax.grad(functools.partial(_loss, network))(params, x)
            return [p - 0.01 * change for p, change in zip(params, changes, strict=True)]

        x, params = support.random(network.shape), [*map(jnp.array, network.params)]
        fast = jax.jit(jk.accelerate(step), donate_argnums=0)
        self.assertNotEmpty(native_support.kernels(fast.lower(params, x)))
        _assert_same(fast(params, x), jax.jit(step)(network.params, x), 1e-4)

    @_seeds(3000, 8)
    def test_a_gpu_is_asked_for_the_same_work(self, seed):
        network = program_draws.Network(seed)
        loss = functools.partial(_loss, network)
        arguments = network.params, support.random(network.shape)

        def work(function):
            text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
            names = "convolution", "dot_general", "reduce_window", "select_and_scatter", "transpose"
            return [text.count(f"stablehlo.{name}") for name in (*names, "custom_call", "pad")]

        self.assertEqual(work(jk.accelerate(network)), work(network))
        self.assertEqual(work(jk.accelerate(jax.grad(loss))), work(jax.grad(loss)))
        self.assertEqual(work(jax.grad(jk.accelerate(loss))), work(jax.grad(loss)))


if __name__ == "__main__":
    absltest.main()
