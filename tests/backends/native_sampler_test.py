"""The native sampler, in its checked build, at each vector width."""

import functools
import itertools

import forms
import jax
import jax.numpy as jnp
import native_support
import numpy as np
import pytest
import sampling_support
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_LANES = (16, 8, 4)
_TYPES = ("float32", "bfloat16", "float32", "float16", "float32")
_FIRST = "channels_first"


def _uniform(shape, low, high):
    return np.random.default_rng(1).uniform(low, high, shape).astype(np.float32)


def _with_wild_values(points):
    points.flat[3::41] = np.resize(sampling_support.WILD, points.flat[3::41].size)
    return points


def _boxes(count, extent):
    """Some stick out of the image, some are inverted or empty, and one is NaN."""
    corners = _uniform((count, 2, 2), -0.2 * extent, 1.2 * extent)
    corners[3:] = np.sort(corners[3:], axis=1)
    corners[1, 1], corners[2, 0, 0] = corners[1, 0], np.nan
    return corners.reshape(count, 4)


class _Case(sampling_support.TestCase):
    def compare(self, name, arrays, lanes, kernel_count=3, **options):
        """The result against the reference, and the gradients against XLA's."""
        function = functools.partial(getattr(jk, name), **options)
        with np.errstate(all="ignore"):
            expected = getattr(jk.reference, name)(**arrays, **options)
        dtype = jax.tree.leaves(next(iter(arrays.values())))[0].dtype
        cotangent = support.random(expected.shape, dtype, seed=1)
        with forms.native(lanes):
            y, gradients, kernels = native_support.run_with_gradients(function, arrays, cotangent)
        self.assertLen(kernels, kernel_count)
        support.assert_close(y, expected)
        wide = jax.tree.map(lambda array: array.astype(np.float32), arrays)
        with forms.cpu():
            on_xla = native_support.run_with_gradients(function, wide, cotangent)[1]
        jax.tree.map(support.assert_close, gradients, on_xla)

    def check_against_pytorch(self, ours, theirs, arrays):
        torch = pytest.importorskip("torch")
        tensors = {name: torch.tensor(a, requires_grad=True) for name, a in arrays.items()}
        expected = theirs(*(tensor.double() for tensor in tensors.values()))
        cotangent = support.random(expected.shape, seed=1)
        expected.backward(torch.tensor(cotangent).double())
        with forms.native():
            actual = native_support.run_with_gradients(ours, arrays, cotangent)
        gradients = {name: tensor.grad for name, tensor in tensors.items()}
        native_support.assert_same(actual, (expected.detach(), gradients))


_GRID_CASES = list(
    itertools.product(("linear", "nearest", "cubic"), ("zeros", "border", "reflection"))
)


class GridSampleTest(_Case):
    @parameterized.parameters(
        (method, boundary, (1, 3, 37, 64)[i % 4], _LANES[i // 2 % 3], _TYPES[i % 5], i % 3, i)
        for i, (method, boundary) in enumerate(_GRID_CASES * 2)
    )
    def test_values_and_gradients(self, method, boundary, channels, lanes, dtype, kind, i):
        sizes, outs = [((9, 14), (7, 23)), ((4, 5, 6), (2, 3, 7)), ((21, 1), (1, 3))][
            (kind + i // 9) % 3 if method != "cubic" else 0
        ]
        data_format = support.DATA_FORMATS[i // 4 % 2]
        x = support.image_in(data_format, support.random((2, *sizes, channels), dtype))
        grid = _with_wild_values(_uniform((2, *outs, len(sizes)), -1.6, 1.6))
        options = {"method": method, "boundary": boundary, "align_corners": i >= 9}
        self.compare(
            "grid_sample", {"x": x, "grid": grid}, lanes, **options, data_format=data_format
        )

    @parameterized.parameters(
        ((1, 1), 8, "float32"),
        ((1, 2), 4, "bfloat16"),
        ((4, 1), 8, "float16"),
        ((2, 4), 8, "float32"),
        ((2, 4), 16, "float32"),
        ((2, 2, 2), 4, "float32"),
    )
    def test_a_corner_is_not_its_neighbour_in_memory(self, sizes, lanes, dtype):
        # Image i has NaN at pixel i, and the last has none. Samples lie between all cells and
        # beyond each edge, so pairs of corners straddle the ends of rows and of the image.
        pixels = np.prod(sizes)
        x = support.random((pixels + 1, *sizes, 1), dtype)
        x[np.eye(pixels + 1, pixels, dtype=bool).reshape(x.shape)] = np.nan
        axes = [(2 * np.arange(-2, size + 1) + 1.5) / size - 1 for size in sizes]
        grid = np.stack(np.meshgrid(*axes, indexing="ij")[::-1], -1).astype(np.float32)
        self.compare("grid_sample", {"x": x, "grid": np.stack([grid] * len(x))}, lanes)

    @parameterized.parameters((1, "linear"), (3, "cubic"), (40, "linear"))
    def test_agrees_with_pytorch(self, channels, method):
        torch = pytest.importorskip("torch")
        x, grid = support.random((1, channels, 16, 32)), _uniform((1, 50, 61, 2), -1.2, 1.2)
        # Multiples of 1/1024 are the same positions in float32 and in float64.
        arrays = {"x": x, "grid": np.round(grid * 1024) / 1024}
        self.check_against_pytorch(
            functools.partial(jk.grid_sample, method=method, data_format=_FIRST),
            functools.partial(
                torch.nn.functional.grid_sample, mode=f"bi{method}", align_corners=False
            ),
            arrays,
        )

    def test_vmap_over_grids_does_not_copy_the_image(self):
        x, grids = support.random((1, 64, 64, 8)), _uniform((50, 1, 3, 3, 2), -1, 1)
        with forms.native():
            program = jax.jit(jax.vmap(jk.grid_sample, (None, 0))).lower(x, grids).compile()
        self.assertLess(program.memory_analysis().temp_size_in_bytes, x.nbytes)
        expected = [jk.reference.grid_sample(x, grid) for grid in grids]
        support.assert_close(program(x, grids), np.stack(expected))

        def gradient(grids):
            return jax.grad(lambda x: jax.vmap(jk.grid_sample, (None, 0))(x, grids).sum())(x)

        with forms.native():
            at_once = jax.grad(lambda x: jk.grid_sample(x, grids.reshape(1, -1, 3, 2)).sum())(x)
            support.assert_close(jax.jit(gradient)(grids), at_once)


class AttentionTest(_Case):
    @parameterized.parameters(
        (((9, 12), (5, 6), (3, 3), (1, 2)), 8, 32, 4, 16, "float32"),
        (((9, 12), (5, 6), (3, 3)), 3, 19, 3, 8, "bfloat16"),
        (((7, 5), (2, 3)), 2, 1, 5, 4, "float16"),
        (((7, 9),), 1, 3, 1, 16, "float32"),
        (((7, 9),), 4, 70, 1, 8, "float32"),
    )
    def test_values_and_gradients(self, levels, heads, depth, points, lanes, dtype):
        shape = (2, 37, heads, len(levels), points)
        arrays = {
            "value": support.random((2, np.prod(levels, axis=1).sum(), heads, depth), dtype),
            "locations": _with_wild_values(_uniform((*shape, 2), -0.2, 1.2)),
            "weights": support.random(shape, seed=2),
        }
        self.compare("deformable_attention", arrays, lanes, spatial_shapes=levels)


class RoiAlignTest(_Case):
    @parameterized.parameters(
        (channels, ratio, _LANES[i % 3], _TYPES[i % 5], support.DATA_FORMATS[i % 3 == 1], i % 4 < 2)
        for i, (channels, ratio) in enumerate(itertools.product((1, 3, 37, 160), (None, 2)))
    )
    def test_values_and_gradients(self, channels, ratio, lanes, dtype, data_format, aligned):
        x = support.image_in(data_format, support.random((2, 19, 23, channels), dtype))
        options = {"size": (3, 4), "sampling_ratio": ratio, "spatial_scale": 0.5}
        options |= {"batch_indices": np.resize([0, 1, 1, 0, -1], 13), "aligned": aligned}
        arrays = {"x": x, "boxes": _boxes(13, 44)}
        self.compare("roi_align", arrays, lanes, 2, **options, data_format=data_format)

    @parameterized.parameters((16, 64, "channels_last"), (8, 3, _FIRST))
    def test_pyramid(self, lanes, channels, data_format):
        features = [support.random((2, side, side + 1, channels)) for side in (32, 16, 8)]
        arrays = {"features": [support.image_in(data_format, x) for x in features]}
        options = {"boxes": _boxes(40, 512), "batch_indices": np.resize([0, 1, -1], 40)}
        options |= {"size": (7, 7), "spatial_scales": (1 / 16, 1 / 32, 1 / 64)}
        self.compare("multiscale_roi_align", arrays, lanes, 2, **options, data_format=data_format)

    @parameterized.parameters(None, 2)
    def test_agrees_with_torchvision(self, ratio):
        torch, vision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
        boxes, images = np.round(_boxes(33, 60)[3:] * 8) / 8, np.resize([0, 1], 30)
        rois = torch.tensor(np.column_stack([images, boxes]))
        options = {"size": (4, 4), "sampling_ratio": ratio, "data_format": _FIRST}
        self.check_against_pytorch(
            functools.partial(jk.roi_align, boxes=boxes, batch_indices=images, **options),
            lambda x: vision.ops.roi_align(x, rois, 4, 1.0, ratio or -1, aligned=True),
            {"x": support.random((2, 40, 50, 60))},
        )

    def test_the_maximum_has_no_kernel(self):
        arrays = jnp.ones((1, 4, 4, 1)), jnp.ones((1, 4)), np.zeros(1, int)
        with self.assertRaisesRegex(NotImplementedError, "only average"):
            jk.roi_align(*arrays, (2, 2), reduction="max", implementation="native")


if __name__ == "__main__":
    absltest.main()
