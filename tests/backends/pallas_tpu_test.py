"""The TPU kernels: in the TPU interpreter everywhere, and compiled where there is a TPU."""

import functools
import re
import unittest
from unittest import mock

import deform_conv_suite
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

import jaxkernels as jk
from jaxkernels._src.ops.deform_conv.tpu import kernels as tpu_kernels
from jaxkernels._src.ops.deform_conv.tpu import plan as tpu_plan

_on_tpu = unittest.skipUnless(jax.default_backend() == "tpu", "Needs a TPU.")


def _layer(implementation, **options):
    convolve = functools.partial(jk.deform_conv2d, precision="highest", **options)
    return lambda arrays: convolve(**arrays, implementation=implementation)


def _gradient(function):
    return jax.grad(lambda arrays: jnp.sum(function(arrays) ** 2))


def _small():
    return deform_conv_suite.inputs((1, 2), size=(2, 3))


class _Checked:
    """Simulates a TPU's memories on two cores: a stray read raises, and unwritten memory is NaN."""

    implementation = "interpret_tpu"

    def setUp(self):
        super().setUp()
        self.compile_quickly()
        params = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
        self.enter_context(pltpu.force_tpu_interpret_mode(params))
        self.addCleanup(pltpu.reset_tpu_interpret_mode_state)
        # Each kernel has a detector of its own, which on some versions only prints.
        self.detectors = []
        plain = interpret_pallas_call.RaceDetectionState

        def remembered(*args, **kwargs):
            self.detectors.append(plain(*args, **kwargs))
            return self.detectors[-1]

        self.enter_context(
            mock.patch.object(interpret_pallas_call, "RaceDetectionState", remembered)
        )

    def tearDown(self):
        self.assertFalse(any(detector.races_found for detector in self.detectors))
        super().tearDown()


class _Kernels(metaclass=parameterized.TestGeneratorMetaclass):
    """What the family's suite is too small to reach, and the transformations."""

    implementation = None

    def assert_like_xla(self, transform, arrays, **options):
        actual, expected = (
            jax.jit(transform(_layer(name, **options)))(arrays)
            for name in (self.implementation, "xla")
        )
        jax.tree.map(support.assert_close, actual, expected)

    @parameterized.named_parameters(
        ("several_chunks_and_outputs", (300, 130, 1, 1), (3, 4)),
        ("offset_groups_across_weight_groups", (12, 4, 2, 3), (3, 4)),
        ("several_tiles", (3, 2, 1, 1), (19, 29)),
    )
    def test_layers_larger_than_a_block(self, channels, size):
        options = {"padding": "SAME", "groups": channels[2]}
        self.assert_matches(
            lambda **arrays: _layer(self.implementation, **options)(arrays),
            functools.partial(jk.reference.deform_conv2d, **options),
            deform_conv_suite.inputs((1, 2), {"padding": "SAME"}, channels, size=size),
        )

    def test_second_derivatives(self):
        def both_orders(function):
            gradient = _gradient(function)
            return lambda a: (
                jax.jvp(gradient, [a], [a])[1],
                _gradient(lambda b: gradient(b)["x"])(a),
            )

        self.assert_like_xla(both_orders, _small())

    def test_gradients_under_vmap_and_remat(self):
        def over_images(function):
            gradient = _gradient(jax.checkpoint(function))
            each = jax.vmap(lambda x, a: gradient(a | {"x": x}), (1, None))
            return lambda a: each(jnp.stack([a["x"], -2 * a["x"]], 1), a)

        self.assert_like_xla(over_images, _small(), activation="leaky_relu")

    def test_gradients_under_shard_map(self):
        arrays = _small()
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("batch",))
        specs = {k: jax.P() if k in ("weight", "bias") else jax.P("batch") for k in arrays}
        on_each = functools.partial(
            jax.shard_map, mesh=mesh, in_specs=(specs,), out_specs=jax.P("batch")
        )
        self.assert_like_xla(lambda function: _gradient(on_each(function)), arrays)

    @parameterized.parameters(
        (None, {"forward", "input_gradient", "weight_gradient"}),
        ("x", {"forward", "input_gradient"}),
        ("offset", {"forward", "weight_gradient"}),
    )
    def test_reverse_mode_runs_the_backward_kernels_that_it_needs(self, moving, kernels):
        arrays = _small()
        gradient = _gradient(lambda some: _layer(self.implementation)(arrays | some))
        lowered = jax.jit(gradient).lower({moving: arrays[moving]} if moving else arrays)
        text = lowered.as_text(debug_info=True)
        self.assertEqual(set(re.findall(r"\bdeform_conv2d_(\w+)\)*/pallas_call", text)), kernels)


class CheckedDeformConvTest(_Checked, deform_conv_suite.Suite):
    has_float64 = False
    # Each access costs a millisecond, and is compared with all before it.
    size = (2, 3)
    largest_batch = 1

    def test_images_and_chunks_on_two_cores(self):
        self.check(deform_conv_suite.inputs((1, 2), channels=(2, 2, 1, 2), size=(1, 3)))

    def sample(self, values, *args):
        # A grid of one step has no races, and a second core would compile again for each call.
        checked = pltpu.InterpretParams(detect_races=True) if len(values) < 100 else True
        with pltpu.force_tpu_interpret_mode(checked):
            return super().sample(values, *args)


class CheckerTest(_Checked, support.TestCase):
    def test_it_finds_a_race(self):
        call = tpu_kernels._call

        def taps_in_parallel(plan, name, kernel, inputs, outputs, _, arrays):
            return call(plan, name, kernel, inputs, outputs, tpu_kernels._TAP, arrays)

        arrays = deform_conv_suite.inputs((1, 3), size=(1, 3), batch=1)
        with mock.patch.object(tpu_kernels, "_call", taps_in_parallel):
            try:
                _layer(self.implementation)(arrays).block_until_ready()
                found = self.detectors.pop().races_found
            except jax.errors.JaxRuntimeError as error:
                # Newer versions raise at the first race, and do not record it.
                found = "RACE DETECTED" in str(error)
        self.assertTrue(found)

    def test_it_finds_a_read_out_of_bounds(self):
        arrays = deform_conv_suite.inputs((1, 1), size=(1, 2), batch=1)
        table = tpu_plan.Plan.table
        with (
            mock.patch.object(tpu_plan.Plan, "table", lambda *args: table(*args) + 1000),
            self.assertRaisesRegex(jax.errors.JaxRuntimeError, "(?i)out.of.bounds"),
        ):
            _layer(self.implementation)(arrays).block_until_ready()


class InterpretedKernelsTest(_Kernels, support.TestCase):
    implementation = "interpret_tpu"

    def setUp(self):
        super().setUp()
        self.compile_quickly()


@_on_tpu
class RealDeformConvTest(deform_conv_suite.Suite):
    implementation = "pallas"
    has_float64 = False


@_on_tpu
class RealKernelsTest(_Kernels, support.TestCase):
    implementation = "pallas"


class RefusalTest(support.TestCase):
    def assert_not_implemented(self, pattern, arrays, **options):
        """In the interpreter, and in a program for a TPU."""
        for name in ("interpret_tpu", "pallas"):
            convolve = functools.partial(jk.deform_conv2d, **options, implementation=name)
            with self.assertRaisesRegex(NotImplementedError, pattern):
                jax.jit(convolve).trace(**arrays).lower(lowering_platforms=("tpu",))

    def test_an_image_too_large_for_vmem(self):
        shapes = {"x": (1, 600, 600, 8), "offset": (1, 600, 600, 2), "weight": (1, 1, 8, 8)}
        arrays = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
        self.assert_not_implemented(r"need 1\d\d MiB of VMEM, and the limit is 120 MiB", arrays)

    @parameterized.parameters(("TPU v4", 15), ("TPU v5p", 60), ("TPU v6 lite", None))
    def test_the_limit_is_that_of_the_chip(self, kind, limit):
        shapes = {"x": (1, 400, 400, 8), "offset": (1, 400, 400, 2), "weight": (1, 1, 8, 8)}
        arrays = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
        chip = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
        mesh = jax.sharding.AbstractMesh((1,), ("chip",), abstract_device=chip)
        convolve = jax.jit(functools.partial(jk.deform_conv2d, implementation="pallas"))
        with jax.sharding.use_abstract_mesh(mesh):
            if limit:
                self.assert_not_implemented(f"VMEM, and the limit is {limit} MiB", arrays)
            else:
                program = convolve.trace(**arrays).lower(lowering_platforms=("tpu",))
                self.assertIn("tpu_custom_call", program.as_text())

    def test_a_batch_that_only_vmap_makes_too_large(self):
        arrays = {
            k: jax.ShapeDtypeStruct((1 << 24, *a.shape), a.dtype) for k, a in _small().items()
        }
        convolve = jax.vmap(lambda arrays: jk.deform_conv2d(**arrays, implementation="pallas"))
        with self.assertRaisesRegex(NotImplementedError, r"at most 2\*\*31"):
            jax.jit(convolve).trace(arrays).lower(lowering_platforms=("tpu",))

    def test_export_takes_the_kernel_for_a_tpu_alone(self):
        convolve = jax.jit(functools.partial(jk.deform_conv2d, implementation="pallas"))
        exported = jax.export.export(convolve, platforms=["tpu"])(**_small())
        self.assertIn("tpu_custom_call", exported.mlir_module())
        with self.assertRaisesRegex(NotImplementedError, "this program is for .*cpu"):
            jax.export.export(convolve, platforms=["tpu", "cpu"])(**_small())

    def test_float64(self):
        self.enable("float64")
        self.assert_not_implemented("no float64", deform_conv_suite.inputs(dtype="float64"))

    def test_an_unknown_dot_algorithm(self):
        self.assert_not_implemented("TF32_TF32_F32", _small(), precision="TF32_TF32_F32")

    def test_a_sharded_batch_outside_shard_map(self):
        arrays = _small()
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("batch",))
        arrays["x"] = jax.device_put(arrays["x"], jax.NamedSharding(mesh, jax.P("batch")))
        self.assert_not_implemented("shard_map", arrays)


if __name__ == "__main__":
    absltest.main()
