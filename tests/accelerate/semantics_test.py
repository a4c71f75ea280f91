"""`accelerate` changes nothing but speed: transformations, effects, devices and odd arguments."""

import functools
import inspect
import itertools
import sys

import chex
import jax
import jax.numpy as jnp
import native_support
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import checkify

import jaxkernels as jk

_X, _W = support.random((4, 10, 9, 8)), support.random((3, 3, 8, 8), seed=1, scale=0.1)


def conv(x, weight, stride=1, **options):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, weight, (stride,) * 2, "SAME", None, None, numbers, **options
    )


def layer(x, weight):
    """A layer."""
    return jnp.tanh(conv(x, weight) * 2 + x)


def _total(function):
    return lambda *args: jnp.square(function(*args)).sum()


# Each takes a function of an image and a weight to another.
_TRANSFORMATIONS = {
    "jit": jax.jit,
    "grad": lambda f: jax.grad(_total(f), 1),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x[::-1], w * w))[1],
    "vmap": lambda f: lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, x * x]), w).sum(0),
    "vmap of weights": lambda f: (
        lambda x, w: jax.vmap(f, (None, -1))(x, jnp.stack([w, w * w], -1))[1]
    ),
    "remat": jax.checkpoint,
}


class SemanticsTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))

    def check(self, fast, plain, *args, native=True):
        lowered = jax.jit(fast).lower(*args)
        self.assertEqual(bool(native_support.kernels(lowered)), native)
        self.assertEqual("stablehlo.convolution" not in lowered.as_text(), native)
        ours, theirs = lowered.compile()(*args), jax.jit(plain)(*args)
        chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
        jax.tree.map(support.assert_close, ours, theirs)

    @parameterized.parameters(
        *itertools.product(_TRANSFORMATIONS, ["grad"]),
        *itertools.product(["grad"], _TRANSFORMATIONS),
        ("jvp", "vmap"),
        ("vmap of weights", "jvp"),
    )
    def test_transformations_in_any_order(self, first, second):
        inner, outer = _TRANSFORMATIONS[first], _TRANSFORMATIONS[second]
        for fast in (outer(inner(jk.accelerate(layer))), outer(jk.accelerate(inner(layer)))):
            self.check(fast, outer(inner(layer)), _X, _W)

    def test_signature_and_values_that_are_no_arrays(self):
        def model(x, weight, *, train, name=None):
            """A model."""
            return {"y": layer(x, weight) if train else x, "name": name, "rest": (None, 3, train)}

        fast = jk.accelerate(model)
        self.assertEqual((fast.__name__, fast.__doc__), ("model", "A model."))
        self.assertEqual(inspect.signature(fast), inspect.signature(model))
        result = fast(_X, _W, train=True, name="net")
        support.assert_close(result.pop("y"), layer(_X, _W))
        self.assertEqual(result, {"name": "net", "rest": (None, 3, True)})

    def test_outside_jit_it_sees_new_values_and_compiles_once(self):
        state = {"scale": 1.0, "weight": _W}
        fast = jk.accelerate(lambda x: jax.nn.relu(conv(x, state["weight"]) * state["scale"]))
        for state["scale"] in (1.0, -2.0):
            support.assert_close(fast(_X), fast.__wrapped__(_X))
        state["weight"] = -_W
        with jax.log_compiles(), self.assertNoLogs("jax._src.interpreters.pxla", "WARNING"):
            y = fast(_X)
        support.assert_close(y, fast.__wrapped__(_X))

    def test_vmap_keeps_shared_results_and_named_axes(self):
        def model(x, weight):
            y = layer(x[None], weight)
            return y - lax.pmean(y, "batch"), jax.jit(lambda y, w: (y, w * 2))(y, weight)[1]

        mapped = functools.partial(
            jax.vmap, in_axes=(0, None), out_axes=(0, None), axis_name="batch"
        )
        self.check(mapped(jk.accelerate(model)), mapped(model), _X, _W)

    def test_what_has_no_gradient_needs_no_rule(self):
        def loss(model, x, weight):
            y, frozen = model(x, weight)
            return (y * jax.pure_callback(np.cos, jax.typeof(frozen), frozen)).sum()

        def model(x, weight):
            return layer(x, weight), lax.stop_gradient(conv(x, weight))

        gradient = jax.grad(loss, 2)
        self.check(*(functools.partial(gradient, m) for m in (jk.accelerate(model), model)), _X, _W)

    def test_effects_keep_their_order_inside_loops(self):
        seen = []

        def model(x, weight):
            def body(state):
                i, x = state
                jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
                return i + 1, layer(x, weight)

            y = lax.while_loop(lambda state: state[0] < 3, body, (0, x))[1]
            jax.debug.callback(lambda: seen.append("end"), ordered=True)
            return y

        self.check(jk.accelerate(model), model, _X, _W)
        jax.effects_barrier()
        self.assertEqual(seen, [0, 1, 2, "end"] * 2)

    def test_references(self):
        def model(total, x, weight):
            total[...] += abs(y := layer(x, weight)).sum()
            return y

        total = jax.new_ref(jnp.zeros(()))
        support.assert_close(jax.jit(jk.accelerate(model))(total, _X, _W), layer(_X, _W))
        np.testing.assert_allclose(total[...], abs(layer(_X, _W)).sum(), 1e-5)

    def test_checks(self):
        def checked(x):
            checkify.check((y := layer(x, _W)).max() < 0, "positive")
            return y

        error, _ = checkify.checkify(jk.accelerate(checked))(_X)
        self.assertIn("positive", error.get())

    def test_random_keys(self):
        def model(key, x, weight):
            return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), layer(x, weight), 0), key

        fast = jax.jit(jk.accelerate(model))(jax.random.key(1), _X, _W)
        support.assert_close(fast[0], model(jax.random.key(1), _X, _W)[0])

    def test_an_empty_slice_beside_a_broadcast(self):
        def model(x, weight):
            return layer(x, weight) + jnp.exp(jnp.broadcast_to(x[0], x.shape)), x[0, 0, 0, :0]

        self.check(jk.accelerate(model), model, _X, _W)

    def test_named_scopes_reach_the_compiled_program(self):
        def model(x, weight):
            with jax.named_scope("stem"):
                return layer(x, weight)

        text = jax.jit(jk.accelerate(model)).lower(_X, _W).compile().as_text()
        self.assertRegex(text, r'%native_layer_conv_mul_add_tanh.*op_name="[^"]*stem/')

    def test_the_highest_precision_is_direct(self):
        x, weight = np.ones((2, 32, 32, 64), "f4"), np.ones((3, 3, 64, 64), "f4")
        for precision, algorithm in (None, "winograd"), ("highest", "direct"):
            fast = jk.accelerate(functools.partial(conv, precision=precision))
            self.assertIn(algorithm, native_support.kernels_of(fast, x, weight)[0])

    @parameterized.parameters("bfloat16", "float16")
    def test_half_types_round_where_the_program_does(self, dtype):
        x, weight = ((array * 8).round().astype(jnp.dtype(dtype)) for array in (_X, _W))

        def model(x, weight):
            return (conv(x, weight) * 300 + x).astype(np.float32) / 7

        np.testing.assert_allclose(jk.accelerate(model)(x, weight), model(x, weight), 2e-7)

    @parameterized.parameters("float64", "int32")
    def test_other_types_stay_with_xla(self, dtype):
        self.enable(dtype)
        arrays = (_X * 9).astype(dtype), (_W * 90).astype(dtype)
        self.check(jk.accelerate(conv), conv, *arrays, native=False)
        self.assertIn(f"no {dtype}", jk.explain(conv, *arrays))

    def test_export_holds_no_kernel(self):
        image = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 10, 9, 8"), np.float32)
        exported = jax.export.export(jax.jit(jk.accelerate(layer)))(image, _W)
        self.assertNotIn("jaxkernels_native", exported.mlir_module())
        support.assert_close(exported.call(_X, _W), layer(_X, _W))

    @parameterized.parameters(jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
    def test_a_partitioned_jit_stays_as_it_was(self, kind):
        mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
        x, weight = jax.device_put(
            (_X, _W), tuple(jax.NamedSharding(mesh, p) for p in (jax.P("data"), jax.P()))
        )
        with jax.set_mesh(mesh):
            gradient = jax.grad(_total(jk.accelerate(layer)))
            self.check(gradient, jax.grad(_total(layer)), x, weight, native=False)

    @parameterized.parameters(True, False)
    def test_shard_map_takes_the_kernels(self, is_inside):
        mesh = jax.make_mesh(
            (2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
        )
        specs = {"in_specs": (jax.P("data"), jax.P()), "out_specs": jax.P("data")}
        sharded = functools.partial(jax.shard_map, mesh=mesh, **specs)

        def model(x, weight):
            return layer(x, weight) + weight[0, 0, :1, None, None]

        fast = sharded(jk.accelerate(model)) if is_inside else jk.accelerate(sharded(model))
        self.check(*(jax.value_and_grad(_total(f), (0, 1)) for f in (fast, model)), _X, _W)

    def test_the_work_of_a_long_program_is_linear_in_its_size(self):
        def calls(depth):
            def model(x, weight):
                for _ in range(depth):
                    x = layer(x, weight)
                return x

            counter = itertools.count()
            sys.setprofile(lambda *_: next(counter))
            try:
                table = jk.explain(model, _X, _W)
            finally:
                sys.setprofile(None)
            self.assertLen(table.splitlines(), depth + 1)
            return next(counter)

        calls(2)
        self.assertLess(calls(500), 10.5 * calls(50))

    def test_only_a_function_is_taken(self):
        self.assert_refused(
            TypeError, "takes a function", [jk.accelerate, jk.prepare, jk.explain], _X
        )


if __name__ == "__main__":
    absltest.main()
