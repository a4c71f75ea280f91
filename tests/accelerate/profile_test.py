"""What `profile` reads from a trace, and what it leaves as it was."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk
from jaxkernels._src.accelerate.reports import hlo, profiling, timeline

_X, _W = support.random((2, 32, 32, 16)), support.random((3, 3, 16, 16), seed=1, scale=0.1)
_LOOP = """
%body (p: f32[4]) -> f32[4] {
  %p = f32[4]{0} parameter(0)
  %first = f32[4]{0} sine(%p)
  ROOT %last = f32[4]{0} cosine(%first)
}
ENTRY %main (x: f32[4]) -> f32[4] {
  %x = f32[4]{0} parameter(0)
  %a = f32[4]{0} sine(%x)
  %b = f32[4]{0} cosine(%x)
  %both = (f32[4]{0}, f32[4]{0}) tuple(%a, %b)
  ROOT %loop = f32[4]{0} while(%both), condition=%test, body=%body
}
"""


def model(weight, x):
    with jax.named_scope("stem"):
        numbers = "NHWC", "HWIO", "NHWC"
        x = jax.nn.relu(lax.conv_general_dilated(x, weight, (1, 1), "VALID", None, None, numbers))
    with jax.named_scope("loop"):
        x = lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ weight[0, 0]), x)
    with jax.named_scope("head"):
        return jnp.sort(x, axis=1)


class ProfileTest(support.TestCase):
    @parameterized.parameters(
        ("XLA", lambda: (model, _W)),
        ("XLA", lambda: (jax.jit(model), _W)),
        ("XLA", lambda: (jax.jit(model).lower(_W, _X).compile(), _W)),
        ("native", lambda: (jk.accelerate(model), _W)),
        ("native", lambda: (jk.prepare(model, _W),)),
    )
    def test_rows(self, runner, make):
        table = jk.profile(*make(), _X)
        stem, loop = (
            next(row for row in table.rows if row.flops and row.scope.startswith(scope))
            for scope in ("stem", "loop")
        )
        self.assertStartsWith(stem.operation, "conv")
        self.assertEqual((stem.runner, stem.flops), (runner, 2 * 2 * 30 * 30 * 9 * 16 * 16))
        self.assertEqual(stem.shapes, "2x32x32x16, 3x3x16x16 -> 2x30x30x16")
        self.assertEqual((loop.runs, loop.flops), (3, 3 * 2 * 2 * 30 * 30 * 16 * 16))
        self.assertIn(("sort", "XLA"), [(row.operation, row.runner) for row in table.rows])
        times = [row.milliseconds for row in table.rows]
        self.assertEqual(times, sorted(times, reverse=True))
        self.assertBetween(sum(times), 0, table.milliseconds)
        self.assertRegex(table.splitlines()[-1], r"^native [\d.]+ ms .* XLA [\d.]+ ms")
        self.assertLessEqual(max(map(len, table.splitlines())), 100)
        self.assertNotIn("fusion", table)

    @parameterized.parameters(lambda f: f, jk.accelerate)
    def test_the_backward_pass_has_scopes(self, transform):
        rows = jk.profile(transform(jax.grad(lambda *a: model(*a).var())), _W, _X).rows
        scopes = {row.scope for row in rows if row.flops}
        self.assertEqual(scopes, {"stem", "loop", "stem (backward)", "loop (backward)"})

    def test_equal_layers_keep_their_own_scopes(self):
        layer = jax.jit(lambda weight, x: jk.conv2d(x, weight, padding=1))

        def deep(weight, x):
            for i in range(3):
                with jax.named_scope(f"layer{i}"):
                    x = layer(weight, x)
            return x

        for call in ((deep, _W), (jk.accelerate(deep), _W), (jk.prepare(deep, _W),)):
            scopes = [row.scope for row in jk.profile(*call, _X).rows if row.flops]
            self.assertCountEqual(scopes, [f"layer{i}/conv2d" for i in range(3)])

    def test_reductions_have_their_names(self):
        names = {"argmax": jnp.argmax, "argmin": jnp.argmin, "product": jnp.prod, "any": jnp.any}
        rows = jk.profile(lambda x: [reduce(x, -1) for reduce in names.values()], _X).rows
        self.assertContainsSubset(names, [row.operation.partition(",")[0] for row in rows])

    def test_our_own_fft_counts_as_dispatch_and_the_users_does_not(self):
        def resized(x):
            return jax.image.resize(x, (2, 192, 192, 16), "linear"), jnp.fft.fft(x.ravel()[:64])

        rows = jk.profile(jk.accelerate(resized), _X).rows
        odd = [row for row in rows if "fft" in row.operation or "broadcast" in row.operation]
        self.assertEqual([(row.scope, row.operation) for row in odd], [("fft", "fft")])

    def test_dispatch_is_the_time_until_the_first_instruction(self):
        events = [("Handle inputs", 1e6, 2e6), ("a", 3e6, 4e6), ("b", 5e6, 7e6)]
        rows = profiling._rows(hlo.Module(_LOOP), [timeline.Event(*e) for e in events])
        found = [(row.operation, row.milliseconds, row.share) for row in rows]
        self.assertEqual(found, [("dispatch", 3, 3 / 6), ("cosine", 2, 2 / 6), ("sine", 1, 1 / 6)])

    def test_each_moment_counts_once(self):
        events = [
            *[("a", 0, 1), ("b", 2, 6), ("end: b", 6, 6), ("loop", 10, 11)],
            *[("first", 11, 13), ("last", 13, 14), ("first", 20, 22), ("last", 22, 23)],
            # Other threads have finished these, and have run what follows before saying so.
            *[("end: last", 30, 30), ("end: last", 31, 31), ("end: loop", 32, 32)],
            ("end: a", 33, 33),
        ]
        found = timeline.times(hlo.Module(_LOOP), [timeline.Event(*e) for e in events])
        expected = {"a": (8, 1), "b": (2, 1), "first": (4, 2), "last": (16, 2), "loop": (2, 1)}
        self.assertEqual(found, expected)

    def test_work_that_waits_behind_a_kernel_gets_none_of_its_time(self):
        module = hlo.Module(_LOOP.replace("cosine(%x)", "custom-call(%x)"))
        events = [("a", 0, 1), ("b", 2, 30), ("end: a", 32, 32)]
        found = timeline.times(module, [timeline.Event(*e) for e in events])
        self.assertEqual(found, {"a": (4, 1), "b": (28, 1)})

    def test_arrays_are_not_donated_and_references_not_written(self):
        x, total = jnp.ones((64, 64)), jax.new_ref(jnp.zeros((64, 64)))

        def add(x):
            total[...] += x @ x

        donating = jax.jit(lambda x, n: x @ x * n, donate_argnums=0, static_argnums=1)
        for call in ((donating, x, 2), (lambda x: donating(x, 2), x), (jax.jit(add), x)):
            self.assertTrue(any(row.flops for row in jk.profile(*call).rows))
        np.testing.assert_array_equal(x + total[...], 1)

    def test_a_step_that_only_changes_its_model_is_run_on_a_copy(self):
        nnx = pytest.importorskip("flax.nnx")

        class Model(nnx.Module):
            def __init__(self):
                self.weight = nnx.Param(jnp.ones((64, 64)))

            def step(self, x):
                self.weight[...] += x @ x

        own = Model()
        for call in ((Model.step, own), (own.step,), (nnx.jit(Model.step), own)):
            self.assertTrue(any(row.flops for row in jk.profile(*call, jnp.ones((64, 64))).rows))
        np.testing.assert_array_equal(own.weight[...], 1)

    def test_bad_input(self):
        with self.assertRaisesRegex(TypeError, "profile takes a function"):
            jk.profile(3)
        with self.assertRaisesRegex(TypeError, "arrays with values"):
            jk.profile(jnp.sin, jax.ShapeDtypeStruct((3,), jnp.float32))


if __name__ == "__main__":
    absltest.main()
