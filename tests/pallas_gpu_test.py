"""The GPU kernels: in the interpreter everywhere, and compiled where there is an NVIDIA GPU."""

import functools
import re
import subprocess
import sys
import unittest
from unittest import mock

import deform_conv_suite
import jax
import jax.numpy as jnp
import numpy as np
import pool_suite
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels._src import gpu_launch, indexing, triton
from jaxkernels._src.deform_conv import gpu_kernels

_on_gpu = unittest.skipUnless(
    jax.default_backend() == "gpu" and triton.installed(),
    "Needs an NVIDIA GPU and a JAX with Pallas's Triton backend.",
)
_WINDOW = {"window": (3, 2), "stride": 2, "padding": 1}


def _call(name, implementation):
    """An operator as a function of a dict of arrays, and a small such dict."""
    operator = functools.partial(getattr(jk, name), implementation=implementation)
    if name != "deform_conv2d":
        return lambda a: operator(**a, **_WINDOW), {"x": support.random((2, 5, 6, 3))}
    arrays = deform_conv_suite.inputs((1, 2), size=(3, 4))
    return lambda a: operator(**a, precision="highest", activation="leaky_relu"), arrays


def _gradient(function):
    return jax.grad(lambda arrays: jnp.sum(function(arrays) ** 2))


@functools.cache
def _quick_compilation():
    """Options that shorten compiling, which is nearly all that an interpreted kernel costs."""
    options = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    older_emitters = options | {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0).lower().compile(older_emitters)
    except jax.errors.JaxRuntimeError:
        return options
    return older_emitters


def _jit(function):
    return jax.jit(function, compiler_options=_quick_compilation())


class _Interpreted:
    implementation = "interpret_gpu"

    def setUp(self):
        super().setUp()
        self.compile_quickly()
        plain = support.value_and_gradients

        def quick(function, *args):
            return _jit(functools.partial(plain, function))(*args)

        self.enter_context(mock.patch.object(support, "value_and_gradients", quick))


class _Kernels(metaclass=parameterized.TestGeneratorMetaclass):
    """What the families' suites are too small, or too exact, to reach."""

    implementation = None

    @parameterized.named_parameters(
        ("several_chunks_and_output_blocks", (40, 35, 1, 1), (9, 5)),
        ("offset_groups_across_weight_groups", (36, 4, 2, 3), (10, 3)),
        ("several_depthwise_chunks", (40, 80, 40, 2), (9, 5)),
    )
    def test_layers_larger_than_a_tile(self, channels, size):
        # Few programs, so that each sums the weight's gradient over several tiles of pixels.
        self.enter_context(mock.patch.object(gpu_kernels, "_WEIGHT_PROGRAMS", 24))
        options = {"padding": "SAME", "groups": channels[2]}
        self.assert_matches(
            functools.partial(
                jk.deform_conv2d, **options, precision="highest", implementation=self.implementation
            ),
            functools.partial(jk.reference.deform_conv2d, **options),
            deform_conv_suite.inputs((1, 2), {"padding": "SAME"}, channels, size=size),
        )

    @parameterized.parameters(("bfloat16", 2.0**-8), ("float16", 2.0**-11), ("float32", 2.0**-10))
    def test_default_precision_loses_only_the_rounding_of_operands(self, dtype, rounding):
        arrays = deform_conv_suite.inputs((1, 2), None, (80, 72, 1, 1), dtype=dtype)
        cotangent = support.random((2, 6, 6, 72), dtype)
        ours = functools.partial(jk.deform_conv2d, implementation=self.implementation)
        y, gradients = support.value_and_gradients(ours, arrays, cotangent)
        exact = functools.partial(jk.deform_conv2d, precision="highest")
        wide = {name: array.astype(np.float32) for name, array in arrays.items()}
        exact_y, exact_gradients = support.value_and_gradients(exact, wide, cotangent)
        for name, expected in (exact_gradients | {"y": exact_y}).items():
            error = support.widen((gradients | {"y": y})[name]) - support.widen(expected)
            # Two operands and the result are rounded. TF32 is cut off, so it loses a whole unit.
            self.assertLess(np.linalg.norm(error), 3 * rounding * np.linalg.norm(expected), name)

    @parameterized.parameters("relu", "relu6", "leaky_relu")
    def test_the_fused_activation_keeps_nan(self, activation):
        arrays = deform_conv_suite.inputs((1, 1), size=(3, 4))
        arrays["bias"][:] = np.nan, 6, 0
        options = {"activation": activation, "negative_slope": -0.5}
        y = jk.deform_conv2d(
            **arrays, **options, precision="highest", implementation=self.implementation
        )
        support.assert_close(y, jk.reference.deform_conv2d(**arrays, **options))

    def test_a_pool_larger_than_a_tile_with_more_taps_than_int8_counts(self):
        x, options = (
            support.random((1, 14, 15, 70)),
            {"window": (12, 12), "stride": 2, "padding": 5},
        )
        cotangent = support.random((1, 7, 7, 70), seed=1)
        (y, gradients), (expected, expected_gradients) = (
            support.value_and_gradients(
                functools.partial(jk.max_pool, **options, implementation=name), {"x": x}, cotangent
            )
            for name in (self.implementation, "xla")
        )
        np.testing.assert_array_equal(y, expected)
        support.assert_close(gradients["x"], expected_gradients["x"])

    def assert_like_xla(self, name, transform):
        """`transform(function)(arrays)` gives the same on the kernels as on XLA."""
        actual, expected = (
            _jit(transform(function))(arrays)
            for function, arrays in (_call(name, self.implementation), _call(name, "xla"))
        )
        jax.tree.map(support.assert_close, actual, expected)

    @parameterized.parameters("deform_conv2d", "max_pool", "avg_pool")
    def test_second_derivatives(self, name):
        def both_orders(function):
            gradient = _gradient(function)
            return lambda a: (
                jax.jvp(gradient, [a], [a])[1],
                _gradient(lambda b: gradient(b)["x"])(a),
            )

        self.assert_like_xla(name, both_orders)

    @parameterized.parameters("deform_conv2d", "max_pool")
    def test_gradients_under_vmap(self, name):
        def over_images(function):
            each = jax.vmap(lambda x, a: _gradient(function)(a | {"x": x}), (1, None))
            return lambda a: each(jnp.stack([a["x"], -2 * a["x"]], 1), a)

        self.assert_like_xla(name, over_images)

    @parameterized.parameters("deform_conv2d", "max_pool")
    def test_gradients_under_shard_map(self, name):
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("batch",))

        def sharded(function):
            def on_each_device(arrays):
                specs = {
                    k: jax.P("batch") if a.shape[0] == 2 else jax.P() for k, a in arrays.items()
                }
                mapped = jax.shard_map(
                    function, mesh=mesh, in_specs=(specs,), out_specs=jax.P("batch")
                )
                return mapped(arrays)

            return _gradient(on_each_device)

        self.assert_like_xla(name, sharded)

    @parameterized.parameters(
        ("deform_conv2d", {"forward", "input_gradient", "field_gradient", "weight_gradient"}),
        ("max_pool", {"forward", "backward"}),
        ("avg_pool", {"forward", "backward"}),
    )
    def test_reverse_mode_runs_the_backward_kernels(self, name, kernels):
        def launched(implementation):
            function, arrays = _call(name, implementation)
            text = jax.jit(_gradient(function)).lower(arrays).as_text(debug_info=True)
            return set(re.findall(rf"\b{name}_(\w+)\)*/pallas_call", text)), text

        found, text = launched(self.implementation)
        self.assertEqual(found, kernels)
        self.assertNotIn("reduce_window", text)
        self.assertEmpty(launched(None)[0])


class InterpretedDeformConvTest(_Interpreted, deform_conv_suite.Suite):
    pass


class InterpretedPoolTest(_Interpreted, pool_suite.Suite):
    pass


class InterpretedKernelsTest(_Interpreted, _Kernels, support.TestCase):
    pass


@_on_gpu
class RealDeformConvTest(deform_conv_suite.Suite):
    implementation = "pallas"


@_on_gpu
class RealPoolTest(pool_suite.Suite):
    implementation = "pallas"


@_on_gpu
class RealKernelsTest(_Kernels, support.TestCase):
    implementation = "pallas"


class RefusalTest(support.TestCase):
    def assert_not_implemented(self, pattern, function, *args, **kwargs):
        self.assert_refused(NotImplementedError, pattern, [function], *args, **kwargs)

    @parameterized.parameters("deform_conv2d", "max_pool", "avg_pool")
    def test_a_platform_without_a_kernel(self, name):
        function, arrays = _call(name, "pallas")
        with jax.default_device(jax.devices("cpu")[0]):
            for call in (function, jax.jit(jax.grad(lambda a: function(a).sum()))):
                self.assert_not_implemented("needs an NVIDIA GPU.* cpu", call, arrays)

    def test_pooling_has_no_tpu_kernel(self):
        self.assert_not_implemented("no TPU kernel", *_call("max_pool", "interpret_tpu"))

    def test_a_pool_of_another_rank(self):
        options = {"window": (2,), "stride": 1, "implementation": "interpret_gpu"}
        self.assert_not_implemented("2 spatial axes", jk.max_pool, support.row([1, 2]), **options)

    def test_an_unknown_dot_algorithm(self):
        options = {"precision": "BF16_BF16_F32_X6", "implementation": "interpret_gpu"}
        arrays = deform_conv_suite.inputs()
        self.assert_not_implemented("BF16_BF16_F32_X6", jk.deform_conv2d, **arrays, **options)

    @parameterized.parameters(("b", "symbolic"), ("1073741824", r"at most 2\*\*31"))
    def test_a_batch_that_cannot_be_indexed(self, batch, reason):
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 5, 6, 3"), np.float32)
        function, _ = _call("max_pool", "interpret_gpu")
        self.assert_not_implemented(reason, jax.eval_shape, function, {"x": x})

    @parameterized.parameters(jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit)
    def test_a_sharded_batch_outside_shard_map(self, axis_type):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("batch",), axis_types=(axis_type,))
        sharding = jax.NamedSharding(mesh, jax.P("batch"))
        function, arrays = _call("avg_pool", "interpret_gpu")
        self.assert_not_implemented("shard_map", function, jax.device_put(arrays, sharding))
        self.assert_not_implemented("shard_map", jax.jit(function, in_shardings=sharding), arrays)

    def test_only_pallas_needs_the_triton_backend(self):
        program = """if True:
            import functools, sys, jax, numpy, jaxkernels
            assert "jax.experimental.pallas" not in sys.modules
            sys.modules["jax.experimental.pallas.triton"] = None
            x = numpy.full((1, 2, 2, 1), 3, "f")
            pool = functools.partial(jaxkernels.avg_pool, window=(2, 2), stride=1)
            for name in ("xla", "interpret_gpu"):
                print(pool(x, implementation=name).item())
            traced = jax.jit(functools.partial(pool, implementation="pallas")).trace(x)
            traced.lower(lowering_platforms=("cuda",))
        """
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        self.assertEqual(result.stdout.split(), ["3.0", "3.0"], result.stderr)
        self.assertRegex(result.stderr, "NotImplementedError: .*no Triton backend")


class InterpreterTest(support.TestCase):
    @parameterized.parameters((-1, 0), (1, 0), (0, -1), (0, 1))
    def test_an_access_out_of_bounds_shows_as_nan(self, read_shift, write_shift):
        def copy(_, x, y):
            rows, columns = indexing.down(2), indexing.across(2)
            values = x.load((rows + read_shift, columns), rows >= 0)
            y.store((rows + write_shift, columns), rows >= 0, values)

        x = jnp.ones((2, 2))
        arrays = {"x": x}, {"y": jax.ShapeDtypeStruct(x.shape, x.dtype)}
        (y,) = gpu_launch.run(
            "copy", copy, (1,), gpu_launch.Tile(2, 2), *arrays, interpret=True, zeroed=True
        )
        self.assertTrue(np.isnan(y).any())


if __name__ == "__main__":
    absltest.main()
