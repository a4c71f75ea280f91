"""`jaxkernels.compat.torch` without PyTorch: golden cases, signatures and refusals."""

import inspect
import pathlib

import jax
import numpy as np
import support
import torch_calls
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels.compat import torch

with np.load(pathlib.Path(__file__).parents[1] / "golden" / "front_ends" / "torch.npz") as _file:
    _GOLDEN = dict(_file)
_SOURCES = {key.split("/")[0]: str(_GOLDEN[key]) for key in _GOLDEN if key.endswith("/source")}

_WINDOW = "kernel_size, stride=None, padding=0"
_AVERAGE = f"input, {_WINDOW}, ceil_mode=False, count_include_pad=True"
_CONV = "input, weight, bias=None, stride=1, padding=0"
_RANKED = {
    ("max_pool", "123"): f"input, {_WINDOW}, dilation=1, ceil_mode=False, return_indices=False",
    ("avg_pool", "1"): _AVERAGE,
    ("avg_pool", "23"): f"{_AVERAGE}, divisor_override=None",
    ("adaptive_max_pool", "123"): "input, output_size, return_indices=False",
    ("adaptive_avg_pool", "123"): "input, output_size",
    ("max_unpool", "123"): f"input, indices, {_WINDOW}, output_size=None",
    ("conv", "123"): f"{_CONV}, dilation=1, groups=1",
    ("conv_transpose", "123"): f"{_CONV}, output_padding=0, groups=1, dilation=1",
}
_SIGNATURES = {
    **{f"{name}{rank}d": text for (name, ranks), text in _RANKED.items() for rank in ranks},
    "interpolate": (
        "input, size=None, scale_factor=None, mode='nearest', align_corners=None, "
        "recompute_scale_factor=None, antialias=False"
    ),
    "grid_sample": "input, grid, mode='bilinear', padding_mode='zeros', align_corners=None",
    "affine_grid": "theta, size, align_corners=None",
    "deform_conv2d": (
        "input, offset, weight, bias=None, stride=(1, 1), padding=(0, 0), dilation=(1, 1), "
        "mask=None"
    ),
    "roi_align": "input, boxes, output_size, spatial_scale=1.0, sampling_ratio=-1, aligned=False",
}

_ARRAYS = {
    "x": support.random((1, 2, 4, 4)),
    "w": support.random((2, 2, 3, 3)),
    "half": support.random((2, 2, 3, 3), "float16"),
    "i": np.zeros((1, 2, 4, 4), np.int64),
    "theta": support.random((1, 2, 3)),
}
_REFUSED = {
    "interpolate(x)": "exactly one of size and scale_factor",
    "interpolate(x, 2, 2.0)": "exactly one of size and scale_factor",
    "interpolate(x, (2,))": "size=.* 2 entries",
    "interpolate(x, None, (2, 2, 2))": "scale_factor=.* one entry for each",
    "interpolate(x, None, 0.1)": "would be empty: scale_factor=0.1",
    "interpolate(x, 2, mode='linear')": "1 spatial axes for mode='linear'",
    "interpolate(x, 2, mode='Bilinear')": "mode must be spelled 'bilinear'",
    "interpolate(x, 2, align_corners=False)": "align_corners must be None",
    "interpolate(x, 2, antialias=True)": "antialias=True needs",
    "interpolate(x, 2, mode='lanczos')": "needs antialias=True",
    "interpolate(x, 2, recompute_scale_factor=True)": "recompute_scale_factor=True needs",
    "interpolate(i, 2, mode='bilinear')": "input has type int64",
    "max_pool2d(x, 3, padding=2)": "padding=.* at most half of kernel_size",
    "max_pool2d(x, 5)": "would be empty",
    "max_pool1d(x, 2)": r"input has shape \(1, 2, 4, 4\)",
    "avg_pool2d(x, 2, divisor_override=0)": "divisor_override must not be 0",
    "avg_pool3d(x, 3, padding=1)": "kernel_size=.* must not exceed",
    "adaptive_avg_pool2d(x, (1, 2, 3))": "output_size=.* 2 entries",
    "max_unpool2d(x, i, 2, output_size=(10, 8))": "output_size=.* by less than stride",
    "max_unpool2d(x, i + 64, 2)": "indices holds 64",
    "conv2d(x, w, stride=2, padding='same')": "padding='same' needs a stride of 1",
    "conv1d(x, w[0])": "input has shape",
    "conv2d(x, half)": "weight has type float16",
    "conv2d(x, w, padding=-1)": "padding must be at least 0",
    "conv_transpose2d(x, w, output_padding=1)": "output_padding",
    "deform_conv2d(x, x, w[0])": "weight has shape",
    "grid_sample(x, x, padding_mode='wrap')": "padding_mode must be one of",
    "affine_grid(theta, (4, 4))": r"size must be \(N, C, H, W\)",
    "affine_grid(theta, (2, 1, 4, 4))": "theta has shape",
    "roi_align(x, x[0, 0], 2)": r"boxes must be a \(K, 5\) array",
}


def _part(prefix):
    return {key.removeprefix(prefix): a for key, a in _GOLDEN.items() if key.startswith(prefix)}


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(str(p.replace(annotation=p.empty)) for p in parameters)


class TorchTest(support.TestCase):
    @parameterized.parameters(*_SOURCES)
    def test_golden(self, name):
        call = torch_calls.Call(_SOURCES[name], _part(f"{name}/input/"))
        torch_calls.assert_agrees(call, _part(f"{name}/result/"))

    def test_every_function_has_a_golden_case(self):
        self.assertCountEqual({source.split("(")[0] for source in _SOURCES.values()}, torch.__all__)

    def test_signatures(self):
        self.assertEqual({n: _signature(getattr(torch, n)) for n in torch.__all__}, _SIGNATURES)
        self.assertCountEqual([name for name in vars(torch) if name[0] != "_"], torch.__all__)

    @parameterized.parameters(*_REFUSED.items())
    def test_refuses(self, source, pattern):
        with self.assertRaisesRegex((TypeError, ValueError), pattern):
            eval(source, vars(torch) | _ARRAYS)

    @absltest.skipUnless(torch_calls.HAS_TORCH, "PyTorch or torchvision is not installed.")
    def test_pytorch_refuses_the_same(self):
        calls = [torch_calls.Call(source, _ARRAYS) for source in _REFUSED]
        self.assertEmpty([call.source for call in calls if torch_calls.run_torch(call)])

    def test_index_is_of_the_last_nan_but_the_first_of_equals(self):
        x = np.float32([[np.nan, np.nan, 1, 5, 2, 5]])
        for values, indices in (
            torch.max_pool1d(x, 3, return_indices=True),
            torch.adaptive_max_pool1d(x, 2, return_indices=True),
        ):
            np.testing.assert_array_equal(values, [[np.nan, 5]])
            np.testing.assert_array_equal(indices, [[1, 3]])

    def test_roi_align_exports_with_any_number_of_boxes_in_a_list(self):
        x, boxes = support.random((2, 1, 4, 4)), np.float32([[0, 0, 2, 3], [1, 1, 3, 2]])
        images, first, second = jax.export.symbolic_shape("images, first, second")
        x_type, *box_types = (
            jax.ShapeDtypeStruct(s, "float32") for s in ((images, 1, 4, 4), (first, 4), (second, 4))
        )
        align = jax.jit(lambda x, boxes: torch.roi_align(x, boxes, 1))
        y = jax.export.export(align)(x_type, box_types).call(x, [boxes[:1], boxes])
        expected = jk.reference.roi_align(
            x,
            boxes[[0, 0, 1]],
            np.int32([0, 1, 1]),
            (1, 1),
            aligned=False,
            data_format="channels_first",
        )
        support.assert_close(y, expected)

    def test_roi_align_gives_zeros_for_a_padding_box(self):
        y = torch.roi_align(
            np.ones((1, 1, 4, 4), "f"), np.float32([[-1, 0, 0, 2, 2], [0, 0, 0, 2, 2]]), 1
        )
        self.assertEqual(y.ravel().tolist(), [0, 1])

    def test_window_that_straddles_the_input(self):
        self.assertEqual(torch.max_pool1d(np.float32([[1, 2]]), 2, 1, 1, 3).tolist(), [[-np.inf]])


if __name__ == "__main__":
    absltest.main()
