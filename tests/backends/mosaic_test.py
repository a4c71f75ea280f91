"""Compiles for TPUs, without one. `.ci/compile-tpu` installs what it needs.

With `JAXKERNELS_REQUIRE_TPU_COMPILER=1`, a missing compiler is a failure and not a skip.
"""

import dataclasses
import os
import re

import jax
import mosaic
import operator_calls
import support
from absl.testing import absltest, parameterized

from benchmarks.accelerator import workloads
from jaxkernels._src.ops.deform_conv.tpu import kernels as tpu_kernels
from jaxkernels._src.ops.deform_conv.tpu import plan as tpu_plan
from jaxkernels.bench import _workload


def _layer(x, out, **options):
    return _workload.deformable(x, out, (3, 3), padding=1, **options)


# The kernels take float32 operands from either type, so one type of each shape is enough.
_LAYERS = {
    name: workload
    for name, workload in workloads.TPU.items()
    if workload.operator == "deform_conv2d" and workload.dtype == "bfloat16"
} | {
    "grouped": _layer((2, 25, 42, 96), 48, groups=2, offset_groups=3),
    "highest": _layer((2, 25, 42, 64), 64, precision="highest"),
    "the largest image": _layer((1, 468, 468, 128), 128, stride=4),
}


def _training(workload):
    """A training call on the Pallas kernels, and the types of its arguments."""
    options = {**workload.options, "implementation": "pallas"}
    forward, arrays = dataclasses.replace(workload, options=options).forward(), workload.types()
    return _workload.with_gradients(forward), arrays, jax.eval_shape(forward, arrays)


class LowerTest(support.TestCase):
    """Pallas's translation to Mosaic, which needs no libtpu. It checks no layout or memory."""

    @parameterized.named_parameters((f"_{name}", workload) for name, workload in _LAYERS.items())
    def test_kernels_become_mosaic(self, workload):
        train, *types = _training(workload)
        text = jax.jit(train).trace(*types).lower(lowering_platforms=("tpu",)).as_text()
        self.assertEqual(text.count("@tpu_custom_call("), 3)


class CompileTest(support.TestCase):
    def setUp(self):
        super().setUp()
        if not mosaic.has_compiler():
            required = os.environ.get("JAXKERNELS_REQUIRE_TPU_COMPILER") == "1"
            (self.fail if required else self.skipTest)("Needs libtpu; see .ci/compile-tpu.")

    def assert_has_every_kernel(self, compiled):
        kernels = re.findall(r"\bdeform_conv2d_(\w+)\)*/pallas_call", compiled.as_text())
        self.assertEqual(set(kernels), {"forward", "input_gradient", "weight_gradient"})

    @parameterized.named_parameters(
        (f"_{name} {chip}", workload, chip)
        for name, workload in _LAYERS.items()
        for chip in mosaic.CHIPS
    )
    def test_kernels_fit_the_chip(self, workload, chip):
        # Alone, since at these shapes the XLA operations around them take ten times as long.
        spec = workloads.deform_spec(workload)
        plan = tpu_plan.Plan(spec, workload.shapes["x"][0], interpret=False)
        self.assertLessEqual(plan.vmem_bytes, tpu_plan.vmem_limit())
        shapes = {name: shape for name, (shape, _) in tpu_kernels._arrays(plan).items()}

        def kernels(first, weights, image, matrix, g):
            return (
                tpu_kernels.forward(plan, first, weights, image, matrix),
                tpu_kernels.image_gradient(plan, first, weights, matrix, g),
                tpu_kernels.weight_gradients(plan, first, weights, image, matrix, g),
            )

        names = "weights", "image", "matrix", "cotangent"
        floats = (jax.ShapeDtypeStruct(shapes[name], "float32") for name in names)
        first = jax.ShapeDtypeStruct(shapes["first"], "int32")
        self.assert_has_every_kernel(mosaic.build(chip, kernels, first, *floats))

    @parameterized.parameters(zip(("bfloat16", "float32"), mosaic.CHIPS, strict=True))
    def test_the_whole_operator_compiles(self, dtype, chip):
        workload = dataclasses.replace(_layer((2, 25, 42, 64), 64, activation="relu"), dtype=dtype)
        self.assert_has_every_kernel(mosaic.build(chip, *_training(workload)))

    @parameterized.named_parameters((f"_{call.name}", call) for call in operator_calls.CALLS)
    def test_the_xla_path_compiles(self, call):
        compiled = mosaic.build("v5e", call.train, call.all_arrays, call.cotangent)
        self.assertIn(f"jit({call.name})", compiled.as_text())


if __name__ == "__main__":
    absltest.main()
