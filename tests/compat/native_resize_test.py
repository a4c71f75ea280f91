"""The front ends' resizes run on the native kernels, with the results of their XLA forms."""

import functools

import forms
import jax
import native_support
import numpy as np
import pytest
import support
from absl.testing import absltest, parameterized

from jaxkernels.compat import onnx, paddle_lite, torch


def _onnx(scales, **attributes):
    return lambda x: onnx.run_node("Resize", [x, None, np.float32(scales)], attributes, opset=19)[0]


def _torch(**options):
    return lambda x: torch.interpolate(x, **options)


_SHAPE = (2, 3, 21, 37)


class NativeResizeTest(support.TestCase):
    @parameterized.named_parameters(
        ("_torch_nearest", _torch(size=(26, 22)), 2),
        ("_torch_width_alone", _torch(size=(21, 70), mode="bicubic"), 2),
        ("_onnx_channels_last", _onnx([1, 2, 0.9, 1], mode="linear"), 2),
        ("_paddle_lite", functools.partial(paddle_lite.bilinear_interp, scale=1.5), 2),
        ("_onnx_batch_axis", _onnx([2, 1, 1, 2]), 0),
        ("_onnx_both_channel_axes", _onnx([1, 2, 1, 2]), 0),
    )
    def test_value_and_gradient(self, resize, kernels):
        x = {"x": support.random(_SHAPE)}
        cotangent = support.random(jax.eval_shape(resize, **x).shape, seed=1)
        with forms.native():
            found = native_support.run_with_gradients(resize, x, cotangent)
        with forms.cpu():
            expected = native_support.run_with_gradients(resize, x, cotangent)
        self.assertEqual([len(found[2]), len(expected[2])], [kernels, 0])
        native_support.assert_same(found, expected)

    def test_vmap_agrees_with_pytorch(self):
        pytorch = pytest.importorskip("torch")
        x, options = support.random((2, *_SHAPE)), {"scale_factor": 1.7, "mode": "bilinear"}
        with forms.native():
            y = jax.vmap(_torch(**options))(x)
        expected = pytorch.nn.functional.interpolate(pytorch.tensor(x).flatten(0, 1), **options)
        support.assert_close(y.reshape(expected.shape), expected)

    def test_a_symbolic_batch(self):
        resize, x = jax.jit(_onnx([1, 1, 2, 2], mode="linear")), support.random(_SHAPE)
        shape = jax.export.symbolic_shape("n, ...", like=_SHAPE)
        exported = jax.export.export(resize)(jax.ShapeDtypeStruct(shape, x.dtype))
        support.assert_close(exported.call(x), resize(x))


if __name__ == "__main__":
    absltest.main()
