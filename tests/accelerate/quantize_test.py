"""`quantize`, against the function that it was given, under plain `jax.jit`."""

import gc
import io
import itertools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable

import jaxkernels as jk
from jaxkernels import quantize
from jaxkernels._src.accelerate.quantize import nans, networks, rounding
from jaxkernels._src.graph import editing


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def kernel(seed, *shape):
    return normal(seed, *shape) * np.float32(np.prod(shape[:-1]) ** -0.5)


def conv(x, weight, **options):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=numbers, **options)


def dense(weight, x):
    return x @ weight


def distance(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def types(run, *args):
    """Of each layer, `int8` or `float: why`."""
    rows = (
        row
        for row in jk.explain(run, *args).rows
        if re.match("conv|dense|dot|mat|att", row.operation)
    )
    reasons = [(row, re.search("float: .*", row.note)) for row in rows]
    return [why[0] if why else "int8" for row, why in reasons if why or "int8" in row.dtype]


def checked(fun, *weights, shape, layers, bound=0.03, dtype=np.float32):
    """Quantizes, and checks `run.error` and that so many `layers` are in int8."""
    samples = normal(9, 4, *shape).astype(dtype)
    run = quantize(fun, *weights, samples=iter(samples), tolerance=None)
    exact = jax.jit(lambda x: fun(*weights, x))
    error = distance([*map(run, samples)], [*map(exact, samples)])
    assert 1e-4 < error < bound
    assert run.error == pytest.approx(error, rel=0.02 if dtype is np.float32 else 0.3)
    assert types(run, samples[0]).count("int8") == layers
    return run


def network(w, x):
    with jax.named_scope("stem"):
        x = jax.nn.relu((conv(x, w["stem"]) - w["mean"]) / w["deviation"])
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")
    # The same weight twice, on inputs of other ranges.
    x = jax.nn.relu(x + conv(20 * jax.nn.relu6(conv(x, w["block"])), w["block"]) / 20)
    large = jax.image.resize(x, (len(x), 2 * x.shape[1], 2 * x.shape[2], 16), "nearest")
    x = conv(jnp.concatenate([large, jax.nn.relu(conv(large, w["block"]))], -1), w["joint"])
    return conv(x, w["depthwise"], feature_group_count=16).mean((1, 2)) @ w["head"]


WEIGHTS = {
    "stem": kernel(0, 3, 3, 3, 16),
    # The first channel is dead.
    "mean": np.float32([100, *normal(1, 15) / 4]),
    "deviation": 1 + normal(2, 16) ** 2,
    "block": kernel(3, 3, 3, 16, 16),
    "joint": kernel(4, 1, 1, 32, 16),
    "depthwise": kernel(5, 3, 3, 1, 16),
    "head": kernel(6, 16, 10),
}
IMAGES = normal(7, 3, 12, 20, 3)


@pytest.fixture(scope="module")
def run():
    return checked(network, WEIGHTS, shape=(1, 16, 16, 3), layers=5)


def test_other_shapes(run):
    assert distance(run(IMAGES), jax.jit(network)(WEIGHTS, IMAGES)) < 0.03


def test_explain_gives_types_and_reasons(run):
    floats = [own for own in types(run, IMAGES) if own != "int8"]
    assert floats == ["float: it is depthwise", "float: it is too small to gain"]
    assert jk.explain(run, IMAGES).rows[0].scope == "stem"


def test_images_stay_narrow(run):
    text = jax.export.export(run)(IMAGES).mlir_module()
    assert text.count("stablehlo.round_nearest_even") == 6
    (joined,) = (line for line in text.splitlines() if "concatenate" in line and "x32x" in line)
    assert "xui8>" in joined


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_only_the_example_that_is_not_finite_gives_nan(run, bad):
    x = IMAGES.copy()
    x[1, 3, 4, 0] = bad
    assert np.isnan(run(x)[1]).all()
    np.testing.assert_array_equal(run(x)[::2], run(IMAGES)[::2])


def test_export_gives_the_same(run):
    assert distance(jax.export.export(run)(IMAGES).call(IMAGES), run(IMAGES)) < 1e-3


def test_export_for_any_batch():
    def model(x):
        x = lax.map(lambda image: conv(image[None], WEIGHTS["block"])[0], x)
        return x.reshape(x.shape[0], -1) @ kernel(0, 1024, 64)

    run, x = quantize(model, samples=[normal(0, 16, 8, 8, 16)]), normal(1, 3, 8, 8, 16)
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8, 8, 16"), np.float32)
    assert types(run, x) == ["int8", "int8"]
    assert distance(jax.export.export(run)(images).call(x), run(x)) < 1e-3


def test_derivatives_are_refused(run):
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.grad(lambda x: run(x).sum())(IMAGES)


def test_traced_weights_are_refused():
    x = normal(1, 32, 64)
    with pytest.raises(TypeError, match="call it outside `jit`"):
        jax.jit(lambda weight: quantize(dense, weight, samples=[x])(x))(kernel(0, 64, 64))


def test_examples_along_another_axis():
    weight, x = kernel(0, 64, 64), normal(1, 8, 4, 64)
    run = quantize(lambda x: jnp.tanh(x @ weight).sum(0).T, samples=[x])
    x[2, 1, 5] = np.nan
    assert (np.isnan(run(x)) == (np.arange(4) == 1)).all()


def _with_a_flipped_copy(x):
    y = conv(jnp.concatenate([x, x[:, :, ::-1]]), kernel(0, 3, 3, 16, 16))
    return y[: len(x)] + y[len(x) :, :, ::-1]


def _stacked(x):
    return jnp.stack([conv(x, kernel(i, 3, 3, 16, 16)) for i in range(len(x))]).swapaxes(0, 1)


@pytest.mark.parametrize(("model", "batch"), [(_with_a_flipped_copy, 16), (_stacked, 4)])
def test_examples_are_followed_where_sizes_coincide(model, batch):
    x = normal(1, batch, 16, 16, 16)
    run = quantize(model, samples=[x], tolerance=None)
    x[3, 1, 5] = np.nan
    assert ((np.arange(batch) == 3) == np.isnan(run(x)).reshape(batch, -1).T).all()


_MATRIX, _FILTER = kernel(0, 4, 4), kernel(1, 3, 3, 4, 4)


def _windows(x):
    def swapped(x):
        return x.reshape(-1, 2, 2, 2, 2, 4).swapaxes(2, 3)

    y = swapped(jnp.roll(x, (1, 1), (1, 2))).reshape(-1, 4, 4)
    scores = (y @ y.mT).reshape(-1, 4, 4, 4) + _MATRIX
    return swapped(jax.nn.softmax(scores).reshape(y.shape) @ y).reshape(x.shape)


def _cell(state, x):
    return (jax.nn.relu(state @ _MATRIX + x),) * 2


def _scanned(x):
    return lax.scan(_cell, jnp.zeros_like(x[0]), x)[1]


def _unrolled(x):
    return jnp.stack([*itertools.accumulate(x, lambda state, x: _cell(state, x)[0])])


def _over_time(recurrent):
    return lambda x: recurrent(x.swapaxes(0, 1)).swapaxes(0, 1)


_BATCHED = {
    "windows": _windows,
    "scan": _over_time(_scanned),
    "unrolled": _over_time(_unrolled),
    "map": lambda x: lax.map(jnp.tanh, x),
    "for": lambda x: jnp.stack([x[i] @ _MATRIX for i in range(4)]),
    "split": lambda x: jnp.concatenate([jnp.tanh(part) for part in jnp.split(x, 4)]),
    "update": lambda x: lax.fori_loop(0, 3, lambda i, y: y.at[:, i].set(y[:, i + 1]), x),
    "while": jax.vmap(lambda x: lax.while_loop(lambda y: y.max() > 1, jnp.tanh, x)),
    "cond": lambda x: lax.cond(x.max() > 0, jnp.tanh, jnp.sin, x),
    "gather": lambda x: x[:, np.arange(4), np.arange(4)],
    "sort": lambda x: jnp.take_along_axis(x, x.argsort(-1), -1).cumsum(1),
    "embed": lambda x: jnp.asarray(_MATRIX)[x.argmax(-1)],
    "resize": lambda x: jax.image.resize(jnp.pad(x, [(0, 0), (1, 1)] * 2), x.shape, "nearest"),
    "pool": lambda x: jk.avg_pool(x, (2, 2), stride=2),
    "filters": jax.vmap(lambda x: conv(x[None], _FILTER * x.mean())[0]),
    "tile": lambda x: jnp.tile(x, (2, 1, 1, 1)).reshape(2, *x.shape).mean(0),
}


def _where_nan(model):
    """For an input whose axes all have one size, and which is NaN at `[1, 2, 3, 0]`."""
    x = normal(0, 4, 4, 4, 4)
    x[1, 2, 3, 0] = np.nan
    jaxpr, constants = editing.trace(model, x)
    zeros = np.zeros(jaxpr.outvars[0].aval.shape, np.float32)
    return np.isnan(nans.restored(networks.of(jaxpr, constants), [x], [zeros])[0])


@pytest.mark.parametrize("name", _BATCHED)
def test_examples_are_followed(name):
    # With the batch last, no guess from the result's shape is right.
    found = _where_nan(lambda x: jnp.moveaxis(_BATCHED[name](x), 0, -1))
    assert (found == (np.arange(4) == 1)).all()


@pytest.mark.parametrize(
    "model",
    [
        lambda x: lax.map(jnp.tanh, x, batch_size=3),
        lambda x: x[np.arange(4), x[..., 0, 0].argmax(1)],
    ],
)
def test_a_batch_that_cannot_be_followed_stays_in_front(model):
    assert ((np.arange(4) == 1) == _where_nan(model).T).all()


@pytest.mark.parametrize("model", [_scanned, _unrolled])
def test_steps_in_time_are_no_examples(model):
    assert (_where_nan(model).swapaxes(1, -1) == (np.arange(4) == 2)).all()


def test_the_colours_of_one_image_are_no_examples():
    def model(x):
        colours = jnp.stack([x[i] - i for i in range(4)]).reshape(1, 4, 4, 16)
        return lax.conv(colours, _FILTER.T, (1, 1), "SAME")[0]

    assert _where_nan(model).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_large_example_in_a_half_type_is_finite(dtype):
    weight, x = kernel(0, 3, 3, 16, 16).astype(dtype), normal(1, 3, 32, 32, 16).astype(dtype)
    run = quantize(lambda x: conv(x, weight), samples=[x])
    x[0], x[1, 2, 3, 4] = 6e4, np.inf
    assert (np.isnan(run(x)).T == [False, True, False]).all()


def test_a_constant_that_is_joined_to_a_layers_input():
    token, weight = normal(0, 1, 64), kernel(1, 64, 64)
    checked(jax.jit(lambda x: jnp.concatenate([token, x]) @ weight), shape=(32, 64), layers=1)


def test_a_pad_that_joins_empty_arrays():
    def model(x):
        return conv(jnp.pad(x, [(0, 0), (0, 1), (1, 1), (0, 0)], "edge"), kernel(0, 3, 3, 16, 16))

    checked(model, shape=(2, 12, 12, 16), layers=1)


def test_a_function_that_is_accelerated_in_bfloat16():
    model = jk.accelerate(dense, precision="bfloat16")
    x = normal(1, 32, 64)
    assert types(quantize(model, kernel(0, 64, 64), samples=[x]), x) == ["int8"]


def test_a_weight_that_another_shape_uses_otherwise_never_gets_the_wrong_codes():
    weight = kernel(0, 64, 64) + kernel(0, 64, 64).T

    def model(x):
        if len(x) == 20:
            return lax.conv(x[..., None, None], weight[..., None, None], (1, 1), "VALID")
        return (100 * x @ weight if len(x) > 32 else 0) + x @ weight

    run = quantize(model, samples=[normal(1, 32, 64)])
    for x in normal(2, 20, 64), normal(2, 40, 64):
        assert distance(run(x), model(x)) < 0.03


def test_a_resize_is_no_layer():
    def model(x):
        y = conv(x, kernel(0, 3, 3, 32, 32)) * np.float32([100, *[1] * 31])
        return jax.image.resize(y, (4, 32, 32, 32), "bilinear")

    x = normal(1, 4, 16, 16, 32)
    assert distance(quantize(model, samples=[x])(x)[..., 1:], model(x)[..., 1:]) < 0.03


def test_a_residual_is_not_read_from_the_codes_of_its_pool():
    def model(x):
        y = conv(x, kernel(0, 3, 3, 32, 32))
        pooled = lax.reduce_window(y, -np.inf, lax.max, (1, 3, 3, 1), (1,) * 4, "SAME")
        return y + conv(pooled, kernel(1, 1, 1, 32, 32))

    checked(model, shape=(4, 16, 16, 32), layers=2)


def test_a_while_loop_under_vmap():
    def looped(weight, x):
        def step(state):
            return state[0] + 1, jnp.tanh(state[1] @ weight)

        return lax.while_loop(lambda state: state[0] < 3 + (x[0, 0] > 0), step, (0, x @ weight))[1]

    model, weight, x = jax.vmap(looped, (None, 0)), kernel(0, 64, 64), normal(1, 4, 64, 64)
    assert distance(quantize(model, weight, samples=[x])(x), model(weight, x)) < 0.05


def test_values_beyond_the_range_are_clipped():
    x = abs(normal(0, 32, 64))
    run = quantize(dense, np.eye(64, dtype=np.float32), samples=[x])
    assert (run(x + 1e6) >= 0.99 * x.max(0)).all()
    np.testing.assert_array_equal(run(x + 100), run(x + 1e6))


def test_few_samples_leave_room_for_larger_values():
    x, weight = np.maximum(normal(0, 32, 64), 0), kernel(1, 64, 64)
    assert distance(quantize(dense, weight, samples=[x])(3 * x), 3 * x @ weight) < 0.02


def test_normalised_pixels_lose_nothing():
    pixels = np.random.default_rng(0).integers(256, size=(1, 32, 32, 3))
    x = np.float32((pixels - [124, 116, 104]) / [58, 57, 59])
    weight = np.zeros((3, 3, 3, 3), np.float32)
    weight[0, 0] = np.eye(3)
    run = quantize(lambda x: conv(x, weight), samples=[x])
    np.testing.assert_allclose(run(x), conv(x, weight), atol=1e-5)


def test_rounding_errors_cancel_where_inputs_are_alike():
    weight, mixing = kernel(0, 256, 64), kernel(1, 4, 256)
    samples = normal(2, 4, 256, 4) @ mixing
    step = abs(weight).max(0) / 127
    plain = distance(samples @ (np.round(weight / step) * step), samples @ weight)
    covariance = np.float64(mixing.T @ mixing)
    codes = rounding.with_errors_passed_on((weight / step).T, covariance).T
    assert distance(samples @ (codes * step), samples @ weight) < plain / 4


def test_outliers_are_balanced_and_means_cost_nothing():
    scales = np.float32(10 ** np.linspace(-2, 2, 64))
    weight = kernel(0, 64, 64) / scales[:, None]
    shift = 30 * normal(1, 64)
    exact = shift * scales @ weight
    checked(lambda x: (x + shift) * scales @ weight - exact, shape=(32, 64), layers=1, bound=0.015)


def test_channels_first_with_our_own_operators():
    first, second = normal(0, 32, 8, 3, 3) / 8, normal(1, 32, 16, 2, 2) / 8

    def model(x):
        x = jk.conv2d(x, first, normal(2, 32), padding=1, data_format="channels_first")
        x = jk.max_pool(jk.relu(x), (2, 2), stride=2, data_format="channels_first")
        x = jnp.pad(x - 1, [(0, 0), (0, 0), (1, 1), (1, 1)])
        options = {"lhs_dilation": (2, 2), "feature_group_count": 2}
        return lax.conv_general_dilated(x, second, (1, 1), [(1, 1)] * 2, **options)

    checked(model, shape=(1, 8, 12, 12), layers=2)


def test_bfloat16():
    weights = [jnp.asarray(kernel(seed, 64, 64), jnp.bfloat16) for seed in range(2)]
    x = jnp.ones((32, 64), jnp.bfloat16)
    run = checked(
        lambda a, b, x: jax.nn.relu(x @ a) @ b, *weights, shape=x.shape, layers=2, dtype=x.dtype
    )
    assert run(x).dtype == jnp.bfloat16


def test_a_stack_of_layers_under_scan():
    def model(weights, x):
        return lax.scan(lambda x, w: (8 * jax.nn.relu(x @ w), x[0]), x, weights, reverse=True)[0]

    checked(model, normal(0, 3, 64, 64), shape=(256, 64), layers=3)


def test_loops_and_conditionals():
    def model(weight, xs):
        h, _ = lax.scan(lambda h, x: (jnp.tanh(h @ weight + x), None), xs[0], xs)
        h = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] @ weight), (0, h))[1]
        return lax.cond(xs.max() > 0, lambda: h @ weight, lambda: h @ weight.T)

    run = checked(model, kernel(0, 64, 64), shape=(3, 32, 64), layers=3)
    assert "float: the samples did not reach it" in types(run, normal(0, 5, 32, 64))


def test_flax_attention():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.MultiHeadAttention(4, 64, decode=False, rngs=nnx.Rngs(0))
    run = checked(model, shape=(2, 16, 64), layers=4)
    assert "float: neither operand is a weight" in types(run, normal(0, 2, 16, 64))


def test_equinox_without_a_batch_axis():
    eqx = pytest.importorskip("equinox")
    key = jax.random.key(0)
    parts = eqx.nn.Conv2d(3, 16, 3, key=key), eqx.nn.Conv2d(16, 16, 3, padding=2, key=key)
    model = eqx.nn.Sequential([parts[0], eqx.nn.Lambda(jax.nn.relu), parts[1]])
    run = checked(model, shape=(3, 16, 16), layers=2)
    assert np.isnan(run(jnp.zeros((3, 16, 16)).at[1, 2, 3].set(np.nan))).all()


def test_keras():
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    parts = keras.layers.Conv2D(16, 3), keras.layers.BatchNormalization(), keras.layers.ReLU()
    model = keras.Sequential([keras.Input((16, 16, 3)), *parts, keras.layers.Dense(32)])
    checked(model, shape=(1, 16, 16, 3), layers=2)


def test_the_layer_that_hurts_most_stays_exact():
    a, b, c = (kernel(seed, 64, 64) for seed in range(3))

    def model(x, scale):
        # A few large rows leave the others no codes, whichever way the channels are scaled.
        with jax.named_scope("first"):
            x = x @ a
        with jax.named_scope("fragile"):
            x = (x * scale) @ b / scale
        return {"logits": x @ c, "class": x.argmax(1)}

    scale = np.float32([100, *[1] * 31])[:, None]
    samples = [(x, scale) for x in normal(3, 5, 32, 64)]
    run = quantize(model, samples=samples)
    got, want = ([f(*sample)["logits"] for sample in samples] for f in (run, jax.jit(model)))
    assert run.error == pytest.approx(distance(got, want), rel=0.02)
    assert run.error < 0.05
    assert [own.split()[0] for own in types(run, *samples[0])] == ["int8", "float:", "int8"]


@pytest.mark.parametrize(
    ("rows", "tolerance", "why"), [(32, 1e-4, "within a tolerance"), (1, None, "gain speed")]
)
def test_a_warning_if_no_layer_is_left(rows, tolerance, why):
    with pytest.warns(UserWarning, match=why):
        run = quantize(dense, kernel(0, 64, 64), samples=[normal(1, rows, 64)], tolerance=tolerance)
    assert run.error < 1e-5


def test_an_executable_is_a_quarter_of_the_size():
    weight, x = kernel(0, 1024, 1024), normal(1, 8, 1024)
    run = quantize(dense, weight, samples=[x])
    exact = jk.prepare(dense, weight)
    sizes = [len(serialize_executable.serialize(f.lower(x).compile())[0]) for f in (run, exact)]
    assert sizes[0] < 0.3 * sizes[1]
    assert len(jax.export.export(run)(x).serialize()) < 0.3 * weight.nbytes


def test_samples_are_not_held_and_progress_shows_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def samples():
        for seed in range(12):
            yield jnp.asarray(normal(seed, 37, 64))
        gc.collect()
        assert sum(array.shape == (37, 64) for array in jax.live_arrays()) < 6

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    quantize(dense, kernel(0, 64, 64), samples=samples())
    assert "quantize: observing" in terminal.getvalue()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"samples": []}, ValueError, "samples is empty"),
        ({"samples": None}, TypeError, "must be an iterable"),
        ({"samples": [np.float32([[np.inf]])]}, ValueError, "sample 0 holds a NaN or an infinity"),
        ({"samples": [], "tolerance": -1}, ValueError, "at least 0"),
        ({"samples": [], "tolerance": "low"}, TypeError, "a number or None"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        quantize(dense, kernel(0, 1, 1), **options)
