"""Compiles the GPU kernels without a card, and reads their instructions.

`.ci/compile-gpu` installs what this needs, and runs it once for each architecture. With
`JAXKERNELS_REQUIRE_CUDA=1`, a missing plugin is a failure and not a skip.
"""

import dataclasses
import os
import re
import shutil
import unittest

import gpu_compiler
import jax
import jax.numpy as jnp
import operator_calls
from absl.testing import absltest, parameterized

from benchmarks.accelerator import workloads
from benchmarks.accelerator.target import Target
from jaxkernels._src.pallas.gpu import launch
from jaxkernels._src.pallas.gpu.block import Tile
from jaxkernels._src.pallas.indexing import fold
from jaxkernels.bench import _workload

_ON_MOSAIC = launch.compiler() == "mosaic"
_ON_HOPPER = gpu_compiler.CAPABILITY == (9, 0)
_TARGET = Target("gpu")


def _varied(name, dtype=None, channels_first=False, **options):
    workload = workloads.GPU[name]
    return dataclasses.replace(
        workload,
        options={**workload.options, **options},
        dtype=dtype or workload.dtype,
        channels_first=channels_first,
    )


_DEFORM, _MAX, _AVG = (
    f"{name} float32"
    for name in ("deform 8x50x84x256", "max pool 8x200x336x64", "avg pool 8x200x336x64")
)
_ATTENTION, _GRID, _ROI = (
    f"{name} float32"
    for name in ("attention 4x100x134x256", "grid sample 8x100x168x64", "roi align 2x100x168x256")
)
# These move 16 bytes at a time. They are compiled for every architecture and by both backends.
_WIDE = {
    "deform bfloat16 relu6": _varied(_DEFORM, "bfloat16", activation="relu6"),
    _DEFORM: _varied(_DEFORM),
    "max pool float16": _varied(_MAX, "float16"),
    _AVG: _varied(_AVG),
    "attention bfloat16": _varied(_ATTENTION, "bfloat16"),
    _GRID: _varied(_GRID),
    "roi align adaptive float16": _varied(_ROI, "float16", sampling_ratio=None),
}
_OTHERS = {
    **{
        name: workloads.GPU[f"{name} float16"]
        for name in (
            "deform 8x200x336x64",
            "deform 8x100x168x48 to 27",
            "deform depthwise 8x100x168x128",
        )
    },
    "deform float64": _varied(_DEFORM, "float64"),
    "deform grouped v1": _workload.deformable(
        (8, 50, 84, 96), 48, (3, 3), groups=2, offset_groups=3, modulated=False, stride=2
    ),
    "deform depthwise doubling": _workload.deformable((8, 50, 84, 3), 6, (3, 3), groups=3),
    "max pool 13x13 bfloat16": _varied(_MAX, "bfloat16", window=(13, 13), stride=1),
    "grid sample cubic rgb": _workload.Workload(
        "grid_sample", {"x": (8, 99, 99, 3), "grid": (8, 99, 99, 2)}, {"method": "cubic"}, "float16"
    ),
    "max pool uint8": _varied(_MAX, "uint8"),
    "avg pool channels first": _varied(_AVG, channels_first=True, dilation=2),
}


def _program(workload):
    """Inference and, for floats, training, with the types of their arrays."""
    forward = _TARGET.on_kernels(workload)

    def run(arrays):
        y = forward(arrays)
        trains = jnp.issubdtype(workload.dtype, jnp.floating)
        return y, _workload.with_gradients(forward)(arrays, y)[1] if trains else None

    return run, workload.types()


def _passes(workload):
    """How the names of a workload's kernels end."""
    if "pool" in workload.operator:
        return {"forward", "backward"} if workload.dtype != "uint8" else {"forward"}
    fields = set() if workload.operator == "roi_align" else {"field_gradient"}
    return {"forward", "input_gradient", *fields}


class _Compiling(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        if not (gpu_compiler.has_plugin() and shutil.which("ptxas") and shutil.which("nvdisasm")):
            stop = self.fail if os.environ.get("JAXKERNELS_REQUIRE_CUDA") == "1" else self.skipTest
            stop("Needs JAX's CUDA plugin, ptxas and nvdisasm; see .ci/compile-gpu.")

    def assert_has_every_pass(self, workload, names):
        for ending in _passes(workload):
            self.assertRegex(" ".join(names), rf"\b{workload.operator}_\w*{ending}\b")


@unittest.skipUnless(_ON_MOSAIC, "Needs JAX 0.11.2 or later.")
class MosaicTest(_Compiling):
    def kernels(self, workload):
        self.enter_context(jax.enable_x64(workload.dtype == "float64"))
        kernels = gpu_compiler.kernels(*_program(workload))
        self.assert_has_every_pass(workload, [kernel.name for kernel in kernels])
        for kernel in kernels:
            self.assertEqual(kernel.stack, 0, f"{kernel.name} spills")
            # Such as tensor-core products that it had to run one after another.
            self.assertNotIn("Performance Loss", kernel.report)
            # Only the image's gradient has atomic adds, and they neither fence nor return.
            adds = kernel.count(r"\bREDG?\.")
            self.assertEqual(adds > 0, kernel.name.endswith("input_gradient"), kernel.name)
            self.assertEqual(kernel.count(r"\bATOM|MEMBAR\.\w+\.(GPU|SYS)|CCTL\.IVALL"), 0)
        return kernels

    @parameterized.named_parameters(_WIDE.items())
    def test_wide_channels_get_the_fast_instructions(self, workload):
        is_fused = _ON_HOPPER and workload.operator == "deform_conv2d"
        for kernel in self.kernels(workload):
            with self.subTest(kernel.name):
                if not kernel.name.endswith("input_gradient"):
                    # All four corners of a sample. Of a window's taps, ptxas overlaps fewer.
                    least = 2 if "pool" in kernel.name else 4
                    self.assertGreaterEqual(kernel.loads_in_flight(), least)
                elif gpu_compiler.CAPABILITY >= (9, 0):
                    self.assertEqual(kernel.count(r"\bREDG\..*F32x4"), kernel.count(r"\bREDG?\."))
                if kernel.name.endswith("forward"):
                    self.assertGreater(kernel.count(r"STG\.E\.128"), 0)
                self.assertEqual(kernel.count("HGMMA") > 0, is_fused)
                if is_fused:
                    # The loop leaves one product running, and its right side arrives by TMA.
                    self.assertGreater(kernel.count(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x1"), 0)
                    self.assertGreater(kernel.count("UTMALDG"), 0)

    @parameterized.named_parameters(_OTHERS.items())
    @unittest.skipUnless(_ON_HOPPER, "One architecture is enough.")
    def test_other_layers_fit_the_card(self, workload):
        self.kernels(workload)

    @unittest.skipUnless(_ON_HOPPER, "One architecture is enough.")
    def test_a_tile_that_is_too_large_shows_as_a_spill(self):
        # 256 sums for each thread, which has 255 registers.
        tile, x = Tile(1024, 8, 4), jax.ShapeDtypeStruct((1 << 16, 32), jnp.float32)

        def kernel(block, _, x, y):
            rows, span = block.down(), tile.span(0, 32)

            def add(i, total):
                return total + x.load(rows + i * tile.rows, rows >= 0, span)

            y.store(rows, rows >= 0, span, fold(64, add, block.full(0, jnp.float32)))

        def total(array):
            return launch.run("total", kernel, (1,), tile, {"x": array}, {"y": x}, interpret=False)

        self.assertGreater(gpu_compiler.kernels(total, x)[0].stack, 0)


@unittest.skipIf(_ON_MOSAIC, "Triton serves only JAX before 0.11.2.")
class TritonTest(_Compiling):
    @parameterized.named_parameters(_WIDE.items())
    def test_kernels_fit_the_card(self, workload):
        text = gpu_compiler.build(*_program(workload)).as_text()
        self.assert_has_every_pass(workload, re.findall(r"(\w+)\)*/pallas_call", text))


@unittest.skipUnless(_ON_MOSAIC and _ON_HOPPER, "Once is enough.")
class XlaTest(_Compiling):
    @parameterized.named_parameters((f"_{call.name}", call) for call in operator_calls.CALLS)
    def test_the_xla_path_compiles(self, call):
        compiled = gpu_compiler.build(call.train, call.all_arrays, call.cotangent)
        self.assertIn(f"jit({call.name})", compiled.as_text())


if __name__ == "__main__":
    absltest.main()
