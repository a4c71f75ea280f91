"""The layers of `jaxkernels.nnx`, against stored results of torchvision and transformers."""

import functools
import inspect
import json
import pathlib

import extras
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

extras.require("flax")

from flax import nnx  # noqa: E402

from jaxkernels.nnx import DeformableAttention, DeformConv  # noqa: E402

_GOLDEN = dict(np.load(pathlib.Path(__file__).parents[1] / "golden/layers/layers.npz"))
_LAYERS = {
    "v2": DeformConv,
    "v2_grouped": DeformConv,
    "v1_grouped": DeformConv,
    "points": DeformableAttention,
    "boxes": DeformableAttention,
}
_ONE_OF_EACH = ("v2", "points")


def _under(prefix):
    return {key.removeprefix(prefix): a for key, a in _GOLDEN.items() if key.startswith(prefix)}


def _by_name(state):
    return {".".join(path): variable for path, variable in nnx.to_flat_state(state)}


def _layer(case, **changes):
    options = json.loads(_GOLDEN[f"{case}/options"].item())
    layer = _LAYERS[case](**options, **changes, rngs=nnx.Rngs(0))
    parameters, stored = _by_name(nnx.state(layer)), _under(f"{case}/parameter.")
    assert {n: p.shape for n, p in parameters.items()} == {n: a.shape for n, a in stored.items()}
    for name, parameter in parameters.items():
        parameter[...] = jnp.asarray(stored[name], parameter.dtype)
    return layer


def _inputs(case):
    """The arrays that have batch axes, and the arguments that have none."""
    arrays = _under(f"{case}/input.") | _under(f"{case}/fixed.")
    return arrays, {name: arrays.pop(name) for name in ["spatial_shapes"] if name in arrays}


def _with_gradients(case, layer):
    """The output, and the gradient of every parameter and input by name."""

    def loss(layer, inputs):
        y = layer(**inputs, **_under(f"{case}/fixed."))
        return jnp.vdot(y.astype("float32"), _GOLDEN[f"{case}/cotangent"]), y

    differentiate = nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))
    (of_layer, of_inputs), y = differentiate(layer, _under(f"{case}/input."))
    return y, {name: g[...] for name, g in _by_name(of_layer).items()} | of_inputs


class LayerTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()
        self.enter_context(jax.default_matmul_precision("highest"))


class BothLayersTest(LayerTest):
    @parameterized.parameters(*_LAYERS)
    def test_output_and_gradients_are_pytorchs(self, case):
        y, gradients = _with_gradients(case, _layer(case))
        support.assert_close(y, _GOLDEN[f"{case}/output"])
        expected = _under(f"{case}/gradient.")
        self.assertCountEqual(gradients, expected)
        for name, gradient in gradients.items():
            support.assert_close(gradient, expected[name], what=name)

    @parameterized.product(case=_ONE_OF_EACH, param_dtype=["float32", "bfloat16"])
    def test_bfloat16(self, case, param_dtype):
        layer = _layer(case, dtype=jnp.bfloat16, param_dtype=jnp.dtype(param_dtype))
        y, gradients = _with_gradients(case, layer)
        self.assertEqual(y.dtype, jnp.bfloat16)
        for name in _under(f"{case}/parameter."):
            self.assertEqual(gradients[name].dtype, param_dtype)

        def distance(actual, name):
            expected = _GOLDEN[f"{case}/{name}"]
            return np.linalg.norm(support.widen(actual) - expected) / np.linalg.norm(expected)

        # The projections round to 8 bits, one after another.
        self.assertLess(distance(y, "output"), 2**-6)
        for name, gradient in gradients.items():
            self.assertLess(distance(gradient, f"gradient.{name}"), 2**-6, name)

    @parameterized.parameters(*_ONE_OF_EACH)
    def test_vmap_over_examples_and_two_batch_axes(self, case):
        (arrays, static), expected = _inputs(case), _GOLDEN[f"{case}/output"]

        def call(layer, arrays):
            return layer(**arrays, **static)

        mapped = nnx.jit(nnx.vmap(call, in_axes=(None, 0)))(_layer(case), arrays)
        support.assert_close(mapped, expected)
        nested = nnx.jit(call)(_layer(case), {name: a[:, None] for name, a in arrays.items()})
        support.assert_close(nested, expected[:, None])

    @parameterized.parameters(*_ONE_OF_EACH)
    def test_vmap_over_an_ensemble(self, case):
        (arrays, static), options = _inputs(case), json.loads(_GOLDEN[f"{case}/options"].item())

        def run(key):
            return _LAYERS[case](**options, rngs=nnx.Rngs(key))(**arrays, **static)

        keys = jax.random.split(jax.random.key(0))
        ensemble = nnx.vmap(lambda key: _LAYERS[case](**options, rngs=nnx.Rngs(key)))(keys)
        outputs = nnx.jit(nnx.vmap(lambda layer: layer(**arrays, **static)))(ensemble)
        support.assert_close(outputs[1], jax.jit(run)(keys[1]))
        self.assertFalse(np.allclose(*outputs))

    @parameterized.parameters(
        (
            DeformConv,
            "in_features out_features kernel_size strides padding kernel_dilation "
            "feature_group_count offset_groups modulated use_bias dtype param_dtype kernel_init "
            "bias_init rngs",
        ),
        (DeformableAttention, "features num_heads num_levels num_points dtype param_dtype rngs"),
    )
    def test_argument_names(self, layer, names):
        self.assertEqual(
            list(inspect.signature(layer.__init__).parameters), ["self", *names.split()]
        )


class DeformConvTest(LayerTest):
    @parameterized.parameters(
        ((3, 3), {}),
        ([2, 3], {"strides": 2, "feature_group_count": 2, "use_bias": False}),
        ((3, 2), {"strides": [1, 2], "padding": [(0, 2), 1], "kernel_dilation": 2}),
        ((2, 3, 3), {"padding": "VALID", "bias_init": jax.nn.initializers.normal(1)}),
    )
    def test_starts_out_equal_to_conv(self, kernel_size, options):
        x = support.random((2, *[6] * len(kernel_size), 4))
        ours, theirs = (
            layer(4, 6, kernel_size, **options, rngs=nnx.Rngs(0))
            for layer in (functools.partial(DeformConv, offset_groups=2), nnx.Conv)
        )
        support.assert_close(nnx.jit(DeformConv.__call__)(ours, x), theirs(x))

    def test_a_volume_follows_its_offsets(self):
        layer, x = DeformConv(2, 3, (2, 1, 2), rngs=nnx.Rngs(0)), support.random((1, 3, 4, 3, 2))
        layer.offset_kernel[...] = predictor = support.random(layer.offset_kernel.shape, scale=0.3)
        predicted = jk.reference.conv3d(x, predictor, padding="SAME")
        offset, mask = predicted[..., :12], 2 / (1 + np.exp(-predicted[..., 12:]))
        expected = jk.reference.deform_conv3d(x, offset, layer.kernel, mask=mask, padding="SAME")
        support.assert_close(nnx.jit(DeformConv.__call__)(layer, x), expected)

    @parameterized.parameters(
        ({"kernel_size": 3}, r"kernel_size=3 .* \(3, 3\)"),
        ({"strides": (1, 1, 1)}, "strides=.* must have 2 entries"),
        ({"padding": "CIRCULAR"}, "padding must be one of"),
        ({"feature_group_count": 4}, "feature_group_count=4 must divide out_features=6"),
        ({"offset_groups": 3}, "offset_groups=3 must divide in_features=4"),
        ({"in_features": 5}, r"inputs has shape \(1, 5, 5, 4\).* in_features=5"),
    )
    def test_errors(self, change, message):
        options = {"in_features": 4, "out_features": 6, "kernel_size": (3, 3)} | change
        with self.assertRaisesRegex(ValueError, message):
            DeformConv(**options, rngs=nnx.Rngs(0))(np.zeros((1, 5, 5, 4), "float32"))


class DeformableAttentionTest(LayerTest):
    @parameterized.parameters(3, 8)
    def test_starts_out_as_in_transformers(self, heads):
        layer = DeformableAttention(48, num_heads=heads, num_levels=2, rngs=nnx.Rngs(0))
        parameters = {name: p[...] for name, p in _by_name(nnx.state(layer)).items()}
        offsets = parameters.pop("sampling_offsets.bias")
        support.assert_close(offsets, _GOLDEN[f"initial_offsets/{heads}"])
        for name, array in parameters.items():
            glorot_bound = (3 / 48) ** 0.5 if name.endswith("proj.kernel") else 0
            self.assertBetween(abs(array).max(), 0.99 * glorot_bound, glorot_bound, name)

    def test_bfloat16_tells_apart_the_pixels_of_a_wide_level(self):
        options = {"num_heads": 1, "num_levels": 1, "num_points": 1, "dtype": jnp.bfloat16}
        layer = DeformableAttention(1, **options, rngs=nnx.Rngs(0))
        layer.value_proj.kernel[...] = layer.output_proj.kernel[...] = jnp.ones((1, 1))
        stripes = np.float32(np.arange(1024) % 2)[:, None]
        centres = np.float32([[[(pixel + 0.5) / 1024, 0.5]] for pixel in (1000, 1001)])
        # The only point starts one pixel to the right.
        y = layer(np.zeros((2, 1), "float32"), centres, stripes, [(1, 1024)])
        self.assertEqual(y.ravel().tolist(), [1, 0])

    def test_masked_pixels_may_hold_nan_and_levels_may_share_a_point(self):
        (arrays, static), layer = _inputs("points"), _layer("points")
        call = nnx.jit(lambda layer, arrays: layer(**arrays, **static))
        shared = arrays["reference_points"][:, :, :1]
        expected = call(layer, arrays | {"reference_points": shared.repeat(2, axis=2)})
        value = np.where(arrays["value_mask"][..., None], arrays["value"], np.nan)
        actual = call(layer, arrays | {"reference_points": shared, "value": value})
        support.assert_close(actual, expected)

    @parameterized.parameters(
        ({"spatial_shapes": [(23, 1)]}, "num_levels=2"),
        ({"spatial_shapes": [(5, 3), (2, 3)]}, r"value has shape .* must be \(2, 21, 12\)"),
        ({"query": np.zeros((2, 4, 8))}, r"query has shape .* \(..., Q, 12\)"),
        ({"reference_points": np.zeros((2, 4, 2))}, "for each query and level"),
        ({"reference_points": np.zeros((2, 4, 2, 3))}, "for each query and level"),
        ({"value_mask": np.zeros((2, 23))}, "value_mask has type float64"),
        ({"value_mask": np.ones(23, bool)}, r"value_mask has shape \(23,\)"),
    )
    def test_errors(self, change, message):
        arrays, static = _inputs("points")
        with self.assertRaisesRegex((ValueError, TypeError), message):
            _layer("points")(**arrays | static | change)

    def test_heads_must_divide_features(self):
        with self.assertRaisesRegex(ValueError, "num_heads=8 must divide features=12"):
            DeformableAttention(12, rngs=nnx.Rngs(0))


if __name__ == "__main__":
    absltest.main()
