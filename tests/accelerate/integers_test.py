"""Layers of bytes give the bits that `lax` gives, with every instruction that can sum them."""

import dataclasses
import functools

import forms
import jax
import jax.numpy as jnp
import native_support
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk

_TARGETS = {
    "vnni": forms.TARGETS[16],
    "avx512": dataclasses.replace(forms.TARGETS[16], extensions=frozenset({"avx512bw"})),
    "avxvnni": dataclasses.replace(forms.TARGETS[8], extensions=frozenset({"avxvnni", "avx2"})),
    "avx2": forms.TARGETS[8],
    "sdot": forms.TARGETS[4],
    "none": dataclasses.replace(forms.TARGETS[4], extensions=frozenset()),
}
_TYPES = ("int8", "int8"), ("uint8", "int8"), ("uint8", "uint8"), ("int8", "uint8")
# The shapes of an image and a weight, and options.
_LAYERS = (
    ((2, 9, 11, 64), (3, 3, 64, 70), {}),
    ((1, 17, 15, 3), (7, 7, 3, 32), {"window_strides": (2, 2)}),
    ((1, 4, 5, 150), (3, 3, 150, 77), {}),
    ((2, 9, 11, 45), (1, 1, 45, 100), {}),
    ((2, 9, 11, 2050), (1, 1, 2050, 3), {}),
    ((2, 9, 19, 21), (5, 5, 1, 21), {"feature_group_count": 21}),
    ((2, 19, 21, 2), (3, 3, 1, 2), {"feature_group_count": 2}),
    ((2, 9, 11, 32), (3, 3, 4, 32), {"feature_group_count": 8}),
    ((2, 9, 11, 66), (3, 3, 33, 34), {"feature_group_count": 2}),
    ((2, 5, 6, 20), (4, 4, 20, 24), {"lhs_dilation": (2, 2)}),
    ((2, 70, 18), (5, 18, 24), {}),
    ((1, 5, 6, 7, 12), (3, 3, 3, 12, 20), {}),
)


def _widened(x, weight):
    """`lax` takes no two different types."""
    return (x, weight) if x.dtype == weight.dtype else (x.astype("int16"), weight.astype("int16"))


def _conv(weight, x, **options):
    axes = "DHW"[5 - x.ndim :]
    return lax.conv_general_dilated(
        *_widened(x, weight),
        padding=[(size // 2,) * 2 for size in weight.shape[:-2]],
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        preferred_element_type=np.int32,
        **{"window_strides": [1] * len(axes)} | options,
    )


def _extremes(shape, dtype):
    """Random bytes, and then all of them at either end of their range."""
    limits = np.iinfo(dtype)
    ends = (np.full(shape, end, dtype) for end in (limits.min, limits.max))
    return [support.random(shape, dtype), *ends]


class IntegersTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()

    def check(self, function, weight, x, is_prepared):
        fast, plain = jax.jit(jk.accelerate(function)), jax.jit(function)
        self.assertNotRegex(
            fast.lower(weight[0], x[0]).as_text(), "stablehlo.(convolution|dot_general)"
        )
        for own in weight[:2] if is_prepared else weight:
            run = jk.prepare(function, own) if is_prepared else functools.partial(fast, own)
            for image in x:
                np.testing.assert_array_equal(run(image), plain(own, image), strict=True)

    @support.sampled(24, layer=_LAYERS, target=[*_TARGETS], types=_TYPES, is_prepared=(True, False))
    def test_convolutions(self, layer, target, types, is_prepared):
        x, weight, options = layer
        with forms.planned_for(_TARGETS[target]):
            function = functools.partial(_conv, **options)
            self.check(function, _extremes(weight, types[1]), _extremes(x, types[0]), is_prepared)

    @support.sampled(
        12,
        product=(
            ("mk,kn->mn", (37, 1101), (1101, 70)),
            ("btc,hdc->bthd", (2, 19, 64), (3, 16, 64)),
            ("bkm,bkn->bmn", (2, 50, 21), (2, 50, 33)),
        ),
        target=[*_TARGETS],
        types=_TYPES,
        is_prepared=(True, False),
    )
    def test_matrix_products(self, product, target, types, is_prepared):
        formula, x, weight = product

        def function(weight, x):
            return jnp.einsum(formula, *_widened(x, weight), preferred_element_type=np.int32)

        with forms.planned_for(_TARGETS[target]):
            self.check(function, _extremes(weight, types[1]), _extremes(x, types[0]), is_prepared)

    @parameterized.product(
        narrow=(
            lambda x: jnp.clip(jnp.round(x), 0, 255),
            lambda x: jnp.clip(jnp.round(x), -7.5, 100.5),
            lambda x: jnp.round(jnp.clip(x, 2.5, 99.5)),
            lambda x: jnp.minimum(jnp.maximum(jnp.round(x), 9), -3),
            lambda x: jnp.maximum(x, -20.7),
        ),
        dtype=("int8", "uint8", "int16"),
    )
    def test_rounding_and_saturation(self, narrow, dtype):
        def model(x, term):
            return narrow(x @ jnp.ones((64, 64)) + term).astype(dtype)

        ends = np.nan, np.inf, -np.inf, 3e9, -3e9, -0.0, 32767.5
        term = np.resize(np.float32([*ends, *np.arange(-600, 600) / 2]), (256, 64))
        x = np.zeros_like(term)
        self.assertIn("convert_element_type", jk.explain(model, x, term).rows[0].note)
        np.testing.assert_array_equal(jk.accelerate(model)(x, term), jax.jit(model)(x, term))

    @parameterized.parameters(16, 8, 4)
    def test_images_stay_bytes_between_layers(self, lanes):
        def requantized(y, dtype):
            limits = np.iinfo(dtype)
            return jnp.clip(jnp.round(y), limits.min, limits.max).astype(dtype)

        # Powers of two, so that no rounding depends on whether a product is fused with a sum.
        def block(weights, x):
            y = requantized(jax.nn.relu(_conv(weights[0], x).astype("f4") * 2.0**-7 + 3), "uint8")
            y = _conv(weights[1], y, feature_group_count=48).astype("f4") * 2.0**-9
            y = _conv(weights[2], requantized(y, "int8")).astype("f4") * 2.0**-9
            return requantized(y + x.astype("f4") * 0.5, "int8")

        shapes = (1, 1, 18, 48), (3, 3, 1, 48), (1, 1, 48, 18)
        weights, x = (
            [support.random(s, "int8") for s in shapes],
            support.random((3, 19, 17, 18), "int8"),
        )
        with forms.whole_networks(lanes):
            self.assertEqual(
                native_support.kernels_of(jk.accelerate(block), weights, x), ["separable bands"]
            )
            np.testing.assert_array_equal(jk.prepare(block, weights)(x), jax.jit(block)(weights, x))


if __name__ == "__main__":
    absltest.main()
