"""`implementation=None` asks no more of an accelerator than `lax` does. Nothing is run.

The GPU's programs are compiled, with what `.ci/compile-gpu` installs, and the TPU's are lowered.
"""

import itertools
import os
import re

import defaults
import gpu_compiler
import support
from absl.testing import absltest, parameterized

from jaxkernels._src.ops.conv import matrix_unit

# Each dtype, data format and direction. The long run has all their combinations.
_VARIANTS = [
    ("bfloat16", "channels_last", True),
    ("float32", "channels_last", True),
    ("float16", "channels_first", True),
    ("float32", "channels_first", False),
]
if support.SAMPLES > 1:
    _VARIANTS = list(
        itertools.product(support.FLOAT_TYPES[:3], support.DATA_FORMATS, (False, True))
    )
_HLO_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_MIB = 1 << 20


def _each(cases):
    return parameterized.named_parameters(
        (
            f"_{name} {dtype} {data_format} {'train' if train else 'forward'}",
            case,
            dtype,
            data_format,
            train,
        )
        for name, case in cases.items()
        for dtype, data_format, train in _VARIANTS
    )


class GpuTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        if not gpu_compiler.has_plugin():
            stop = self.fail if os.environ.get("JAXKERNELS_REQUIRE_CUDA") == "1" else self.skipTest
            stop("Needs JAX's CUDA plugin and ptxas; see .ci/compile-gpu.")

    def assert_no_larger(self, ours, plain):
        # A program of a few scalars has temporaries too.
        self.assertLessEqual(ours.temporaries, 1.25 * plain.temporaries + _MIB // 16)

    @_each(defaults.CONVOLUTIONS)
    def test_convolutions_make_the_cudnn_calls_of_lax(self, case, dtype, data_format, train):
        ours, plain = defaults.both_on_gpu(case, dtype, data_format, train)
        self.assert_no_larger(ours, plain)
        if train and case.mirror and not matrix_unit.RECOGNISES_ANY_GRADIENT:
            # Autodiff of the plain call would hide the weight's gradient from cuDNN.
            plain = defaults.on_gpu(*case.mirror.program(case.mirror.plain, dtype, data_format))
        self.assertLen(ours.cudnn, 3 if train else 1)
        self.assertEqual(ours.cudnn, plain.cudnn)
        self.assertEqual({result.split("[")[0] for _, result, _ in ours.cudnn}, {_HLO_TYPES[dtype]})

    @_each(defaults.POOLS | defaults.RESIZES)
    def test_pools_and_resizes_need_no_more_memory(self, case, dtype, data_format, train):
        ours, plain = defaults.both_on_gpu(case, dtype, data_format, train)
        self.assertEqual(ours.steps, 0)
        if plain:
            self.assert_no_larger(ours, plain)
        else:
            self.assertLess(ours.temporaries, case.input_bytes(dtype))

    @_each(defaults.SAMPLERS)
    def test_samplers_take_a_few_large_steps(self, case, dtype, data_format, train):
        ours, _ = defaults.both_on_gpu(case, dtype, data_format, train)
        self.assertLessEqual(ours.steps, 32)
        self.assertLessEqual(ours.products, {_HLO_TYPES[dtype]})

    @parameterized.product(
        shape=("8x200x336x64", "8x50x84x256"),
        variant=(("channels_last", True), ("channels_first", False)),
    )
    def test_half_types_shrink_deformable_convolution(self, shape, variant):
        case = defaults.SAMPLERS[f"deformable convolution, {shape}"]
        half, single = (defaults.both_on_gpu(case, t, *variant)[0] for t in ("bfloat16", "float32"))
        self.assertEqual(half.products, {"bf16"})
        self.assertLessEqual(half.temporaries, 0.6 * single.temporaries)
        self.assertLess(half.temporaries, 10**9)


class TpuTest(parameterized.TestCase):
    @_each(defaults.POOLS | defaults.RESIZES)
    def test_pools_and_resizes_neither_gather_nor_scatter(self, case, *variant):
        operations = defaults.on_tpu(*case.program(case.ours, *variant))
        self.assertNotEmpty(operations)
        self.assertNoCommonElements(operations, ("gather", "dynamic_gather", "scatter"))

    def test_a_gather_and_a_scatter_would_show(self):
        case = defaults.SAMPLERS["grid sample, 8x200x336x64"]
        operations = defaults.on_tpu(*case.program(case.ours, "float32"))
        self.assertContainsSubset(("gather", "scatter"), operations)

    @_each(defaults.CONVOLUTIONS)
    def test_convolutions_take_their_operands_as_they_are(self, case, dtype, data_format, train):
        text = defaults.lowered_for_tpu(*case.program(case.ours, dtype, data_format, train))
        operands = re.findall(
            r"stablehlo\.convolution.*: \(tensor<\S+x(\w+)>, tensor<\S+x(\w+)>\)", text
        )
        self.assertEqual(operands, [(_HLO_TYPES[dtype],) * 2] * (3 if train else 1))


if __name__ == "__main__":
    absltest.main()
