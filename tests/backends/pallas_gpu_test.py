"""Pools and deformable convolution: in the interpreter everywhere, and compiled on a card."""

import functools
import re
from unittest import mock

import deform_conv_suite
import gpu_support
import jax
import jax.numpy as jnp
import numpy as np
import pool_suite
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels._src.ops.deform_conv.gpu import fused, unfused
from jaxkernels._src.pallas.gpu import launch

_WINDOW = {"window": (3, 2), "stride": 2, "padding": 1}


def _exact_in_tf32(arrays):
    """Few enough bits that no sample, weight or cotangent is rounded on its way to a product."""
    steps = {"x": 1, "offset": 2, "mask": 1, "weight": 2, "bias": 4}
    shifts = {"offset": 0.25}
    return {
        name: (
            np.round(support.widen(a).clip(-3, 3) * steps[name]) / steps[name] + shifts.get(name, 0)
        ).astype(a.dtype)
        for name, a in arrays.items()
    }


def _call(name, implementation):
    """An operator as a function of a dict of arrays, and a small such dict."""
    function = jk.deform_conv2d if name == "fused" else getattr(jk, name)
    operator = functools.partial(function, implementation=implementation)
    if name == "fused":
        arrays = _exact_in_tf32(deform_conv_suite.inputs((1, 2), None, (16, 3, 1, 1), size=(3, 4)))
        return lambda a: operator(**a, precision="high"), arrays
    if name != "deform_conv2d":
        return lambda a: operator(**a, **_WINDOW), {"x": support.random((2, 5, 6, 3))}
    arrays = deform_conv_suite.inputs((1, 2), size=(3, 4))
    return lambda a: operator(**a, precision="highest", activation="leaky_relu"), arrays


def _gradient(function):
    return jax.grad(lambda arrays: jnp.sum(function(arrays) ** 2))


class _Kernels(metaclass=parameterized.TestGeneratorMetaclass):
    """What the families' suites are too small, or too exact, to reach."""

    implementation = None

    def check_layer(self, arrays, kernel, **options):
        """Against the reference, and that the forward kernel is the one named `kernel`."""
        ours = functools.partial(
            jk.deform_conv2d, **options, precision="high", implementation=self.implementation
        )
        reference = functools.partial(jk.reference.deform_conv2d, **options)
        expected = reference(**arrays)
        cotangent = np.round(support.random(expected.shape, seed=100)).astype(arrays["x"].dtype)
        y, gradients = support.value_and_gradients(ours, arrays, cotangent)
        support.assert_close(y, expected)
        support.assert_gradients(gradients, reference, arrays, cotangent)
        if launch.has_products(interpret=self.implementation != "pallas"):
            text = jax.jit(ours).lower(**arrays).as_text(debug_info=True)
            self.assertIn(f"deform_conv2d_{kernel}", text)

    @parameterized.named_parameters(
        ("ragged_chunks_and_outputs", (40, 135, 1, 1), "float32", {"padding": "SAME"}, ()),
        ("offset_groups_across_groups", (96, 10, 2, 3), "bfloat16", {"stride": (1, 2)}, ("bias",)),
        ("groups_in_an_offset_group", (32, 16, 2, 1), "float16", {"dilation": 2}, ("mask",)),
    )
    def test_fused_layers_larger_than_a_tile(self, channels, dtype, options, omitted):
        # Few blocks, so that each sums the weight's gradient over several tiles of pixels.
        self.enter_context(mock.patch.object(fused, "_WEIGHT_BLOCKS", 8))
        arrays = deform_conv_suite.inputs((1, 2), options, channels, size=(11, 7), dtype=dtype)
        arrays = {k: a for k, a in _exact_in_tf32(arrays).items() if k not in omitted}
        self.check_layer(arrays, "forward", groups=channels[2], **options)

    @parameterized.parameters(((36, 4, 2, 3), "columns"), ((40, 80, 40, 2), "depthwise"))
    def test_unfused_layers_an_image_at_a_time(self, channels, kernel):
        self.enter_context(mock.patch.object(unfused, "_COLUMN_ELEMENTS", 1))
        arrays = _exact_in_tf32(deform_conv_suite.inputs((1, 2), None, channels, size=(9, 5)))
        self.check_layer(arrays, f"{kernel}_forward", groups=channels[2])

    @parameterized.parameters(
        ("bfloat16", 2.0**-8, 80),
        ("float16", 2.0**-11, 80),
        ("float32", 2.0**-10, 80),
        ("bfloat16", 2.0**-8, 5),  # Not fused.
    )
    def test_default_precision_loses_only_the_rounding_of_operands(self, dtype, rounding, channels):
        arrays = deform_conv_suite.inputs((1, 2), None, (channels, 72, 1, 1), dtype=dtype)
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
        arrays = _exact_in_tf32(deform_conv_suite.inputs((1, 1), None, (16, 3, 1, 1), size=(3, 4)))
        arrays["bias"][:] = np.nan, 6, 0
        options = {"activation": activation, "negative_slope": -0.5}
        y = jk.deform_conv2d(
            **arrays, **options, precision="high", implementation=self.implementation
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
            gpu_support.jit(transform(function))(arrays)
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

    @parameterized.parameters("deform_conv2d", "fused", "max_pool")
    def test_gradients_under_vmap(self, name):
        def over_images(function):
            gradient = jax.grad(lambda a: function(a).sum())
            each = jax.vmap(lambda x, a: gradient(a | {"x": x}), (1, None))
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
        ("deform_conv2d", {"columns_forward", "columns_input_gradient", "columns_field_gradient"}),
        ("max_pool", {"forward", "backward"}),
        ("avg_pool", {"forward", "backward"}),
    )
    def test_reverse_mode_runs_the_backward_kernels(self, name, kernels):
        def launched(implementation):
            function, arrays = _call(name, implementation)
            text = jax.jit(_gradient(function)).lower(arrays).as_text(debug_info=True)
            return set(re.findall(rf"\b{name}_(\w*(?:ward|_gradient))\)*/", text)), text

        found, text = launched(self.implementation)
        self.assertEqual(found, kernels)
        self.assertNotIn("reduce_window", text)
        self.assertEmpty(launched("xla")[0])


class InterpretedDeformConvTest(gpu_support.Interpreted, deform_conv_suite.Suite):
    pass


class InterpretedPoolTest(gpu_support.Interpreted, pool_suite.Suite):
    pass


class InterpretedKernelsTest(gpu_support.Interpreted, _Kernels, support.TestCase):
    pass


@gpu_support.on_gpu
class RealDeformConvTest(deform_conv_suite.Suite):
    implementation = "pallas"


@gpu_support.on_gpu
class RealPoolTest(pool_suite.Suite):
    implementation = "pallas"


@gpu_support.on_gpu
class RealKernelsTest(_Kernels, support.TestCase):
    implementation = "pallas"


class LoweringTest(support.TestCase):
    @parameterized.parameters("deform_conv2d", "fused", "max_pool", "avg_pool")
    def test_for_cuda(self, name):
        gpu_support.assert_training_lowers(*_call(name, "pallas"))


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

    def test_a_batch_that_only_vmap_makes_too_large(self):
        function, _ = _call("max_pool", "interpret_gpu")
        x = jax.ShapeDtypeStruct((3, 16, 1024, 1024, 64), np.uint8)
        self.assert_not_implemented(r"at most 2\*\*31", jax.jit(jax.vmap(function)).lower, {"x": x})

    @parameterized.parameters("deform_conv2d", "max_pool")
    def test_a_card_before_ampere(self, name):
        t4 = mock.Mock(platform="gpu", compute_capability="7.5")
        self.enter_context(mock.patch.object(launch, "jax_backend")).get_default_device = lambda: t4
        # Traces do not depend on what a mock says.
        jax.clear_caches()
        self.addCleanup(jax.clear_caches)
        function, arrays = _call(name, "pallas")
        lower = jax.jit(function).trace(arrays).lower
        self.assert_not_implemented(r"8\.0 or later.* 7\.5", lower, lowering_platforms=("cuda",))

    def test_export(self):
        function, arrays = _call("max_pool", "pallas")

        def export(platforms, **options):
            return jax.export.export(jax.jit(function), platforms=platforms, **options)(arrays)

        self.assert_not_implemented("needs an NVIDIA GPU.* cpu", export, ["cpu"])
        if launch.compiler() == "mosaic":
            self.assertIn("mosaic_gpu", export(["cuda"]).mlir_module())
            return
        self.assert_refused(ValueError, "xla.gpu.triton", [export], ["cuda"])
        unchecked = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")]
        self.assertIn("triton", export(["cuda"], disabled_checks=unchecked).mlir_module())


if __name__ == "__main__":
    absltest.main()
