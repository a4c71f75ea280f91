"""The tests that every form and every backend of `deform_conv2d` must pass."""

import functools

import forms
import jax
import jax.numpy as jnp
import numpy as np
import support

import jaxkernels as jk

_SIZE = (6, 7)
_KERNELS_AND_OPTIONS = [
    ((3, 3), {"padding": 1}),
    ((1, 1), {}),
    ((2, 3), {"stride": (2, 1), "padding": ((0, 2), (1, 0))}),
    ((3, 2), {"dilation": (1, 2), "padding": "SAME_LOWER"}),
    ((2, 2), {"stride": (1, 2), "padding": ((-1, 1), (2, -2))}),
    (None, {}),  # As large as the image.
]
# Input channels, output channels, weight groups and offset groups.
_CHANNELS = [(4, 3, 1, 1), (6, 4, 2, 3), (6, 3, 3, 2), (4, 8, 4, 4), (1, 1, 1, 1), (8, 5, 1, 2)]


def inputs(
    kernel=(3, 3),
    options=None,
    channels=_CHANNELS[0],
    *,
    size=_SIZE,
    batch=2,
    dtype="float32",
    field_dtype=None,
    data_format="channels_last",
):
    """Every array of one call. Offsets are never whole, where the derivative jumps."""
    in_channels, out_channels, groups, offset_groups = channels
    field_dtype = field_dtype or dtype
    x = support.random((batch, *size, in_channels), dtype)
    outs = jk.reference.max_pool(x, kernel, **{"stride": 1} | (options or {})).shape[1:3]
    field = (batch, *outs, offset_groups * kernel[0] * kernel[1])
    eighths = np.floor(support.random((*field[:-1], 2 * field[-1]), seed=1, scale=16))
    weight = support.random((*kernel, in_channels // groups, out_channels), dtype, seed=2)
    return {
        "x": support.image_in(data_format, x),
        "offset": support.image_in(data_format, ((eighths + 0.5) / 8).astype(field_dtype)),
        "weight": support.weight_in(data_format, weight),
        "bias": support.random((out_channels,), field_dtype, seed=3),
        "mask": support.image_in(data_format, support.random(field, field_dtype, seed=4)),
    }


@functools.partial(jax.jit, static_argnums=0)
def _sample(implementation, arrays):
    convolve = functools.partial(
        jk.deform_conv2d, precision="highest", implementation=implementation
    )
    y, pull = jax.vjp(lambda arrays: convolve(**arrays), arrays)
    return y, pull(jnp.ones_like(y))[0]


class Suite(support.TestCase):
    """Subclasses set `implementation`, or the `form` of the XLA one."""

    implementation = None
    form = "automatic"
    has_float64 = True
    size = _SIZE
    largest_batch = 2

    def setUp(self):
        super().setUp()
        self.enter_context(forms.use(self.form))

    def convolve(self, *args, **kwargs):
        return jk.deform_conv2d(
            *args, **kwargs, precision="highest", implementation=self.implementation
        )

    def check(self, arrays, *, gradients=True, **options):
        self.assert_matches(
            functools.partial(self.convolve, **options),
            functools.partial(jk.reference.deform_conv2d, **options),
            arrays,
            gradients=gradients,
        )

    def sample(self, values, dy, dx, dtype="float32"):
        """Each pixel of a row sampled at its offset, with the gradients of the samples' sum."""
        x = support.row(values, dtype, rank=2)
        offset = np.zeros((1, 1, len(values), 2), x.dtype)
        offset[..., 0], offset[..., 1] = dy, dx
        arrays = {"x": x, "offset": offset, "weight": np.ones((1, 1, 1, 1), x.dtype)}
        y, gradients = jax.device_get(_sample(self.implementation, arrays))
        support.assert_close(y, jk.reference.deform_conv2d(**arrays))
        return y.ravel(), {name: gradient.squeeze() for name, gradient in gradients.items()}

    @support.sampled(
        6,
        geometry=_KERNELS_AND_OPTIONS,
        channels=_CHANNELS,
        dtypes=[
            *((dtype, dtype) for dtype in support.FLOAT_TYPES),
            ("bfloat16", "float32"),
            ("float32", "float16"),
        ],
        data_format=support.DATA_FORMATS,
        omitted=[(), ("mask",), ("bias",), ("bias", "mask")],
        activation=[None, "relu", "relu6", "leaky_relu"],
        batch=[1, 2],
    )
    def test_values_and_gradients(
        self, geometry, channels, dtypes, data_format, omitted, activation, batch
    ):
        if not self.has_float64:
            dtypes = [dtype.replace("float64", "float32") for dtype in dtypes]
        self.enable(*dtypes)
        arrays = inputs(
            geometry[0] or self.size,
            geometry[1],
            channels,
            size=self.size,
            batch=min(batch, self.largest_batch),
            dtype=dtypes[0],
            field_dtype=dtypes[1],
            data_format=data_format,
        )
        self.check(
            {name: array for name, array in arrays.items() if name not in omitted},
            **geometry[1],
            groups=channels[2],
            activation=activation,
            negative_slope=0.25,
            data_format=data_format,
        )

    def test_samples_on_and_around_the_edges(self):
        # The derivative at a whole coordinate is the difference to the right.
        places = np.array([-1.5, -1, -0.5, 0, 1, 2, 2.5, 3, 3.5]).reshape(3, 3)
        values = np.array([0, 0, 5, 10, 20, 40, 20, 0, 0]).reshape(3, 3)
        slopes = np.array([0, 10, 10, 10, 20, -40, -40, 0, 0]).reshape(3, 3)
        for place, value, slope in zip(places, values, slopes, strict=True):
            y, gradients = self.sample([10, 20, 40], 0, place - np.arange(3))
            support.assert_close(y, value)
            support.assert_close(gradients["offset"][:, 1], slope)
            support.assert_close(gradients["offset"][:, 0], -value)

    def test_wild_offsets_read_no_pixel_and_get_no_gradient(self):
        for wild in (np.nan, np.inf, -np.inf, 1e10, -1e10, 2.0**32, 2.0**31, -(2.0**31), 2.0**29):
            for dy, dx in (([0, wild, 0], 0), (0, [0, wild, 0])):
                y, gradients = self.sample([10, 20, 40], dy, dx)
                sampled = np.nan if np.isnan(wild) else 0
                support.assert_close(y, [10, sampled, 40], what=f"offset {wild}")
                support.assert_close(gradients["offset"][1], [0, 0], what=f"offset {wild}")
                support.assert_close(gradients["x"], [1, 0, 1], what=f"offset {wild}")
                support.assert_close(gradients["weight"], 50 + sampled, what=f"offset {wild}")

    def test_a_nan_offset_reaches_only_the_outputs_that_use_it(self):
        arrays = inputs((2, 2), channels=(4, 6, 2, 2), size=self.size, batch=self.largest_batch)
        arrays["offset"][0, 0, 0, 1] = arrays["offset"][-1, -1, -1, -2] = np.nan
        expected = jk.reference.deform_conv2d(**arrays, groups=2, activation="relu")
        uses = np.zeros(expected.shape, bool)
        uses[0, 0, 0, :3] = uses[-1, -1, -1, 3:] = True
        np.testing.assert_array_equal(np.isnan(expected), uses)
        support.assert_close(self.convolve(**arrays, groups=2, activation="relu"), expected)

    def test_a_non_finite_pixel_reaches_only_samples_beside_it(self):
        for value in (np.nan, np.inf):
            y, _ = self.sample([value, 20, 40], 0, [0.5, 0.5, -50])
            support.assert_close(y, [value, 30, 0])

    def test_a_float16_offset_counts_far_from_the_origin(self):
        values = np.zeros(1052)
        values[1051] = 1000
        y, _ = self.sample(values, 0, 0.4, "float16")
        support.assert_close(y[1050], 1000 * float(np.float16(0.4)))

    def test_an_empty_batch(self):
        self.check(inputs(batch=0))

    def test_an_image_of_one_pixel(self):
        arrays = inputs((3, 3), {"padding": 2}, size=(1, 1))
        self.check(arrays, padding=2, gradients=False)

    def test_forward_mode(self):
        arrays = inputs((2, 2), size=self.size)
        tangents = {name: support.random(a.shape, seed=5) for name, a in arrays.items()}
        jvp = jax.jit(functools.partial(jax.jvp, lambda arrays: self.convolve(**arrays)))
        expected = support.directional_derivative(jk.reference.deform_conv2d, arrays, tangents)
        support.assert_close(jvp([arrays], [tangents])[1], expected)
