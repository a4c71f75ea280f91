"""Every operator under every JAX transformation."""

import dataclasses
import functools
import inspect
import re

import deform_conv_suite
import forms
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkernels as jk

_WITHOUT_BATCH = ("weight", "bias", "threshold", "negative_slope", "beta")
_COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One small call of an operator, as a function of a dict of its float arrays."""

    name: str
    arrays: dict
    options: dict = dataclasses.field(default_factory=dict)
    integers: dict = dataclasses.field(default_factory=dict)
    unbatched: tuple = _WITHOUT_BATCH

    def _run(self, function, arrays):
        options = dict(self.options)
        if "precision" in inspect.signature(function).parameters:
            options["precision"] = "highest"
        result = function(**self.integers | arrays, **options)
        return result[0] if isinstance(result, tuple) else result

    def __call__(self, arrays):
        return self._run(getattr(jk, self.name), arrays)

    def reference(self, **arrays):
        return self._run(getattr(jk.reference, self.name), arrays)

    @functools.cached_property
    def expected(self):
        return self.reference(**self.arrays)

    @property
    def cotangent(self):
        return support.random(self.expected.shape, seed=1)

    @property
    def all_arrays(self):
        return self.arrays | self.integers

    @property
    def specs(self):
        return {n: P() if n in self.unbatched else P("batch") for n in self.all_arrays}

    def like_arrays(self, seed):
        return {name: support.random(a.shape, seed=seed) for name, a in self.arrays.items()}


def _arrays(**shapes):
    return {name: support.random(shape) for name, shape in shapes.items()}


_X = _arrays(x=(2, 4, 5, 8))
_VOLUME = _arrays(x=(2, 2, 4, 4, 2), weight=(1, 2, 2, 2, 2), bias=(2,))
_SCALAR = np.array(0.7, np.float32)
_POOL = {"window": (2, 2), "stride": (1, 2), "padding": ((1, 0), 0)}
_BLOCKED = ("portable", "tiny_blocks")
# Each call, followed by the forms to force. Without any, it takes the one that it chooses.
_TABLE = [
    (Call("conv3d", _VOLUME), *_BLOCKED),
    (Call("conv3d", _VOLUME | _arrays(weight=(1, 2, 2, 1, 2)), {"groups": 2}), "cpu"),
    (Call("deform_conv2d", deform_conv_suite.inputs((1, 2), size=(3, 4))), *_BLOCKED),
    (Call("max_pool", _X, _POOL), *forms.PLAIN),
    (Call("avg_pool", _X, _POOL), *forms.PLAIN),
    (Call("adaptive_max_pool", _X, {"size": (2, 3)}), "cpu"),
    (Call("adaptive_avg_pool", _X, {"size": (2, 3)}), "cpu"),
    (Call("interpolate", _X, {"size": (7, 3), "method": "linear"}), "cpu"),
    (Call("global_max_pool", _X),),
    (Call("global_avg_pool", _X),),
    *((Call(name, _X),) for name in ("relu", "sigmoid", "tanh", "exp")),
    (Call("relu6", _X | {"threshold": _SCALAR}),),
    (Call("leaky_relu", _X | {"negative_slope": _SCALAR}),),
    (Call("swish", _X | {"beta": _SCALAR}),),
    (Call("conv2d", _X | _arrays(weight=(2, 2, 8, 3))),),
    (Call("conv_transpose2d", _X | _arrays(weight=(2, 2, 3, 8)), {"stride": 2}),),
    (Call("conv_transpose3d", _VOLUME),),
    (
        Call(
            "deform_conv3d",
            _arrays(x=(2, 2, 2, 3, 2), offset=(2, 2, 2, 3, 3), weight=(1, 1, 1, 2, 2)),
        ),
    ),
    (Call("max_pool_with_indices", _X, _POOL),),
    (
        Call(
            "max_unpool",
            _arrays(x=(2, 2, 1)),
            {"size": (4,)},
            {"indices": np.int32([[[1], [2]], [[0], [3]]])},
        ),
    ),
    (Call("grid_sample", _X | _arrays(grid=(2, 3, 2, 2))),),
    (Call("affine_grid", _arrays(theta=(2, 2, 3)), {"size": (3, 4)}),),
    # Its result has a row for each box, so the boxes are what is sharded.
    (
        Call(
            "roi_align",
            _X | {"boxes": np.float32([[0.3, 0.6, 4.4, 3.1], [1.2, 0.1, 2.9, 3.8]])},
            {"size": (2, 2)},
            {"batch_indices": np.int32([1, 0])},
            unbatched=("x",),
        ),
    ),
    (
        Call(
            "deformable_attention",
            _arrays(value=(2, 10, 2, 2), locations=(2, 3, 2, 2, 2, 2), weights=(2, 3, 2, 2, 2)),
            {"spatial_shapes": ((2, 3), (2, 2))},
        ),
    ),
]
_FORMS = [(call, form) for call, *names in _TABLE for form in names or ["automatic"]]
# Compiling these operators' derivatives under every transformation doubles this file's time.
_SLOW = (
    ()
    if support.SAMPLES > 1
    else ("deform_conv3d", "grid_sample", "roi_align", "deformable_attention")
)


def _each_form(without=(), only=None):
    return parameterized.named_parameters(
        (f"_{call.name}_{form}", call, form)
        for call, form in _FORMS
        if call.name not in without and (only is None or form in only)
    )


def _stacked(*dicts, axis=0):
    return {name: np.stack([d[name] for d in dicts], axis) for name in dicts[0]}


class TransformationsTest(support.TestCase):
    def setUp(self):
        super().setUp()
        # These tests are about tracing, and the families' own tests check the optimised code.
        flag = "jax_disable_most_optimizations"
        self.addCleanup(jax.config.update, flag, jax.config.values[flag])
        jax.config.update(flag, True)

    def mesh(self):
        devices = jax.devices("cpu")[:2]
        if len(devices) < 2:
            self.skipTest("JAX was started with one CPU device.")
        return jax.sharding.Mesh(devices, ("batch",))

    def check_value_and_gradients(self, function, call):
        y, gradients = support.value_and_gradients(
            lambda **arrays: function(arrays), call.arrays, call.cotangent
        )
        support.assert_close(y, call.expected)
        support.assert_gradients(gradients, call.reference, call.arrays, call.cotangent)

    def test_the_table_holds_every_operator(self):
        self.assertCountEqual({call.name for call, _ in _FORMS}, jk.reference.__all__)

    @_each_form()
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

    @_each_form(without=_SLOW)
    def test_gradients_for_each_example(self, call, form):
        examples = [call.arrays, call.like_arrays(seed=2)]
        gradient = jax.grad(lambda arrays: (call(arrays) * call.cotangent).sum())
        with forms.use(form):
            gradients = jax.jit(jax.vmap(gradient))(_stacked(*examples))
        for i, arrays in enumerate(examples):
            found = {name: np.asarray(g)[i] for name, g in gradients.items()}
            support.assert_gradients(found, call.reference, arrays, call.cotangent)

    @_each_form(without=_SLOW)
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

    @_each_form(without=_SLOW)
    def test_remat_inside_scan(self, call, form):
        def halves(arrays):
            def step(total, share):
                return total + jax.checkpoint(call)(arrays) * share, None

            zeros = jnp.zeros(call.expected.shape, np.float32)
            return jax.lax.scan(step, zeros, np.float32([0.25, 0.75]))[0]

        with forms.use(form):
            self.check_value_and_gradients(halves, call)

    @_each_form()
    def test_shard_map(self, call, form):
        sharded = jax.shard_map(
            call, mesh=self.mesh(), in_specs=(call.specs,), out_specs=P("batch")
        )
        with forms.use(form):
            self.check_value_and_gradients(lambda arrays: sharded(arrays | call.integers), call)

    # Any box may read any image, and all boxes decide how many samples are taken.
    @_each_form(without=["roi_align"])
    def test_a_sharded_batch_needs_no_collective(self, call, form):
        mesh = self.mesh()
        arrays = jax.device_put(
            call.all_arrays, {name: NamedSharding(mesh, spec) for name, spec in call.specs.items()}
        )
        with forms.use(form):
            compiled = jax.jit(call).lower(arrays).compile()
            y = compiled(arrays)
        self.assertEmpty(re.findall(_COLLECTIVES, compiled.as_text()))
        self.assertEqual(y.sharding.shard_shape(y.shape)[0], 1)
        support.assert_close(y, call.expected)

    @_each_form(without=["roi_align"])
    def test_explicit_mesh_axes_keep_the_batch_sharded(self, call, form):
        explicit = (jax.sharding.AxisType.Explicit,)
        mesh = jax.sharding.Mesh(self.mesh().devices, ("batch",), axis_types=explicit)
        arrays = jax.device_put(
            call.all_arrays, {name: NamedSharding(mesh, spec) for name, spec in call.specs.items()}
        )
        floats = {name: arrays[name] for name in call.arrays}
        with forms.use(form), jax.set_mesh(mesh):
            y = jax.jit(call)(arrays)
            gradients = jax.eval_shape(jax.grad(lambda f: call(arrays | f).sum()), floats)
        self.assertEqual(jax.typeof(y).sharding.spec[0], "batch")
        support.assert_close(y, call.expected)
        for name, gradient in gradients.items():
            self.assertEqual(gradient.sharding.spec, jax.typeof(arrays[name]).sharding.spec)

    @_each_form()
    def test_export_with_a_symbolic_batch(self, call, form):
        (batch,) = jax.export.symbolic_shape("batch")
        shapes = {
            n: a if n in call.unbatched else jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype)
            for n, a in call.all_arrays.items()
        }
        with forms.use(form):
            exported = jax.export.export(jax.jit(call), platforms=("cpu", "cuda", "tpu"))(shapes)
            support.assert_close(exported.call(call.all_arrays), call.expected)

    @_each_form()
    def test_the_program_names_the_operator(self, call, form):
        with forms.use(form):
            self.assertIn(
                f"func.func private @{call.name}(", jax.jit(call).lower(call.arrays).as_text()
            )

    @_each_form(only=["cpu", "tiny_blocks"])
    def test_only_a_cpu_gets_the_cpu_form(self, call, form):
        gradient = jax.value_and_grad(lambda arrays: call(arrays).sum())
        with forms.use(form):
            traced = jax.jit(gradient).trace(call.arrays)
            for platform in ("cpu", "cuda", "tpu"):
                program = traced.lower(lowering_platforms=(platform,)).as_text()
                found = [op for op in forms.CPU_ONLY_OPERATIONS if op in program]
                self.assertEqual(bool(found), platform == "cpu", f"{platform} has {found}")


if __name__ == "__main__":
    absltest.main()
