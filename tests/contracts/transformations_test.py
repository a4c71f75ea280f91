"""Every operator under every JAX transformation."""

import forms
import jax
import jax.numpy as jnp
import numpy as np
import operator_calls
import support
from absl.testing import absltest
from operator_calls import each_form

import jaxkernels as jk

_LINEAR = (
    *("conv2d", "conv_transpose2d", "avg_pool", "adaptive_avg_pool", "global_avg_pool"),
    *("max_unpool", "interpolate", "grid_sample", "roi_align", "deformable_attention"),
)


def _stacked(*dicts, axis=0):
    return {name: np.stack([d[name] for d in dicts], axis) for name in dicts[0]}


class TransformationsTest(operator_calls.TestCase):
    def check_value_and_gradients(self, function, call):
        y, gradients = support.value_and_gradients(
            lambda **arrays: function(arrays), call.arrays, call.cotangent
        )
        support.assert_close(y, call.expected)
        support.assert_gradients(gradients, call.reference, call.arrays, call.cotangent)

    def test_the_table_holds_every_operator(self):
        names = [call.name for call in operator_calls.CALLS]
        self.assertCountEqual([*names, *operator_calls.WITHOUT_CALL], jk.reference.__all__)

    @each_form()
    def test_vmap_of_each_argument(self, call, form):
        others = call.like_arrays(seed=2)

        def mapped(arrays, pairs):
            def over(name):
                return jax.vmap(lambda a: call(arrays | {name: a}), in_axes=-1)(pairs[name])

            return {name: over(name) for name in arrays}

        with forms.use(form):
            results = jax.jit(mapped)(call.arrays, _stacked(call.arrays, others, axis=-1))
        for name, y in results.items():
            changed = call.reference(**call.arrays | {name: others[name]})
            support.assert_close(y, [call.expected, changed], what=f"vmap of {name}")

    @each_form()
    def test_gradients_for_each_example(self, call, form):
        examples = [call.arrays, call.like_arrays(seed=2)]
        gradient = jax.grad(lambda arrays: (call(arrays) * call.cotangent).sum())
        with forms.use(form):
            gradients = jax.jit(jax.vmap(gradient))(_stacked(*examples))
        for i, arrays in enumerate(examples):
            found = {name: np.asarray(g)[i] for name, g in gradients.items()}
            support.assert_gradients(found, call.reference, arrays, call.cotangent)

    @each_form()
    def test_forward_mode_and_second_derivatives(self, call, form):
        u, v = call.like_arrays(seed=2), call.like_arrays(seed=3)
        gradient = jax.grad(lambda arrays: jnp.square(call(arrays)).sum() / 2)

        def along_u(arrays):
            return sum((g * u[name]).sum() for name, g in gradient(arrays).items())

        @jax.jit
        def derivatives(arrays):
            forward_over_reverse = jax.jvp(gradient, [arrays], [u])[1]
            return jax.jvp(call, [arrays], [u])[1], forward_over_reverse, jax.grad(along_u)(arrays)

        with forms.use(form):
            tangent, *products = derivatives(call.arrays)
        support.assert_close(
            tangent, support.directional_derivative(call.reference, call.arrays, u)
        )

        def loss(a, b, step=2e-5):
            moved = {n: x + step * (a * u[n] + b * v[n]) for n, x in wide.items()}
            return np.square(call.reference(**moved)).sum() / (8 * step**2)

        wide, u, v = jax.tree.map(support.widen, (call.arrays, u, v))
        expected = loss(1, 1) - loss(1, -1) - loss(-1, 1) + loss(-1, -1)
        for product in jax.tree.map(support.widen, products):
            norm = np.sqrt(sum(np.vdot(p, p) for p in product.values()))
            actual = sum(np.vdot(p, v[name]) for name, p in product.items())
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * norm)

    @each_form()
    def test_remat_inside_scan(self, call, form):
        def halves(arrays):
            def step(total, share):
                return total + jax.checkpoint(call)(arrays) * share, None

            zeros = jnp.zeros(call.expected.shape, np.float32)
            return jax.lax.scan(step, zeros, np.float32([0.25, 0.75]))[0]

        with forms.use(form):
            self.check_value_and_gradients(halves, call)

    @each_form(operators=_LINEAR)
    def test_linear_transpose_in_the_image(self, call, form):
        name, x = next(iter(call.arrays.items()))
        with forms.use(form):
            transpose = jax.linear_transpose(lambda x: call(call.arrays | {name: x}), x)
            (gradient,) = jax.jit(transpose)(call.cotangent)
        support.assert_gradients({name: gradient}, call.reference, call.arrays, call.cotangent)

    @each_form()
    def test_export_with_a_symbolic_batch(self, call, form):
        (batch,) = jax.export.symbolic_shape("batch")
        shapes = {
            n: a if n in call.unbatched else jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype)
            for n, a in call.all_arrays.items()
        }
        with forms.use(form):
            exported = jax.export.export(jax.jit(call), platforms=("cpu", "cuda", "tpu"))(shapes)
            support.assert_close(exported.call(call.all_arrays), call.expected)

    @each_form()
    def test_the_program_names_the_operator(self, call, form):
        with forms.use(form):
            self.assertIn(
                f"func.func private @{call.name}(", jax.jit(call).lower(call.arrays).as_text()
            )

    @each_form(only=["native"])
    def test_only_a_cpu_gets_a_native_kernel(self, call, form):
        gradient = jax.value_and_grad(lambda arrays: call(arrays).sum())
        with forms.use(form):
            traced = jax.jit(gradient).trace(call.arrays)
            for platform in ("cpu", "cuda", "tpu"):
                program = traced.lower(lowering_platforms=(platform,)).as_text()
                self.assertEqual("jaxkernels_native" in program, platform == "cpu", platform)


if __name__ == "__main__":
    absltest.main()
