"""On Arm, the inner loops keep their tile in registers and their multiply-add units busy.

llvm-mca simulates a core whose loads all hit the cache, so nothing here is timed.
"""

import functools
import os

import arm_loops
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_CORES = {"neoverse-v1": "aarch64-unknown-linux-gnu", "apple-m1": "arm64-apple-darwin24"}
_FIRST = {"data_format": "channels_first"}


def _inner_loop(triple, x, weight, **options):
    """That of a layer with a bias and an activation."""
    bias = weight[:1] if "data_format" in options else weight[-1:]
    arrays = (jax.ShapeDtypeStruct(shape, np.float32) for shape in (x, weight, bias))
    layer = functools.partial(jk.conv2d, **{"padding": "same", "activation": "relu6", **options})
    (text,) = arm_loops.sources(layer, *arrays)
    return arm_loops.inner_loops(text, triple)[0]


@absltest.skipUnless(arm_loops.MCA or os.getenv("JAXKERNELS_REQUIRE_MCA"), "Needs llvm-mca.")
class InnerLoopTest(support.TestCase):
    @parameterized.named_parameters(
        ("direct", (1, 56, 56, 64), (3, 3, 64, 128), {"stride": 2}),
        ("stem", (1, 224, 224, 3), (7, 7, 3, 64), {"stride": 2}),
        ("1x1", (1, 56, 56, 64), (1, 1, 64, 256), {}),
        ("1x1_silu", (1, 56, 56, 24), (1, 1, 24, 144), {"activation": jax.nn.silu}),
        ("1x1_narrow", (1, 56, 56, 144), (1, 1, 144, 24), {}),
        ("1x1_odd_channels", (1, 56, 56, 58), (1, 1, 58, 58), {}),
        ("1x1_few_pixels", (1, 7, 7, 512), (1, 1, 512, 2048), {}),
        ("1x1_channels_first", (1, 64, 56, 56), (256, 64, 1, 1), _FIRST),
        ("winograd", (1, 56, 56, 64), (3, 3, 64, 64), {}),
        ("depthwise_3x3", (1, 56, 56, 144), (3, 3, 1, 144), {"groups": 144}),
        ("depthwise_few_pixels", (1, 7, 7, 960), (3, 3, 1, 960), {"groups": 960}),
        ("depthwise_5x5", (1, 28, 28, 240), (5, 5, 1, 240), {"groups": 240}),
        ("depthwise_7x7", (1, 56, 56, 96), (7, 7, 1, 96), {"groups": 96}),
        ("depthwise_channels_first", (1, 144, 56, 56), (144, 1, 3, 3), {"groups": 144, **_FIRST}),
    )
    def test_reaches_nine_tenths_of_the_peak(self, x, weight, options):
        for core, triple in _CORES.items():
            loop = _inner_loop(triple, x, weight, **options)
            self.assertEmpty(loop.spills)
            self.assertBetween(loop.share_of_peak(core), 0.9, 1.01, core)

    def test_a_strided_depthwise_layer_is_bound_only_by_its_loads(self):
        # Each input serves one and a half products.
        for core, triple in _CORES.items():
            loop = _inner_loop(triple, (1, 112, 112, 96), (3, 3, 1, 96), groups=96, stride=2)
            self.assertEmpty(loop.spills)
            self.assertBetween(loop.share_of_peak(core), 0.75, 1.01, core)


if __name__ == "__main__":
    absltest.main()
