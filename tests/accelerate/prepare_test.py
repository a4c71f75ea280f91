"""`prepare`: what it does once, what it holds, and what may be done with its result."""

import concurrent.futures
import functools
import gc
import subprocess
import sys
from unittest import mock

import forms
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk
from jaxkernels._src.native import control, kernel, values
from jaxkernels._src.ops.conv.native import kernels

_X = support.random((1, 30, 28, 32))
_ROWS = jax.P("rows")


def _params(channels=32):
    vectors = [jnp.asarray(support.random((1, 1, 1, channels), seed=i)) for i in range(3)]
    weight = support.random((3, 3, channels, channels), scale=0.1)
    return {
        "weight": jnp.asarray(weight),
        "mean": vectors[0],
        "variance": vectors[1] ** 2,
        "scale": vectors[2],
    }


def model(params, x, stride=1):
    y = lax.conv_general_dilated(
        x, params["weight"], (stride,) * 2, "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )
    return jax.nn.relu((y - params["mean"]) * (params["scale"] * lax.rsqrt(params["variance"])))


def _mesh():
    return jax.sharding.Mesh(jax.devices()[:1], ["rows"])


def _held_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


class PrepareTest(support.TestCase):
    def setUp(self):
        super().setUp()
        if jax.default_backend() != "cpu":
            self.skipTest("Weights are packed only where the CPU is the default device.")

    @parameterized.parameters(
        (lanes, *case)
        for i, case in enumerate(
            [
                ("winograd", (2, 21, 22, 33), (3, 3, 33, 35), 1),
                ("stationary", (1, 5, 4, 150), (3, 2, 150, 77), 1),
                ("direct", (1, 19, 17, 21), (2, 2, 21, 150), 1),
                ("direct", (1, 19, 17, 53), (2, 3, 53, 2), 1),
                ("direct", (1, 19, 17, 20), (3, 3, 4, 20), 5),
                ("direct", (1, 19, 17, 13), (3, 3, 1, 26), 13),
            ]
        )
        for lanes in ((16, 8, 4)[i % 3], (16, 8, 4)[(i + 1) % 3])
    )
    def test_each_kernel_reads_packed_weights(self, lanes, algorithm, x, weight, groups):
        x, weight = support.random(x), support.random(weight, seed=1)

        def layer(weight, room, x):
            numbers = "NHWC", "OIHW", "NHWC"
            flipped = lax.rev(weight * room[0], (2, 3))
            return lax.conv_general_dilated(x, flipped, (1, 1), "SAME", None, None, numbers, groups)

        weights = weight.transpose(3, 2, 0, 1), jnp.ones(1 << 16)
        with forms.native(lanes):
            run = jk.prepare(layer, *weights)
            self.assertRegex(jk.explain(run, x), f"{algorithm}.*packed")
            support.assert_close(run(x), layer(*weights, x))

    @parameterized.parameters(((3, 3, 33, 35), 1), ((3, 3, 4, 20), 5), ((1, 1, 21, 19), 1))
    def test_packed_weights_hold_no_old_memory(self, shape, groups):
        x, weight = support.random((1, 21, 22, shape[2] * groups)), support.random(shape, seed=1)

        def layer(weight, room, x):
            numbers, weight = ("NHWC", "HWIO", "NHWC"), weight * room[0]
            return lax.conv_general_dilated(x, weight, (1, 1), "SAME", None, None, numbers, groups)

        # NaN stands for what the memory held before.
        def pack(form, weight, packed, write=kernels.pack):
            for _ in kernel.parallel(1):
                for i in control.loop(packed.size):
                    packed[i].store(values.constant("float", np.nan, 1))
            write(form, weight, packed)

        with forms.native(), mock.patch.object(kernels, "pack", pack):
            run = jk.prepare(layer, weight, jnp.ones(1 << 16))
            run(x)
            (packed,) = run.program(x)[0].folded.args
        self.assertEqual(packed.ndim, 1)
        self.assertFalse(np.isnan(packed).any())

    def test_a_call_is_one_kernel(self):
        run = jk.prepare(model, _params())
        run(_X)
        folded = run.program(_X)[0].folded
        text = folded.func.lower(*folded.args, _X).as_text()
        self.assertEqual((text.count("@jaxkernels_native"), text.count("rsqrt")), (1, 0))

    def test_a_scan_keeps_no_copy_of_the_weights_for_each_step(self):
        def looped(weights, x):
            return lax.scan(lambda x, i: (jnp.tanh(x @ weights[i % 2]), None), x, jnp.arange(99))[0]

        weights, x = support.random((2, 64, 64), scale=0.1), support.random((20, 64))
        run = jk.prepare(looped, weights)
        support.assert_close(run(x), looped(jnp.asarray(weights), x))
        held = sum(array.nbytes for array in run.program(x)[0].folded.args)
        self.assertLess(held, 3 * weights.nbytes)

    def test_noise_without_a_key_is_drawn_at_each_use(self):
        def noise():
            return lax.scan(lambda c, _: (c + lax.rng_uniform(0.0, 1.0, ()), None), 0.0, length=2)[
                0
            ]

        run = jk.prepare(lambda weight, x: x * (weight + noise()), jnp.ones(()))
        self.assertNotEqual(run(1.0), run(1.0))

    def test_a_weak_result_stays_weak(self):
        weak = jnp.full((40, 40), 0.5)
        self.assertEqual(jax.typeof(jk.prepare(jnp.matmul, weak)(weak)), jax.typeof(weak @ weak))

    def test_odd_norms_give_what_the_function_gives(self):
        params = _params()
        params["scale"] = params["scale"].at[..., :4].set(jnp.array([0, 0, np.inf, 1e30]))
        params["variance"] = (
            params["variance"].at[..., 1:6].set(jnp.array([0, 1, 1, 1e-37, np.inf]))
        )
        params["mean"] = params["mean"].at[..., 4].set(1e6)
        x = _X.copy()
        x[0, 3, 3, 0] = np.inf
        ours, theirs = jk.prepare(model, params)(x), model(params, x)
        for channel in range(8):
            support.assert_close(ours[..., channel], theirs[..., channel])

    def test_it_traces_once_for_each_shape_and_flag(self):
        traces = []

        def counted(params, x, scale, *, negate=False):
            traces.append(x.shape)
            return {"y": model(params, -x if negate else x) * scale, "name": "net"}

        run = jk.prepare(counted, params := _params())
        for scale, x, negate in (
            (1.0, _X, False),
            (2.0, -_X, False),
            (2.0, _X, True),
            (3.0, _X[:, 1:], True),
        ):
            result = run(x, scale, negate=negate)
            self.assertEqual(result["name"], "net")
            support.assert_close(result["y"], model(params, -x if negate else x) * scale)
        self.assertLen(traces, 3)

    @parameterized.parameters(
        (jax.jit,),
        (lambda f: jax.grad(lambda x: jnp.square(f(x)).sum()),),
        (lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),),
        (lambda f: jax.export.export(jax.jit(f))(_X).call,),
        (lambda f: jax.jit(jax.grad(lambda x: jnp.square(f(x)).sum())),),
        (lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],),
        (lambda f: jax.jit(jk.accelerate(lambda x: f(f(x)))),),
        (lambda f: jk.prepare(lambda x: f(x) + 1),),
        (lambda f: jax.jit(jax.shard_map(f, mesh=_mesh(), in_specs=_ROWS, out_specs=_ROWS)),),
    )
    def test_it_can_be_transformed(self, transform):
        run, plain = jk.prepare(model, params := _params()), functools.partial(model, params)
        run(_X)
        support.assert_close(transform(run)(_X), transform(plain)(_X))

    @parameterized.product(
        transform=[
            lambda f: f,
            lambda f: lambda x: lax.scan(lambda x, _: (f(x) / 9, None), x, length=2)[0],
            lambda f: lambda x: jax.vmap(f)(jnp.stack([x, -x])),
        ],
        function=[model, jk.accelerate(model)],
    )
    def test_weights_stay_packed_inside_another_jit(self, transform, function):
        run = jk.prepare(function, params := _params())
        outer = jax.jit(transform(run))
        text = outer.lower(_X).as_text()
        self.assertEqual((text.count("@jaxkernels_native"), text.count("rsqrt")), (1, 0))
        self.assertNotIn("3x3x32x32", text)
        support.assert_close(outer(_X), transform(functools.partial(model, params))(_X))

    def test_inside_another_jit_with_effects_and_keys(self):
        seen = []

        def noisy(params, x):
            jax.debug.callback(seen.append, params["mean"].sum())
            return model(params, x)

        def masked(params, x):
            return model(params, x) * jax.random.uniform(jax.random.key(0), x.shape)

        for function in noisy, masked:
            run = jk.prepare(function, params := _params())
            support.assert_close(jax.jit(run)(_X), function(params, _X))
        jax.effects_barrier()
        self.assertLen(seen, 2)

    def test_it_can_be_exported_for_any_batch(self):
        run = jk.prepare(model, params := _params())
        batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 30, 28, 32"), _X.dtype)
        exported = jax.export.export(run)(batch)
        self.assertNotIn("jaxkernels_native", exported.mlir_module())
        support.assert_close(exported.call(_X), model(params, _X))

    def test_lower_takes_flags(self):
        run = jk.prepare(lambda p, x, negate: model(p, -x if negate else x), params := _params())
        support.assert_close(run.lower(_X, True).compile()(_X), model(params, -_X))

    def test_weights_may_be_tracers(self):
        def loss(prepare, params):
            return jnp.square(prepare(model, params)(_X)).sum()

        ours, theirs = (jax.grad(loss, 1)(p, _params()) for p in (jk.prepare, functools.partial))
        jax.tree.map(support.assert_close, ours, theirs)

    @parameterized.parameters("debug_nans", "debug_infs", "disable_jit")
    def test_debug_flags(self, flag):
        def pooled(params, x):
            y = jnp.where(params["mask"] < 0, 0, model(params, x))
            return lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")

        params = _params() | {"mask": np.float32([0, -np.inf] * 16)}
        expected, bad = pooled(params, _X), _X.copy()
        bad[0, 3, 3, 0] = np.nan if flag == "debug_nans" else np.inf
        with getattr(jax, flag)(True):
            run = jk.prepare(pooled, params)
            support.assert_close(run(_X), expected)
            if flag != "disable_jit":
                with self.assertRaises(FloatingPointError):
                    jk.prepare(lambda p, x: model(p, x) + x, params)(bad)

    def test_the_interpreter_exits_quietly(self):
        script = (
            "import jax, jax.numpy as jnp, jaxkernels as jk\n"
            "layer = lambda w, x: jax.lax.conv(x, w * 2, (1, 1), 'SAME') + jnp.exp(w).sum()\n"
            "run = jk.prepare(layer, jnp.ones((16, 16, 3, 3)))\n"
            "for side in 30, 31, 32: run(jnp.ones((1, 16, side, side)))"
        )
        ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        self.assertEqual((ended.returncode, ended.stderr.count("Traceback")), (0, 0), ended.stderr)

    def test_threads_get_the_answers_of_one(self):
        images = [_X[:, : 29 + i % 2] * i for i in range(16)]
        run = jk.prepare(model, _params())
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = list(pool.map(run, images))
        for x, y in zip(images, results, strict=True):
            np.testing.assert_array_equal(y, run(x))

    def test_later_changes_to_the_weights_have_no_effect(self):
        expected, params = model(_params(), _X), _params()
        on_host = jax.tree.map(np.array, params)
        runs = [jk.prepare(model, own) for own in (params, on_host)]
        runs += (jk.prepare(functools.partial(model, own)) for own in (params, on_host))
        on_host["weight"][...] = 0
        params["mean"] = params["mean"] + 1
        params["weight"].delete()
        for run in runs:
            support.assert_close(run(_X), expected)

    def test_a_weight_that_is_returned_belongs_to_the_caller(self):
        params = _params()
        run = jk.prepare(lambda params, x: (params["mean"], params["scale"] * 2, x + 1), params)
        for _ in range(2):
            mean, scale, _ = run(_X)
            np.testing.assert_array_equal([mean, scale], [params["mean"], params["scale"] * 2])
            mean.delete()
            scale.delete()

    def test_shapes_share_the_packed_weights_which_are_freed_with_it(self):
        params = _params(256)
        size, before = sum(leaf.nbytes for leaf in params.values()), _held_bytes()
        run = jk.prepare(functools.partial(model, stride=2), params)
        for height in (8, 40, 41):
            run(np.ones((1, height, 30, 256), np.float32))
        self.assertBetween(_held_bytes() - before, 0.9 * size, 1.1 * size)
        jax.jit(run).lower(np.ones((1, 8, 30, 256), np.float32))
        del run
        self.assertLessEqual(_held_bytes(), before)

    def test_winograd_does_not_outgrow_the_weights(self):
        params = _params(64)
        size, before = sum(leaf.nbytes for leaf in params.values()), _held_bytes()
        run, x = jk.prepare(model, params), np.ones((1, 56, 56, 64), np.float32)
        self.assertIn("winograd", jk.explain(run, x))
        run(x)
        self.assertLess(_held_bytes() - before, 2.5 * size)


if __name__ == "__main__":
    absltest.main()
