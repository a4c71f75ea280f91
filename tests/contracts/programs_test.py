"""What XLA's CPU compiler makes of the forms that count on how it fuses."""

import functools
import re

import forms
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels._src.ops.roi_align import bins
from jaxkernels.bench._workload import ACTIVATIONS
from jaxkernels.compat import pillow


def _compile(function, *types):
    with forms.use("cpu"):
        return jax.jit(function).lower(*types).compile()


def _writes(compiled):
    """The type of each array that a step of the program's outermost level writes."""
    entry = compiled.as_text().split("\nENTRY")[1]
    steps = re.findall(r"= (\w+\[[\d,]*])\S* ([\w-]+)\(", entry)
    return [array for array, step in steps if step not in ("parameter", "constant", "bitcast")]


def _train(function, x, cotangent):
    y, pull = jax.vjp(function, x)
    return y, pull(cotangent)


class IsolationTest(parameterized.TestCase):
    """A first pass is written once: neither fused into the second, nor copied."""

    @parameterized.parameters((224, 224), (800, 900))
    def test_a_resize_of_bytes(self, width, height):
        image = jax.ShapeDtypeStruct((1, 480, 640, 3), np.uint8)
        writes = _writes(_compile(lambda image: pillow.resize(image, (width, height)), image))
        self.assertEqual(writes, [f"u8[1,480,{width},3]", f"u8[1,{height},{width},3]"])

    def test_pasted_masks(self):
        masks, boxes = (jax.ShapeDtypeStruct(s, np.float32) for s in ((50, 28, 28), (50, 4)))
        writes = _writes(_compile(functools.partial(jk.paste_masks, size=(400, 500)), masks, boxes))
        self.assertEqual(writes.count("f32[50,31,500]"), 1)
        self.assertEqual(writes.count("f32[50,400,500]"), 1)


class RoundingTest(absltest.TestCase):
    """`roi_align` rounds each step as torchvision does, since that decides its cut-off."""

    def test_a_division_is_not_a_product(self):
        x = jax.ShapeDtypeStruct((64,), np.float32)
        self.assertIn(" divide(", _compile(lambda x: bins._quotient(x, 7), x).as_text())
        self.assertNotIn(" divide(", _compile(lambda x: x / 7, x).as_text())

    def test_a_product_is_not_fused_with_a_sum(self):
        # LLVM would do it, after XLA's program is final, so only the numbers can show it.
        a, b = np.random.default_rng(0).standard_normal((2, 64), np.float32)
        rest = _compile(lambda a, b, c: bins._product(a, b) - c, a, b, a)(a, b, a * b)
        np.testing.assert_array_equal(rest, 0)


class ActivationTest(parameterized.TestCase):
    @parameterized.product(name=ACTIVATIONS, dtype=("float32", "bfloat16"), train=(False, True))
    def test_no_more_passes_or_memory_than_plain_jax(self, name, dtype, train):
        x = jax.ShapeDtypeStruct((4096,), dtype)
        ours, plain = (
            _compile(functools.partial(_train, function), x, x) if train else _compile(function, x)
            for function in (getattr(jk, name), jnp.exp if name == "exp" else getattr(jax.nn, name))
        )
        self.assertLen(_writes(ours), 2 if train else 1)
        self.assertLessEqual(*(c.cost_analysis()["bytes accessed"] for c in (ours, plain)))
        self.assertEqual(ours.memory_analysis().temp_size_in_bytes // x.size, 0)


if __name__ == "__main__":
    absltest.main()
