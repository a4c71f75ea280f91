"""Compiles every GPU kernel for an H100, without one. `.ci/compile-gpu` installs what it needs.

With `JAXKERNELS_REQUIRE_SM90=1`, a missing plugin or backend is a failure and not a skip.
"""

import dataclasses
import os
import re

import jax
import jax.numpy as jnp
import operator_calls
import sm90
from absl.testing import absltest, parameterized

from benchmarks.accelerator import workloads
from benchmarks.accelerator.target import Target
from jaxkernels._src import gpu_launch, indexing, triton
from jaxkernels.bench import _workload


def _varied(name, shapes=None, dtype=None, channels_first=False, **options):
    workload = workloads.GPU[name]
    return dataclasses.replace(
        workload,
        shapes=shapes or workload.shapes,
        options={**workload.options, **options},
        dtype=dtype or workload.dtype,
        channels_first=channels_first,
    )


_DEFORM, _MAX, _AVG = (
    f"{name} float32"
    for name in ("deform 8x50x84x256", "max pool 8x200x336x64", "avg pool 8x200x336x64")
)
_GROUPED = _workload.deformable(
    (8, 50, 84, 96), 48, (3, 3), groups=2, offset_groups=3, modulated=False, stride=2, bias=False
)
_WORKLOADS = {k: w for k, w in workloads.GPU.items() if Target("gpu").has_kernel(w)} | {
    "deform bfloat16 relu6": _varied(_DEFORM, dtype="bfloat16", activation="relu6"),
    "deform highest": _varied(_DEFORM, precision="highest"),
    "deform float64": _varied(_DEFORM, dtype="float64"),
    "deform grouped v1": _GROUPED,
    "deform depthwise doubling": _workload.deformable((8, 50, 84, 3), 6, (3, 3), groups=3),
    "max pool 13x13 bfloat16": _varied(_MAX, dtype="bfloat16", window=(13, 13), stride=1),
    "max pool uint8": _varied(_MAX, dtype="uint8"),
    "avg pool channels first": _varied(_AVG, channels_first=True, dilation=2),
}


class CompileTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        if not (sm90.has_plugin() and triton.installed()):
            stop = self.fail if os.environ.get("JAXKERNELS_REQUIRE_SM90") == "1" else self.skipTest
            stop("Needs JAX's CUDA plugin and Pallas's Triton backend; see .ci/compile-gpu.")

    @parameterized.named_parameters(_WORKLOADS.items())
    def test_kernels_fit_the_card(self, workload):
        self.enter_context(jax.enable_x64(workload.dtype == "float64"))
        options = {**workload.options, "implementation": "pallas"}
        forward = dataclasses.replace(workload, options=options).forward()
        arrays = workload.types()
        trains = jnp.issubdtype(workload.dtype, jnp.floating)

        def run(arrays):
            y = forward(arrays)
            return y, _workload.with_gradients(forward)(arrays, y) if trains else None

        text = sm90.build(run, arrays).as_text()
        kernels = set(re.findall(rf"{workload.operator}_(?:depthwise_)?(\w+)\)*/pallas_call", text))
        backward = {"backward"}
        if workload.operator == "deform_conv2d":
            backward = {"input_gradient", "field_gradient", "weight_gradient"}
        self.assertEqual(kernels, {"forward"} | (backward if trains else set()))

    @parameterized.named_parameters((f"_{call.name}", call) for call in operator_calls.CALLS)
    def test_the_xla_path_compiles(self, call):
        compiled = sm90.build(call.train, call.all_arrays, call.cotangent)
        self.assertIn(f"jit({call.name})", compiled.as_text())

    @parameterized.named_parameters(
        ("spill", gpu_launch.Tile(128, 16, 256, warps=4), "spill"),
        ("shared_memory", gpu_launch.Tile(64, 1024, 64, warps=8), "[Ss]hared memory"),
    )
    def test_a_tile_that_is_too_large_fails(self, tile, message):
        def kernel(_, a, b, y):
            down, across = indexing.down, indexing.across
            inner, live = across(tile.channels), down(1) == 0

            def add(i, sums):
                left = a.load((i + down(tile.pixels), inner), live)
                return sums + left @ b.load((i + down(tile.outputs), inner), live).T

            sums = indexing.fold(4, add, jnp.zeros((tile.pixels, tile.outputs)))
            y.store((down(tile.pixels), across(tile.outputs)), live, sums)

        square = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)

        def multiply(a, b):
            arrays = {"a": a, "b": b}, {"y": square}
            return gpu_launch.run("multiply", kernel, (1,), tile, *arrays, interpret=False)

        with self.assertRaisesRegex(jax.errors.JaxRuntimeError, message):
            sm90.build(multiply, square, square)


if __name__ == "__main__":
    absltest.main()
