"""`jaxkernels.compat.onnx` beyond ONNX's own cases: other options, gradients and refusals."""

import functools
import inspect

import jax
import numpy as np
import onnx
import onnx_draws
import onnx_graphs
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels.compat import onnx as front_end
from jaxkernels.compat.onnx import _versions

_X, _W = support.random((2, 2, 4, 5)), support.random((2, 2, 3, 2))
_SIGNAL, _TAPS = _X[:, :, 0], _W[:, :, 0]
_POOL = {"kernel_shape": [2, 2]}
_SIZES = [_X, None, None, np.int64([2, 2, 3, 3])]
_CROP = {"coordinate_transformation_mode": b"tf_crop_and_resize"}
_run_node = functools.partial(front_end.run_node, opset=29)


class OnnxTest(support.TestCase):
    @parameterized.parameters(
        ("Conv", [_SIGNAL, _TAPS, _W[0, 0, 0]], {"pads": [2, 0], "strides": [2], "dilations": [2]}),
        ("ConvTranspose", [_SIGNAL, _TAPS], {"auto_pad": b"SAME_LOWER", "strides": [3]}),
        ("ConvTranspose", [_X, _W], {"auto_pad": b"SAME_UPPER", "strides": [2, 2]}),
        ("GlobalAveragePool", [_X.reshape(2, 2, 2, 2, 1, 5)], {}),
        ("Relu", [np.int32([-1, 2])], {}),
        ("Resize", [_X, None, np.float32([1.5, 2, 0.7, 1.2])], {"mode": b"linear"}),
        ("Resize", [support.random(_X.shape, "int8"), *_SIZES[1:]], {"mode": b"cubic"}),
        (
            "Resize",
            [support.random(_X.shape, "int16"), None, np.float32([1, 1, 2, 2])],
            {"mode": b"linear"},
        ),
        ("Resize", [_X[0, 0], np.float32([]), np.float32([1.7])], {"axes": [-1]}),
        ("Resize", [_X, np.float32([0.2, 1.3]), None, np.int64([4])], {"axes": [2], **_CROP}),
        ("MaxPool", [_X], {**_POOL, "strides": [2, 2]}, 2),
        ("MaxPool", [_X], {**_POOL, "strides": [2, 2], "storage_order": 1}, 2),
    )
    def test_agrees_with_onnx_reference(self, op_type, inputs, attributes, num_outputs=1):
        node = onnx_graphs.Node(op_type, inputs, attributes, num_outputs=num_outputs)
        actual, expected = onnx_graphs.in_front_end(node), onnx_graphs.in_reference(node)
        for y, wanted in zip(actual, expected, strict=True):
            support.assert_close(y, wanted)

    def test_a_float64_scale_is_not_rounded_to_float32(self):
        (y,) = _run_node("Resize", [np.ones(100, np.float32), None, [1.05]], {})
        self.assertLen(y, 105)

    @parameterized.parameters(
        ("Resize", lambda x: [x, None, None, [*x.shape[:2], 7, 3]], {"mode": b"linear"}),
        ("Resize", lambda x: [x, None, None, np.array([x.shape[0], 9])], {"axes": [0, 3]}),
        ("Resize", lambda x: [x, None, None, x.shape], {"keep_aspect_ratio_policy": b"not_larger"}),
        ("AffineGrid", lambda x: [x[:, 0, :2, :3], x.shape], {}),
        (
            "MaxUnpool",
            lambda x: [x, 2 * jax.numpy.arange(x.size).reshape(x.shape), [*x.shape[:2], 8, 11]],
            {**_POOL, "strides": [2, 2]},
        ),
    )
    def test_sizes_may_repeat_a_symbolic_batch(self, op_type, inputs, attributes):
        def run(x):
            return _run_node(op_type, inputs(x), attributes)[0]

        exported = jax.export.export(jax.jit(run))(*jax.export.symbolic_args_specs([_X], "b, ..."))
        for x in (_X, _X[:1]):
            support.assert_close(exported.call(x), run(x))

    def test_nearest_resize_takes_bool(self):
        mask, floats = (_run_node("Resize", [x, *_SIZES[1:]], {})[0] for x in (_X > 0, _X))
        np.testing.assert_array_equal(mask, floats > 0, strict=True)

    def test_a_symbolic_axis_is_not_resized(self):
        (x,) = jax.export.symbolic_args_specs([_X], "b, ...")
        with self.assertRaisesRegex(ValueError, "sizes takes an axis from b to 2"):
            jax.eval_shape(lambda x: _run_node("Resize", [x, *_SIZES[1:]], {}), x)

    def test_an_affine_grid_has_the_type_of_theta(self):
        (grid,) = _run_node("AffineGrid", [np.ones((1, 2, 3), np.float16), [1, 1, 2, 2]], {})
        self.assertEqual(grid.dtype, np.float16)

    def test_lp_pool_has_a_gradient_in_a_window_of_zeros(self):
        def total(x):
            return _run_node("LpPool", [x], {"kernel_shape": [2], "strides": [2]})[0].sum()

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
        (r"^X of shape \(2, 1, 5\) .* W .* group=1$", "Conv", [_SIGNAL[:, :1], _TAPS], {}),
        ("^B has shape .* of W$", "Conv", [_X, _W, _X], {}),
        ("dilations=.* does not fit X's .* pads=", "MaxPool", [_X], {"kernel_shape": [9, 9]}),
        ("^input has type int32", "Tanh", [np.int32([1])], {}),
        ("^rois has shape", "RoiAlign", [_X, _X, np.int32([0])], {}),
        ("I has shape", "MaxUnpool", [_X, np.int64([0])], _POOL),
        ("exactly one of scales and sizes", "Resize", [_X], {}),
        ("scales must have 4 entries", "Resize", [_X, None, np.float32([2, 2])], {}),
        ("none may be 0", "Resize", [_X, None, np.float32([1, 1, 0.1, 1])], {}),
        ("axes must name different axes", "Resize", _SIZES, {"axes": [0, 1, 3, -1]}),
        ("roi must have 8 entries", "Resize", _SIZES, _CROP),
        ("nearest_mode must be one of", "Resize", _SIZES, {"nearest_mode": b"round"}),
        ("antialias=1 needs mode", "Resize", _SIZES, {"antialias": 1}),
        ("needs floats, uint8 or int8", "Resize", [np.int32(_X), *_SIZES[1:]], {"mode": "linear"}),
        ("at least 1 for Upsample", "Upsample", [_X, [1, 1, 2, 0.5]], {}),
    )
    def test_refuses(self, pattern, *node):
        self.assert_refused((TypeError, ValueError), pattern, [_run_node], *node)

    @parameterized.parameters(
        ("opset must be from 7 to 29", 6, "Relu", [_X], {}),
        ("opset must be from 7 to 29", 30, "Relu", [_X], {}),
        ("opset must be an int", "17", "Relu", [_X], {}),
        ("opset must be an int", None, "Relu", [_X], {}),
        ("GridSample exists from opset 16", 15, "GridSample", [_X, _X], {}),
        ("'bilinear' at opsets 16 to 19", 29, "GridSample", [_X, _X], {"mode": b"bilinear"}),
        ("'linear' at opsets 20 to 29", 19, "GridSample", [_X, _X], {"mode": b"linear"}),
        ("2 spatial axes before opset 20", 16, "GridSample", [_X[None], _X], {}),
        ("no attribute 'antialias' at opset 17", 17, "Resize", _SIZES, {"antialias": 1}),
        ("inputs has 4 entries", 10, "Resize", _SIZES, {}),
        ("mode='cubic' at opsets 11 to 29", 10, "Resize", [_X, [1] * 4], {"mode": "cubic"}),
        ("Upsample needs the attribute scales", 8, "Upsample", [_X], {}),
    )
    def test_refuses_what_the_opset_lacks(self, pattern, opset, *node):
        errors = TypeError, ValueError
        self.assert_refused(errors, pattern, [front_end.run_node], *node, opset=opset)

    def test_the_core_has_its_own_names_again_after_a_refusal(self):
        x = _X.transpose(0, 2, 3, 1)
        self.assert_refused(ValueError, "^X .*=1$", [_run_node], "Conv", [x, _W], {})
        pattern = r"^x .* \(data_format='channels_first'\)"
        self.assert_refused(ValueError, pattern, [jk.conv2d], x, _W, data_format="channels_first")

    def test_refuses_too_many_outputs_and_traced_sizes(self):
        with self.assertRaisesRegex(ValueError, "num_outputs must be at most 1 for Relu"):
            _run_node("Relu", [_X], {}, num_outputs=2)
        with self.assertRaisesRegex(TypeError, "sizes is a traced value"):
            jax.jit(lambda inputs: _run_node("Resize", inputs, {}))(_SIZES)

    def test_every_operator_is_drawn(self):
        self.assertCountEqual({name for name, _ in onnx_draws.versions()}, _versions.OPERATORS)

    @parameterized.parameters(*_versions.OPERATORS)
    def test_inputs_and_attributes_are_those_of_the_schema(self, op_type):
        for opset in _versions.OPSETS:
            if onnx.defs.has(op_type, opset):
                self._assert_follows(onnx.defs.get_schema(op_type, opset), opset)
            else:
                with self.assertRaisesRegex(ValueError, "exists from opset"):
                    front_end.run_node(op_type, [], {}, opset=opset)

    def _assert_follows(self, schema, opset):
        self.assertLen(schema.outputs, _versions.most_outputs(schema.name, opset))
        parameters = inspect.signature(_versions.operator(schema.name, opset)).parameters.values()
        inputs = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self.assertEqual(inputs, [formal.name for formal in schema.inputs])
        defaults = {
            p.name: p.default
            for p in parameters
            if p.name not in inputs and not _versions.is_added_later(schema.name, p.name, opset)
        }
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
