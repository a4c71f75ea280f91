"""What large shapes cost on CPU, by the compiler's own account. Nothing is run."""

import math

import jax
from absl.testing import absltest, parameterized

from jaxkernels.bench import _workload

LARGE = {
    "deformable": _workload.deformable((4, 400, 336, 128), 128, (3, 3), padding=1),
    "volume": _workload.convolution((1, 160, 160, 160, 32), 32, (3, 3, 3), padding=1),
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
    @parameterized.product(name=tuple(LARGE), train=(False, True))
    def test_temporary_memory_is_bounded(self, name, train):
        workload = LARGE[name]
        # The output has x's shape.
        moved = 4 * sum(map(math.prod, (*workload.shapes.values(), workload.shapes["x"])))
        temporary = lower(workload, train).compile().memory_analysis().temp_size_in_bytes
        self.assertLess(temporary, (4 if train else 2) * moved + (64 << 20))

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


if __name__ == "__main__":
    absltest.main()
