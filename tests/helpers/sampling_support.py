"""What the tests of the sampling operators share."""

import functools

import forms
import jax
import numpy as np
import support

FAR = (np.inf, -np.inf, 3e38, -1e10, 2.0**32, -(2.0**31))
WILD = (np.nan, *FAR)
# The type of the image, and that of the coordinates.
TYPES = (
    *((dtype, dtype) for dtype in support.FLOAT_TYPES),
    ("bfloat16", "float32"),
    ("float32", "float16"),
)

_UNOPTIMISED = "jax_disable_most_optimizations"


class TestCase(support.TestCase):
    def setUp(self):
        super().setUp()
        # Compilation is nearly all that these tests cost. Only the "cpu" form is optimised.
        self.addCleanup(jax.config.update, _UNOPTIMISED, jax.config.values[_UNOPTIMISED])
        jax.config.update(_UNOPTIMISED, True)

    def check(self, functions, arrays, form="automatic", **options):
        """The type, value and gradients of a kernel against its reference; the image is first."""
        kernel, reference = (functools.partial(function, **options) for function in functions)
        expected, dtype = reference(**arrays), next(iter(arrays.values())).dtype
        cotangent = support.random(expected.shape, dtype, seed=100)
        jax.config.update(_UNOPTIMISED, form != "cpu")
        with forms.use(form):
            y, gradients = support.value_and_gradients(kernel, arrays, cotangent)
        self.assertEqual(y.dtype, dtype)
        support.assert_close(y, expected)
        support.assert_gradients(gradients, reference, arrays, cotangent)

    def assert_second_derivatives(self, function, reference, arrays):
        """Each way to take `u @ hessian @ v` of half the sum of squares agrees with differences."""
        u, v = ({n: support.random(a.shape, seed=s) for n, a in arrays.items()} for s in (2, 3))

        def loss(arrays):
            return (function(**arrays) ** 2).sum() / 2

        def along(direction, gradients):
            return sum((gradients[name] * direction[name]).sum() for name in direction)

        @jax.jit
        def products(arrays):
            return (
                along(v, jax.jvp(jax.grad(loss), [arrays], [u])[1]),
                along(v, jax.grad(lambda arrays: along(u, jax.grad(loss)(arrays)))(arrays)),
                along(v, jax.grad(lambda arrays: jax.jvp(loss, [arrays], [u])[1])(arrays)),
            )

        def moved(a, b, step=2e-5):
            changes = {n: step * (a * support.widen(u[n]) + b * support.widen(v[n])) for n in u}
            y = reference(**{n: arrays[n] + changes[n] for n in arrays})
            return np.square(y).sum() / (8 * step**2)

        expected = moved(1, 1) - moved(1, -1) - moved(-1, 1) + moved(-1, -1)
        np.testing.assert_allclose(products(arrays), expected, rtol=1e-4)

    def assert_bounded_memory(self, function, *shapes):
        """Temporaries are within 2x of inputs and outputs, 4x in training, plus 64 MiB."""

        def train(cotangent, *arrays):
            y, pull = jax.vjp(function, *arrays)
            return y, [g for g in pull(cotangent) if g.dtype != jax.dtypes.float0]

        with forms.cpu():
            y = jax.eval_shape(function, *shapes)
            for factor, program, args in ((2, function, shapes), (4, train, (y, *shapes))):
                memory = jax.jit(program).lower(*args).compile().memory_analysis()
                needed = memory.argument_size_in_bytes + memory.output_size_in_bytes
                self.assertLess(memory.temp_size_in_bytes, factor * needed + (64 << 20))
