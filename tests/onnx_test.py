"""`jaxkernels.compat.onnx` beyond ONNX's own cases: other options, gradients and refusals."""

import inspect

import jax
import numpy as np
import onnx
import onnx.reference
import support
from absl.testing import absltest, parameterized

from jaxkernels.compat import onnx as front_end
from jaxkernels.compat.onnx import _node

_X, _W = support.random((2, 2, 4, 5)), support.random((2, 2, 3, 2))
_SIGNAL, _TAPS = _X[:, :, 0], _W[:, :, 0]
_POOL = {"kernel_shape": [2, 2]}
_SIZES = [_X, None, None, np.int64([2, 2, 3, 3])]
_CROP = {"coordinate_transformation_mode": b"tf_crop_and_resize"}


def _reference(op_type, inputs, attributes, num_outputs):
    names = ["" if array is None else f"in{i}" for i, array in enumerate(inputs)]
    outputs = [f"out{i}" for i in range(num_outputs)]
    node = onnx.helper.make_node(op_type, names, outputs, **attributes)
    feeds = {name: array for name, array in zip(names, inputs, strict=True) if name}
    return onnx.reference.ReferenceEvaluator(node).run(None, feeds)


class OnnxTest(support.TestCase):
    @parameterized.parameters(
        ("Conv", [_SIGNAL, _TAPS, _W[0, 0, 0]], {"pads": [2, 0], "strides": [2], "dilations": [2]}),
        ("ConvTranspose", [_SIGNAL, _TAPS], {"auto_pad": b"SAME_LOWER", "strides": [3]}),
        ("ConvTranspose", [_X, _W], {"auto_pad": b"SAME_UPPER", "strides": [2, 3]}),
        ("GlobalAveragePool", [_X.reshape(2, 2, 2, 2, 1, 5)], {}),
        ("Relu", [np.int32([-1, 2])], {}),
        ("Resize", [_X, None, np.float32([1.5, 2, 0.7, 1.2])], {"mode": b"linear"}),
        ("Resize", [_X[0, 0], np.float32([]), np.float32([1.7])], {"axes": [-1]}),
        ("Resize", [_X, np.float32([0.2, 1.3]), None, np.int64([4])], {"axes": [2], **_CROP}),
        ("MaxPool", [_X], {**_POOL, "strides": [2, 2]}, 2),
        ("MaxPool", [_X], {**_POOL, "strides": [2, 2], "storage_order": 1}, 2),
    )
    def test_agrees_with_onnx_reference(self, op_type, inputs, attributes, num_outputs=1):
        with jax.default_matmul_precision("highest"):
            actual = front_end.run_node(op_type, inputs, attributes, num_outputs=num_outputs)
        expected = _reference(op_type, inputs, attributes, num_outputs)
        for y, wanted in zip(actual, expected, strict=True):
            support.assert_close(y, wanted)

    def test_where_onnx_runtime_and_the_reference_differ(self):
        def run(op_type, *inputs, **attributes):
            return front_end.run_node(op_type, inputs, attributes)[0].ravel()

        x = np.arange(10, dtype=np.float32)[None, None]
        self.assertLen(run("Resize", x, None, np.float32([1, 1, 0.7])), 6)
        y = run("MaxPool", x[..., :7], kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1)
        support.assert_close(y, [1, 3, 5])
        y = run("MaxPool", x[..., :7], kernel_shape=[2], strides=[3], auto_pad="SAME_LOWER")
        support.assert_close(y, [0, 3, 6])
        y = run("AveragePool", x[..., :4], kernel_shape=[3], strides=[3], ceil_mode=1)
        support.assert_close(y, [1, 3])
        cubic = {"mode": "cubic", "padding_mode": "border", "align_corners": 1}
        y = run("GridSample", x[None, ..., :4] ** 2, np.float32([[[[1.2, 0]]]]), **cubic)
        support.assert_close(y, [9.55125])

    def test_an_error_gives_a_signal_its_own_shape(self):
        with self.assertRaisesRegex(ValueError, "channels") as caught:
            front_end.run_node("Conv", [_SIGNAL[:, :1], _TAPS], {})
        self.assertIn("X (2, 1, 5) and W (2, 2, 2)", caught.exception.__notes__[0])

    def test_lp_pool_has_a_gradient_in_a_window_of_zeros(self):
        def total(x):
            return front_end.run_node("LpPool", [x], {"kernel_shape": [2], "strides": [2]})[0].sum()

        gradient = jax.grad(total)(np.float32([[[0, 0, 3, -4]]]))
        support.assert_close(gradient, [[[0, 0, 0.6, -0.8]]])

    @parameterized.parameters(
        ("op_type must be one of .* got 'Gemm'", "Gemm", [_X], {}),
        ("Relu has no attribute 'alpha'", "Relu", [_X], {"alpha": 1.0}),
        ("Relu has no attribute 'X'", "Relu", [], {"X": _X}),
        ("inputs must be a list", "Relu", _X, {}),
        ("inputs has 2 entries", "Relu", [_X, _X], {}),
        ("Conv needs the input W", "Conv", [_X, None], {}),
        ("MaxPool needs the attribute kernel_shape", "MaxPool", [_X], {}),
        ("auto_pad must be one of", "MaxPool", [_X], {**_POOL, "auto_pad": b"SAME"}),
        ("pads must hold 2 beginnings", "MaxPool", [_X], {**_POOL, "pads": [1, 1]}),
        ("pads cannot be combined", "Conv", [_X, _W], {"auto_pad": b"VALID", "pads": [1] * 4}),
        ("kernel_shape=.* must be the last extents of W", "Conv", [_X, _W], _POOL),
        ("12 channels for offset_group=1", "DeformConv", [_X, _W, _X], {}),
        ("I has shape", "MaxUnpool", [_X, np.int64([0])], _POOL),
        ("exactly one of scales and sizes", "Resize", [_X], {}),
        ("scales must have 4 entries", "Resize", [_X, None, np.float32([2, 2])], {}),
        ("none may be 0", "Resize", [_X, None, np.float32([1, 1, 0.1, 1])], {}),
        ("axes must name different axes", "Resize", _SIZES, {"axes": [0, 1, 3, -1]}),
        ("roi must have 8 entries", "Resize", _SIZES, _CROP),
        ("nearest_mode must be one of", "Resize", _SIZES, {"nearest_mode": b"round"}),
        ("antialias=1 needs mode", "Resize", _SIZES, {"antialias": 1}),
        ("mode must be one of .* got b'bilinear'", "GridSample", [_X, _X], {"mode": b"bilinear"}),
    )
    def test_refuses(self, pattern, *node):
        self.assert_refused((TypeError, ValueError), pattern, [front_end.run_node], *node)

    def test_refuses_too_many_outputs_and_traced_sizes(self):
        with self.assertRaisesRegex(ValueError, "num_outputs must be at most 1 for Relu"):
            front_end.run_node("Relu", [_X], {}, num_outputs=2)
        with self.assertRaisesRegex(TypeError, "sizes is a traced value"):
            jax.jit(lambda inputs: front_end.run_node("Resize", inputs, {}))(_SIZES)

    @parameterized.parameters(*_node._OPERATORS)
    def test_inputs_and_attributes_are_those_of_the_schema(self, op_type):
        schema = onnx.defs.get_schema(op_type)
        parameters = inspect.signature(_node._OPERATORS[op_type]).parameters.values()
        inputs = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self.assertEqual(inputs, [formal.name for formal in schema.inputs])
        defaults = {p.name: p.default for p in parameters if p.name not in inputs}
        self.assertCountEqual(defaults, schema.attributes)
        for name, attribute in schema.attributes.items():
            if attribute.default_value.type:
                ours = onnx.helper.make_attribute(name, defaults[name])
                self.assertEqual(ours, attribute.default_value)

    def test_signature(self):
        self.assertEqual([name for name in vars(front_end) if name[0] != "_"], ["run_node"])
        signature = inspect.getfullargspec(front_end.run_node)
        self.assertEqual(signature.args, ["op_type", "inputs", "attributes"])
        self.assertEqual(signature.kwonlydefaults, {"num_outputs": 1})


if __name__ == "__main__":
    absltest.main()
