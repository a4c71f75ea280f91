"""Compares every version of each operator with ONNX Runtime; docs/porting.md lists what differs."""

import itertools

import numpy as np
import onnx_draws
import onnx_graphs
import support
from absl.testing import absltest, parameterized
from onnx_graphs import Node

_CROP = {"coordinate_transformation_mode": "tf_crop_and_resize"}
_FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_LINEAR = {"mode": "linear"}


def _row(values, dtype=np.float32):
    return np.asarray(values, dtype).reshape(1, 1, 1, -1)


def _resize(x, scale=None, *, size=None, roi=None, **attributes):
    """Along the last axis."""
    roi = None if roi is None else np.float32([0, 0, 0, roi[0], 1, 1, 1, roi[1]])
    target = [np.float32([1, 1, 1, scale])] if scale else [None, np.int64([1, 1, 1, size])]
    return Node("Resize", [x, roi, *target], attributes)


def _window(op_type, x, kernel, stride, **attributes):
    return Node(op_type, [x], {"kernel_shape": [1, kernel], "strides": [1, stride], **attributes})


def _transposed(weight, stride, **attributes):
    return Node(
        "ConvTranspose", [_row([1, 2]), _row(weight)], {"strides": [1, stride], **attributes}
    )


_STEPS, _DOUBLE = _row([0, 10, 20, 40]), np.float32([1, 1, 1, 2])
_DOUBLED = [0, 5, 10, 15, 20, 30, 40, 40]
_ROI = [_row(range(16)).reshape(1, 1, 4, 4), np.float32([[0, 0, 2, 2]]), np.int64([0])]
_OVERHANGING = {"ceil_mode": 1, "count_include_pad": 1}

_AS_IN_RUNTIME = {
    "average_overhangs": (_window("AveragePool", _row([1] * 7), 1280, 1280, **_OVERHANGING), [1]),
    "average_overhangs_uncounted": (
        _window("AveragePool", _row(range(4)), 3, 3, ceil_mode=1),
        [1, 3],
    ),
    "same_lower": (_window("MaxPool", _row(range(7)), 2, 3, auto_pad="SAME_LOWER"), [0, 3, 6]),
    "output_shape_grows_the_end": (
        _transposed([1, 10, 100], 3, output_shape=[1, 8]),
        [1, 10, 100, 2, 20, 200, 0, 0],
    ),
    "odd_padding_before_opset_11": (
        _transposed([1, 10, 100], 2, auto_pad="SAME_UPPER")._replace(opset=10),
        [1, 10, 102, 20],
    ),
    "size_rounds_up": (_resize(_row([1] * 100), 0.9), [1] * 90),
    "size_rounds_down": (_resize(_row([1] * 100), 1.05), [1] * 104),
    "nearest_in_float32": (_resize(_row(range(6)), 1.2, **_FLOOR), [0, 0, 1, 2, 3, 4, 5]),
    "nearest_tie": (_resize(_row(range(14)), size=1, nearest_mode="round_prefer_ceil"), [7]),
    "unchanged_size": (_resize(_STEPS, 1.2, **_LINEAR), [0, 10, 20, 40]),
    "uint8": (_resize(_row([0, 100], np.uint8), 2, **_LINEAR), [0, 25, 75, 100]),
    "resize_10": (Node("Resize", [_STEPS, _DOUBLE], _LINEAR, 10), _DOUBLED),
    "resize_10_shrinks": (
        Node("Resize", [_STEPS, np.float32([1, 1, 2, 0.6])], {}, 10),
        [0, 20] * 2,
    ),
    "resize_10_resamples_an_axis_that_keeps_its_size": (
        Node("Resize", [np.tile(_STEPS, (2, 1)), np.float32([1, 1, 0.5, 1.2])], {}, 10),
        [0, 0, 10, 20],
    ),
    "upsample_9": (Node("Upsample", [_STEPS, _DOUBLE], _LINEAR, 9), _DOUBLED),
    "upsample_7": (
        Node("Upsample", [_STEPS], {"scales": _DOUBLE.tolist(), **_LINEAR}, 7),
        _DOUBLED,
    ),
    "roi_align_11": (Node("RoiAlign", _ROI, {"sampling_ratio": 2}, 11), [5]),
    "roi_align_16": (Node("RoiAlign", _ROI, {"sampling_ratio": 2}, 16), [2.5]),
    "grid_sample_17": (Node("GridSample", [_STEPS, _row([0, 0])], {"mode": "bilinear"}, 17), [15]),
    "cubic_beyond_the_border": (
        Node(
            "GridSample",
            [_row([0, 1, 4, 9]), _row([1.2, 0])],
            {"mode": "cubic", "padding_mode": "border", "align_corners": 1},
        ),
        [9.55125],
    ),
}
_NOT_AS_IN_RUNTIME = {
    "valid_ignores_ceil_mode": (
        _window("MaxPool", _row(range(7)), 2, 2, auto_pad="VALID", ceil_mode=1),
        [1, 3, 5],
    ),
    "same_never_crops": (_window("LpPool", _row([1, 2, 3, 4]), 1, 4, auto_pad="SAME_UPPER"), [1]),
    "same_counts_dilation": (
        _window("MaxPool", _row(range(4)), 2, 1, auto_pad="SAME_UPPER", dilations=[1, 2]),
        [1, 2, 3, 2],
    ),
    "dilated_average_overhangs": (
        _window("AveragePool", _row([1] * 4), 2, 2, dilations=[1, 2], **_OVERHANGING),
        [1, 0.5],
    ),
    "transposed_same": (_transposed([1], 2, auto_pad="SAME_UPPER"), [1, 0, 2, 0]),
    "nearest_outvoted": (_resize(_row(range(14)), size=2, **_FLOOR), [0, 7]),
    "cubic_at_unchanged_size": (_resize(_row([0, 1]), 1.25, mode="cubic"), [-0.06075, 0.721]),
    "crop_at_scale_1": (_resize(_row([0, 2, 4]), 1, roi=(0, 0.5), **_CROP, **_LINEAR), [0, 1, 2]),
    "aspect_ratio_of_negative_axes": (
        Node(
            "Resize",
            [_row([0, 1]), None, None, np.int64([2, 2])],
            {"axes": [-2, -1], "keep_aspect_ratio_policy": "not_smaller"},
        ),
        [0, 0, 1, 1] * 2,
    ),
    "uint8_is_rounded": (_resize(_row([0, 1], np.uint8), 2, **_LINEAR), [0, 0, 1, 1]),
    "uint8_is_clipped": (
        _resize(_row([0, 255], np.uint8), 2, mode="cubic"),
        [0, 58, 197, 255],
    ),
    "affine_grid_of_one_pixel": (
        Node(
            "AffineGrid", [np.eye(2, 3, dtype="f")[None], np.int64([1] * 4)], {"align_corners": 1}
        ),
        [0, 0],
    ),
}


def _is_known_to_differ(node):
    """Whether a drawn node is of a kind in `_NOT_AS_IN_RUNTIME`."""
    get, (x, *others) = node.attributes.get, node.inputs
    dilated = max(get("dilations", [1])) > 1
    if get("auto_pad", "").startswith("SAME"):
        kernel = get("kernel_shape") or others[0].shape[2:]
        return dilated or any(np.greater(get("strides", 1), kernel))
    if node.op_type == "AffineGrid":
        return get("align_corners") and 1 in others[0][2:]
    if node.op_type == "Resize" and node.opset > 10:
        if get("keep_aspect_ratio_policy", "stretch") != "stretch" and min(get("axes")) < 0:
            return True
        kept = np.equal(onnx_graphs.in_runtime(node)[0].shape[2:], x.shape[2:])
        if get("coordinate_transformation_mode") == "tf_crop_and_resize":
            return kept.any()
        if get("mode", "nearest") == "nearest":
            like_pytorch = get("nearest_mode") in ("floor", "round_prefer_ceil")
            return like_pytorch and len(others) == 3
        return get("mode") == "cubic" and kept.all()
    return get("ceil_mode") and (
        get("auto_pad") == "VALID" or (dilated and get("count_include_pad"))
    )


def _named(cases):
    return parameterized.named_parameters((f"_{name}", *case) for name, case in cases.items())


class RuntimeTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()

    @parameterized.parameters(onnx_draws.versions())
    def test_drawn_nodes(self, op_type, opset):
        nodes = (onnx_draws.draw(op_type, opset, seed) for seed in itertools.count())
        count = (6 if op_type == "Resize" else 2) * support.SAMPLES
        for node in itertools.islice(itertools.filterfalse(_is_known_to_differ, nodes), count):
            # ONNX Runtime lacks RoiAlign-22, which only added bfloat16.
            theirs = node._replace(opset=min(opset, 16)) if op_type == "RoiAlign" else node
            outputs = onnx_graphs.in_front_end(node), onnx_graphs.in_runtime(theirs)
            for actual, expected in zip(*outputs, strict=True):
                support.assert_close(actual, expected, what=repr(node))

    @_named(_AS_IN_RUNTIME)
    def test_as_in_runtime(self, node, expected):
        for run in (onnx_graphs.in_front_end, onnx_graphs.in_runtime):
            (y,) = run(node)
            self.assertEqual(y.dtype, node.inputs[0].dtype)
            support.assert_close(y.ravel(), expected, what=run.__name__)

    @_named(_NOT_AS_IN_RUNTIME)
    def test_not_as_in_runtime(self, node, expected):
        support.assert_close(onnx_graphs.in_front_end(node)[0].ravel(), expected)


if __name__ == "__main__":
    absltest.main()
