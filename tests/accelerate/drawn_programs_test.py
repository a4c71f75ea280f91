"""Drawn programs give what plain JAX gives, in their values and their gradients."""

import functools

import forms
import jax
import jax.numpy as jnp
import leaves
import native_support
import numpy as np
import program_draws
import support
import tensor_draws
from absl.testing import absltest, parameterized

import jaxkernels as jk


def _images(network, seed):
    """Data as it really is: plain, masked, and beside a large mean."""
    x = support.random(network.shape, seed=seed)
    masked = x * (support.random((*x.shape[:-1], 1), seed=seed + 1) > 0.5)
    return [image.astype(network.dtype) for image in (x, masked, 20 + x)]


def _loss(network, params, x):
    results = (y.astype(np.float32) for y in network(params, x))
    return sum((y * support.random(y.shape)).sum() for y in results)


def _seeds(first, count, found=()):
    """`found` are seeds that have shown a fault."""
    return parameterized.parameters([*found, *range(first, first + count * support.SAMPLES)])


class DrawnProgramsTest(support.TestCase):
    # Not compiled quickly: XLA's older emitters lose gradients themselves, after a maximum.

    def draw(self, seed, **options):
        # Which values are stored, and by whom, depends on what counts as a small array.
        self.enter_context(
            (forms.whole_networks if seed % 7 < 5 else forms.native)((16, 8, 4)[seed % 3])
        )
        dtype = ("float32", "bfloat16", "float32", "float16", "float32")[seed % 5]
        return program_draws.Network(seed, dtype=dtype, **options)

    @_seeds(0, 24)
    def test_values(self, seed):
        # XLA spreads a NaN to the other groups of a convolution.
        network = self.draw(seed, grouped=seed % 4 < 2)
        plain, params = jax.jit(network), network.params
        fast = (
            jk.prepare(network, params)
            if seed % 2
            else functools.partial(jax.jit(jk.accelerate(network)), params)
        )
        for x in _images(network, seed):
            leaves.assert_same(fast(x), plain, params, x)
        # A sum pool and a resize of XLA's spread a NaN further too, and its maxima may skip one.
        spreading = {"pool", "resize", "extreme", "state", "ranking", "softmax", "attention"}
        if seed % 4 >= 2 and spreading.isdisjoint(network.kinds) and network.dtype == np.float32:
            for outlier in (np.nan, np.inf):
                x.flat[x.size // 3] = outlier
                leaves.assert_same(fast(x), plain, params, x)

    @_seeds(1000, 16, found=(1205,))
    def test_gradients(self, seed):
        network = self.draw(seed)
        loss = functools.partial(_loss, network)
        gradient = functools.partial(jax.grad, argnums=(0, 1))
        fast = jax.jit(jk.accelerate(gradient(loss)) if seed % 2 else gradient(jk.accelerate(loss)))
        plain = jax.jit(gradient(loss))
        for x in _images(network, seed)[:2]:
            leaves.assert_same(fast(network.params, x), plain, network.params, x)
        self.assertNotIn("stablehlo.convolution", fast.lower(network.params, x).as_text())

    @_seeds(6000, 8)
    def test_rarer_layers(self, seed):
        network = self.draw(seed, second=("upsampled_head", "attention_to_a_square")[seed % 2])
        arguments = network.params, _images(network, seed)[0]
        if seed % 8 < 6:
            plain, fast = network, jk.prepare(network, network.params)(arguments[1])
        else:
            plain = jax.grad(functools.partial(_loss, network), (0, 1))
            fast = jax.jit(jk.accelerate(plain))(*arguments)
        leaves.assert_same(fast, jax.jit(plain), *arguments)

    def test_the_gradient_of_a_maximum_that_xla_would_compute_twice(self):
        network = self.draw(1165)
        gradient = jax.grad(functools.partial(_loss, network), (0, 1))
        arguments = network.params, _images(network, 1165)[0]
        # Not jitted, since on JAX 0.12.2 that loses some of it too.
        leaves.assert_same(jax.jit(jk.accelerate(gradient))(*arguments), gradient, *arguments)

    @_seeds(5000, 20, found=(5370, 5374))
    def test_products_and_reductions_of_views(self, seed):
        self.enter_context(forms.whole_networks((16, 8, 4)[seed % 3]))
        program = tensor_draws.Program(seed, "bfloat16" if seed % 5 == 4 else "float32")
        arguments = program.arguments

        def with_gradients(*arguments):
            results, pull = jax.vjp(program, *arguments)
            return results, pull([y * support.random(y.shape, y.dtype) for y in results])

        plain = jax.jit(program if seed % 2 else with_gradients)
        if seed % 2:
            fast = jk.prepare(lambda weights, x: program(x, *weights), arguments[1:])(arguments[0])
        else:
            fast = jax.jit(jk.accelerate(with_gradients))(*arguments)
        leaves.assert_same(fast, plain, *arguments)

    @_seeds(7000, 4, found=(7095, 7202))
    def test_scores_that_are_read_several_times(self, seed):
        self.enter_context(forms.whole_networks((16, 8, 4)[seed % 3]))
        program = tensor_draws.SharedScores(seed)
        fast = jax.jit(jk.accelerate(program))(*program.arguments)
        leaves.assert_same(fast, jax.jit(program), *program.arguments)

    @_seeds(7300, 2, found=(7269, 7297))
    def test_such_scores_with_leave_to_round(self, seed):
        self.enter_context(forms.whole_networks((16, 4)[seed % 2]))
        program = tensor_draws.SharedScores(seed, "float32")
        fast = jax.jit(jk.accelerate(program, precision="bfloat16"))(*program.arguments)
        plain = jax.jit(lambda *arrays: program(*(x.astype(np.float32) for x in arrays)))
        leaves.assert_same(fast, plain, *(x.astype(jnp.bfloat16) for x in program.arguments))

    @_seeds(2000, 4)
    def test_donated_inputs(self, seed):
        network = self.draw(seed)

        def step(params, x):
            changes = jax.grad(functools.partial(_loss, network))(params, x)
            return [p - 0.01 * change for p, change in zip(params, changes, strict=True)]

        x, params = _images(network, seed)[0], [*map(jnp.array, network.params)]
        fast = jax.jit(jk.accelerate(step), donate_argnums=0)
        self.assertNotEmpty(native_support.kernels(fast.lower(params, x)))
        leaves.assert_same(fast(params, x), jax.jit(step), network.params, x)

    @_seeds(4000, 3)
    def test_the_comparison_misses_no_lost_gradient(self, seed):
        network = program_draws.Network(seed)
        plain = jax.jit(jax.grad(functools.partial(_loss, network)))
        arguments = network.params, support.random(network.shape)
        gradients = plain(*arguments)
        largest = max(abs(gradient).max() for gradient in gradients)
        # That of a bias before a norm is nothing but rounding.
        for i in (
            i for i, gradient in enumerate(gradients) if abs(gradient).max() > 1e-4 * largest
        ):
            with self.assertRaisesRegex(AssertionError, rf"\[{i}\]"):
                leaves.assert_same(
                    [*gradients[:i], 0.8 * gradients[i], *gradients[i + 1 :]], plain, *arguments
                )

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
