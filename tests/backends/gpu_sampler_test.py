"""The operators on the GPU sampler: in the interpreter everywhere, and compiled on a card."""

import functools
import json
import pathlib
import re

import detection_cases
import gpu_support
import jax
import jax.numpy as jnp
import numpy as np
import sampling_support
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_GOLDEN = pathlib.Path(__file__).parents[1] / "golden"
_LEVELS = ((3, 5), (2, 1), (1, 2))
# Small, overhanging, inverted, tiny, large and padding. No sample lies on a kink.
_BOXES = [
    [0.83, 1.29, 4.41, 3.77],
    [-2.71, -1.93, 9.37, 7.19],
    [5.13, 4.61, 1.79, 0.47],
    [2.23, 2.67, 2.61, 2.91],
    [-120.3, 1.11, 31.9, 40.7],
    [0.83, 1.29, 4.41, 3.77],
]
_REGIONS = {"batch_indices": np.int32([1, 0, 1, 1, 0, -1]), "size": (2, 3)}
_OPERATORS = ("grid_sample", "roi_align", "deformable_attention")


def _coordinates(shape, dtype):
    """Odd multiples of 1/128 miss the kinks, where a central difference is no derivative."""
    return ((np.floor(support.random(shape).clip(-1.9, 1.9) * 64) + 0.5) / 64).astype(dtype)


def _inputs(operator, channels=3, dtypes=("float32", "float32"), size=(6, 7)):
    """An operator's arrays, with the image first, and its required options."""
    x, other = support.random((2, *size, channels), dtypes[0]), jnp.dtype(dtypes[1])
    if operator == "grid_sample":
        grid = _coordinates((2, *[1] * (len(size) - 2), 3, 7, len(size)), other)
        return {"x": x, "grid": grid}, {}
    if operator == "roi_align":
        return {"x": x, "boxes": np.array(_BOXES, other)}, _REGIONS
    points = (2, 7, 3, len(_LEVELS), 2)
    arrays = {
        "value": support.random((2, 19, 3, channels), dtypes[0]),
        "locations": _coordinates((*points, 2), other),
        "weights": support.random(points, other),
    }
    return arrays, {"spatial_shapes": _LEVELS}


def _first_golden_case(path):
    """Stored results of PyTorch or torchvision, which are channels-first."""
    with np.load(_GOLDEN / path) as file:
        name = min(key.removesuffix("options") for key in file if key.endswith("/options"))
        return {key.removeprefix(name): file[key] for key in file if key.startswith(name)}


class _Samplers(metaclass=parameterized.TestGeneratorMetaclass):
    implementation = None

    def bound(self, operator, **options):
        function = getattr(jk, operator)
        return functools.partial(function, **options, implementation=self.implementation)

    def check(self, operator, arrays, **options):
        reference = functools.partial(getattr(jk.reference, operator), **options)
        expected, dtype = reference(**arrays), next(iter(arrays.values())).dtype
        cotangent = support.random(expected.shape, dtype, seed=100)
        ours = self.bound(operator, **options)
        y, gradients = support.value_and_gradients(ours, arrays, cotangent)
        self.assertEqual(y.dtype, dtype)
        support.assert_close(y, expected)
        support.assert_gradients(gradients, reference, arrays, cotangent)

    # 40 and 72 channels end inside a second tile, and need several tiles of queries.
    @support.sampled(
        6,
        size=[(4, 5), (1, 3), (3, 2, 4)],
        channels=[1, 3, 40, 72],
        dtypes=sampling_support.TYPES,
        method=["nearest", "linear", "cubic"],
        boundary=["zeros", "border", "reflection"],
        align_corners=[False, True],
        data_format=support.DATA_FORMATS,
    )
    def test_grid_sample(self, size, channels, dtypes, **options):
        self.enable(*dtypes)
        arrays, _ = _inputs("grid_sample", channels, dtypes, size)
        arrays["x"] = support.image_in(options["data_format"], arrays["x"])
        self.check("grid_sample", arrays, **options)

    @parameterized.parameters(
        (40, ("float32", "float32"), {"aligned": False}),
        (72, ("bfloat16", "float32"), {"sampling_ratio": 3, "spatial_scale": 0.7}),
        (3, ("float64", "float64"), {"data_format": "channels_first"}),
    )
    def test_roi_align(self, channels, dtypes, options):
        self.enable(*dtypes)
        arrays, regions = _inputs("roi_align", channels, dtypes)
        arrays["x"] = support.image_in(options.get("data_format"), arrays["x"])
        self.check("roi_align", arrays, **regions, **options)

    @parameterized.parameters(
        (40, ("float32", "float16")), (72, ("bfloat16", "bfloat16")), (3, ("float16", "float32"))
    )
    def test_deformable_attention(self, channels, dtypes):
        arrays, options = _inputs("deformable_attention", channels, dtypes)
        self.check("deformable_attention", arrays, **options)

    @parameterized.parameters(
        ("grid_sample", "grid_sample.npz"),
        ("roi_align", "roi_align/cases.npz"),
        ("deformable_attention", "deformable_attention.npz"),
    )
    def test_pytorch(self, operator, path):
        case = _first_golden_case(path)
        options = json.loads(case["options"].item())
        options |= {k: np.array(options[k]) for k in options.keys() & {"boxes", "batch_indices"}}
        arrays = {k.removeprefix("input."): a for k, a in case.items() if k.startswith("input.")}
        if "x" in arrays:
            options["data_format"] = "channels_first"
        ours = self.bound(operator, **options)
        y, gradients = support.value_and_gradients(ours, arrays, case["cotangent"])
        support.assert_close(y, case["output"])
        for name, gradient in gradients.items():
            support.assert_close(gradient, case[f"gradient.{name}"], what=name)

    @parameterized.parameters(*detection_cases.PYRAMID_RATIOS)
    def test_a_pyramid_against_torchvision(self, ratio):
        pool = self.bound("multiscale_roi_align", sampling_ratio=ratio, aligned=False)
        scales = detection_cases.PYRAMID_SCALES
        y = pool(*detection_cases.pyramid_inputs(), (3, 2), spatial_scales=scales)
        support.assert_close(y, detection_cases.golden(f"pyramid_{ratio}"))

    def test_a_uint8_image_with_a_fill(self):
        x, grid = support.random((2, 6, 7, 3), "uint8"), _inputs("grid_sample")[0]["grid"]
        y = self.bound("grid_sample")(x, grid, fill=9)
        np.testing.assert_array_equal(y, jk.reference.grid_sample(x, grid, fill=9))

    @parameterized.parameters(*_OPERATORS)
    def test_far_coordinates_read_nothing_and_get_no_gradient(self, operator):
        arrays, options = _inputs(operator)
        image, coordinates, *_ = arrays.values()
        image[...] = np.nan
        coordinates[..., 1] = np.resize(sampling_support.FAR, coordinates.shape[:-1])
        ours = self.bound(operator, **options)
        cotangent = np.ones(jax.eval_shape(ours, **arrays).shape, np.float32)
        for result in jax.tree.leaves(support.value_and_gradients(ours, arrays, cotangent)):
            np.testing.assert_array_equal(result, 0)

    @parameterized.parameters(*_OPERATORS)
    def test_no_channels(self, operator):
        arrays, options = _inputs(operator, channels=0)
        self.check(operator, arrays, **options)

    def assert_like_xla(self, operator, transform):
        arrays, options = _inputs(operator)

        def result(implementation):
            def function(arrays):
                return getattr(jk, operator)(**arrays, **options, implementation=implementation)

            return gpu_support.jit(transform(function))(arrays)

        jax.tree.map(support.assert_close, result(self.implementation), result("xla"))

    @parameterized.parameters(*_OPERATORS)
    def test_second_derivatives(self, operator):
        def hessian_product(function):
            gradient = jax.grad(lambda arrays: jnp.sum(function(arrays) ** 2))
            return lambda arrays: jax.jvp(gradient, [arrays], [arrays])[1]

        self.assert_like_xla(operator, hessian_product)

    def test_the_transpose_of_roi_align_under_vmap_over_its_boxes(self):
        def transposed(function):
            def for_boxes(x, boxes):
                y = function({"x": x, "boxes": boxes})
                return jax.linear_transpose(lambda x: function({"x": x, "boxes": boxes}), x)(y)

            each = jax.vmap(for_boxes, (None, 0))
            return lambda a: each(a["x"], jnp.stack([a["boxes"], 0.4 * a["boxes"]]))

        self.assert_like_xla("roi_align", transposed)

    @parameterized.parameters(*_OPERATORS)
    def test_training_runs_the_backward_kernels(self, operator):
        arrays, options = _inputs(operator)
        gradient = jax.grad(lambda a: jnp.sum(self.bound(operator, **options)(**a) ** 2))
        text = jax.jit(gradient).lower(arrays).as_text(debug_info=True)
        found = set(re.findall(rf"\b{operator}_(forward|\w+_gradient)\)*/", text))
        fields = set() if operator == "roi_align" else {"field_gradient"}
        self.assertEqual(found, {"forward", "input_gradient", *fields})


class InterpretedSamplerTest(gpu_support.Interpreted, _Samplers, support.TestCase):
    def test_a_maximum_is_refused(self):
        arrays, options = _inputs("roi_align")
        with self.assertRaisesRegex(NotImplementedError, "roi_align cannot.*reduction='max'"):
            self.bound("roi_align", reduction="max", **options)(**arrays)


@gpu_support.on_gpu
class RealSamplerTest(_Samplers, support.TestCase):
    implementation = "pallas"


class LoweringTest(support.TestCase):
    # Each channel count takes another layout. One channel is a case of its own.
    @parameterized.parameters(("grid_sample", 1), ("roi_align", 6), ("deformable_attention", 8))
    def test_for_cuda_and_no_other_platform(self, operator, channels):
        arrays, options = _inputs(operator, channels, ("bfloat16", "float32"))
        function = functools.partial(getattr(jk, operator), **options, implementation="pallas")
        lower = gpu_support.assert_training_lowers(lambda arrays: function(**arrays), arrays)
        with self.assertRaisesRegex(NotImplementedError, "needs an NVIDIA GPU.* tpu"):
            lower(lowering_platforms=("tpu",))


if __name__ == "__main__":
    absltest.main()
