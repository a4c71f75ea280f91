"""What large shapes cost on CPU, by the compiler's own account. Nothing is run."""

import tracemalloc

import jax
from absl.testing import absltest, parameterized

from benchmarks import layers, suite
from jaxkernels.bench import _workload

LARGE = {
    "deformable": layers.deform((4, 400, 336, 128)),
    "volume": layers.conv((1, 160, 160, 160, 32)),
    "lookup": suite.FEW_CHANNELS["RAFT lookup 3072x48x64x1 at 9x9"],
    "attention": _workload.attention(2, (100, 152), 256, None),
    **layers.CLIFFS,
}


def lower(workload, train):
    arrays = workload.types()
    function, arguments = workload.forward(), [arrays]
    if train:
        function, arguments = (
            _workload.with_gradients(function),
            [arrays, jax.eval_shape(function, arrays)],
        )
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function).lower(*arguments)


class ScalingTest(parameterized.TestCase):
    @parameterized.parameters(*LARGE)
    def test_training_needs_at_most_twice_its_arrays_and_64_mib(self, name):
        memory = lower(LARGE[name], train=True).compile().memory_analysis()
        moved = memory.argument_size_in_bytes + memory.output_size_in_bytes
        self.assertLess(memory.temp_size_in_bytes, 2 * moved + (64 << 20))

    @parameterized.parameters("max_pool", "avg_pool", "depthwise")
    def test_a_program_does_not_grow_with_its_window(self, kind):
        def operations(size):
            if kind == "depthwise":
                x, kernel = (1, 16, 16, 16, 16), (size // 8,) * 3
                workload = _workload.convolution(x, 16, kernel, groups=16)
            else:
                options = {"window": (size, size), "stride": 1}
                workload = _workload.Workload(kind, {"x": (1, 128, 128, 16)}, options)
            return lower(workload, train=True).as_text().count("stablehlo.")

        self.assertLess(operations(95), 1.3 * operations(63))

    @parameterized.parameters(
        ("interpolate", {"size": (9_600_000,), "method": "linear"}),
        ("interpolate", {"scale": (2**-1.5,), "method": "cubic"}),
        ("avg_pool", {"window": (5,), "stride": 3, "padding": 2, "divisor": "valid"}),
    )
    def test_ten_minutes_of_audio_need_no_table(self, operator, options):
        workload = _workload.Workload(operator, {"x": (1, 26_460_000, 1)}, options)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        program = lower(workload, train=False).as_text()
        # One int32 for each output would take more.
        self.assertLess(tracemalloc.get_traced_memory()[1], 32 << 20)
        self.assertLess(len(program), 1 << 20)


if __name__ == "__main__":
    absltest.main()
