"""Attention, matrix products and norms, against plain JAX."""

import functools
import re

import forms
import jax
import jax.numpy as jnp
import leaves
import native_support
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk


def _by_hand(q, k, v, change=lambda scores: scores, after=lambda weights: weights):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k)
    return jnp.einsum("bhqk,bkhd->bqhd", after(jax.nn.softmax(change(scores))), v)


def _heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return (jax.nn.softmax(q @ k.swapaxes(2, 3) / 4) @ v).swapaxes(1, 2)


def _keys_first(q, k, v):
    weights = jax.nn.softmax(jnp.einsum("bkhd,bqhd->bhkq", k, q) / 4, axis=2)
    return jnp.einsum("bkhd,bhkq->bqhd", v, weights)


def _dropout(weights):
    kept = jax.random.bernoulli(jax.random.key(0), 0.8, weights.shape)
    return jnp.where(kept, weights / 0.8, 0)


def _causal(scores):
    return jnp.where(jnp.tri(*scores.shape[2:], dtype=bool)[None, None], scores, -jnp.inf)


_SPELLINGS = {
    "einsum": _by_hand,
    "heads first": _heads_first,
    "keys first": _keys_first,
    "jax.nn": jax.nn.dot_product_attention,
    "a window": functools.partial(
        jax.nn.dot_product_attention, is_causal=True, local_window_size=(90, 0)
    ),
    "shared keys": lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1]),
    "repeated keys": lambda q, *kv: _by_hand(q, *(x[:, :, :1].repeat(q.shape[2], 2) for x in kv)),
    "causal": functools.partial(_by_hand, change=_causal),
    "a cap": functools.partial(_by_hand, change=lambda scores: 2 * jnp.tanh(scores / 2)),
    "dropout": functools.partial(_by_hand, after=_dropout),
}


def _with_gradients(function):
    def run(*args):
        y, pull = jax.vjp(function, *args)
        return y, pull(jax.tree.map(lambda y: support.random(y.shape, y.dtype, seed=9), y))

    return run


def _arrays(batch, queries, keys, heads, size, dtype="float32"):
    lengths = queries, keys, keys
    return [support.random((batch, n, heads, size), dtype, seed=i) for i, n in enumerate(lengths)]


def _temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


class _Test(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()
        self.enter_context(jax.numpy_dtype_promotion("standard"))
        self.enter_context(jax.numpy_rank_promotion("allow"))

    def kernels(self, function, *args):
        """Checks the accelerated function, which must leave no product to XLA."""
        lowered = jax.jit(jk.accelerate(function)).lower(*args)
        self.assertNotIn("hlo.dot_general", lowered.as_text())
        leaves.assert_same(lowered.compile()(*args), jax.jit(function), *args)
        return [name.split()[0] for name in native_support.kernels(lowered)]


class AttentionTest(_Test):
    @support.sampled(
        20,
        spelling=[*_SPELLINGS],
        sizes=(
            (2, 49, 49, 3, 32),
            (1, 197, 197, 2, 64),
            (1, 130, 17, 4, 5),
            (3, 9, 333, 2, 40),
            (1, 600, 530, 2, 16),
        ),
        dtype=("float32", "float32", "bfloat16"),
        lanes=(16, 8, 4),
    )
    def test_one_kernel_forward_and_one_backward(self, spelling, sizes, dtype, lanes):
        with forms.whole_networks(lanes):
            names = self.kernels(_with_gradients(_SPELLINGS[spelling]), *_arrays(*sizes, dtype))
        self.assertBetween(names.count("attention"), 1, 2)

    def test_a_learned_bias_and_probabilities_that_are_returned(self):
        def model(q, k, v, bias):
            weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4 + bias)
            return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights.mean(1)

        self.kernels(
            _with_gradients(model), *_arrays(8, 49, 49, 3, 16), support.random((3, 49, 49))
        )

    @parameterized.parameters(
        (14, 14, 16, "float32"), (5, 19, 8, "bfloat16"), (30, 3, 4, "float32")
    )
    def test_a_bias_for_each_row_and_column_of_the_keys(self, height, width, lanes, dtype):
        """As in Segment Anything."""

        def model(q, k, v, down, across):
            def biased(scores):
                square = scores.reshape(*scores.shape[:3], height, width)
                return (square + down[..., None] + across[..., None, :]).reshape(scores.shape)

            return _by_hand(q, k, v, biased)

        biases = [support.random((2, 3, 70, n), dtype, seed=n) for n in (height, width)]
        arrays = *_arrays(2, 70, height * width, 3, 16, dtype), *biases
        with forms.whole_networks(lanes):
            self.assertEqual(self.kernels(model, *arrays).count("attention"), 1)
            plain = jax.jit(_with_gradients(model))
            leaves.assert_same(jax.jit(jk.accelerate(plain))(*arrays), plain, *arrays)

    @parameterized.parameters(("bfloat16", "float32"), ("float32", "bfloat16"))
    def test_probabilities_that_meet_values_of_two_types(self, *dtypes):
        def model(q, k, *values):
            weights = jax.nn.softmax(q @ k.mT)
            return [weights @ v for v in values]

        arrays = [support.random(shape, "bfloat16") for shape in (_Q, _K)]
        arrays += [support.random(_K, dtype, seed=1) for dtype in dtypes]
        with forms.whole_networks(16):
            self.assertEqual(self.kernels(model, *arrays), ["attention"])

    @parameterized.parameters(-np.inf, -1e9)
    def test_masked_keys_have_no_influence(self, low):
        mask = support.random((2, 1, 70, 90)) > 0
        mask[..., 80:], mask[0, 0, 5] = False, False
        function = functools.partial(_by_hand, change=lambda scores: jnp.where(mask, scores, low))
        q, k, v = _arrays(2, 70, 90, 2, 16)
        self.assertEqual(self.kernels(function, q, k, v)[-1], "attention")
        before = jk.accelerate(function)(q, k, v)
        self.assertEqual(np.isnan(before[0, 5]).all(), np.isinf(low))
        k[:, 80:], v[:, 80:] = np.nan, 1e30
        np.testing.assert_array_equal(jk.accelerate(function)(q, k, v)[1], before[1])

    @parameterized.product(is_causal=(False, True), is_inside=(True, False))
    def test_memory_is_linear_in_the_tokens(self, is_causal, is_inside):
        def loss(q, k, v):
            return jnp.square(jax.nn.dot_product_attention(q, k, v, is_causal=is_causal)).sum()

        gradient = functools.partial(jax.grad, argnums=(0, 1, 2))
        fast = jk.accelerate(gradient(loss)) if is_inside else gradient(jk.accelerate(loss))
        with forms.native(8):
            self.assertLess(_temporary_bytes(fast, *_arrays(1, 4096, 4096, 4, 64)), 64 << 20)

    @parameterized.parameters(0, 1)
    def test_a_product_that_is_only_reduced_is_never_stored(self, axis):
        def nearest(a, b):
            return (a @ b.T).max(axis)

        a, b = support.random((6000, 3)), support.random((5000, 3))
        with forms.native(8):
            self.assertLess(_temporary_bytes(jk.accelerate(nearest), a, b), 4 << 20)
            self.kernels(nearest, a[:700], b[:300])


class ProductTest(_Test):
    @support.sampled(
        18,
        product=(
            ("btc,chd->bthd", (2, 37, 50), (50, 3, 24)),
            ("bthd,hdc->btc", (2, 37, 3, 24), (3, 24, 50)),
            ("bhtd,hdc->btc", (2, 3, 37, 24), (3, 24, 50)),
            ("btc,hcd->bhtd", (2, 37, 50), (3, 50, 24)),
            ("mk,nk->mn", (300, 901), (203, 901)),
            ("km,kn->mn", (2500, 40), (2500, 70)),
            ("oc,bct->bot", (70, 33), (2, 33, 60)),
            ("btc,tu->buc", (2, 49, 40), (49, 30)),
            ("bmk,bkn->bmn", (3, 31, 600), (3, 600, 45)),
        ),
        dtype=("float32", "bfloat16", "float16"),
        lanes=(16, 8, 4),
    )
    def test_any_strides(self, product, dtype, lanes):
        formula, *shapes = product
        x, weight = (support.random(shape, dtype, scale=0.3) for shape in shapes)
        function = functools.partial(jnp.einsum, formula)
        with forms.whole_networks(lanes):
            self.kernels(_with_gradients(function), x, weight)
            run = jk.prepare(lambda weight, x: function(x, weight), weight)
            leaves.assert_same(run(x), jax.jit(function), x, weight)

    def test_windows_and_heads_move_no_array(self):
        def block(x, weights, back):
            windows = x.reshape(2, 2, 7, 2, 7, 32).swapaxes(2, 3).reshape(8, 49, 32)
            q, k, v = (jnp.einsum("btc,chd->bthd", windows, weight) for weight in weights)
            y = jnp.einsum("bthd,hdc->btc", _by_hand(q, k, v), back)
            return y.sum()

        arrays = (
            support.random((2, 14, 14, 32)),
            [support.random((32, 2, 16), seed=i) for i in range(3)],
            support.random((2, 16, 32)),
        )
        self.assertEqual(self.kernels(block, *arrays)[:5], ["dense"] * 3 + ["attention", "dense"])
        self.assertNotIn("transpose", jax.jit(jk.accelerate(block)).lower(*arrays).as_text())

    @parameterized.product(
        before=(
            lambda x, y: jax.nn.relu((x - 0.5) * y[0, 0, 0]),
            lambda x, y: x * jax.nn.sigmoid(y[:, :1, :1]),
            lambda x, y: (
                jnp.concatenate([x[..., :7], jnp.concatenate([y, x], -1)[..., :26]], -1) * 2
            ),
            lambda x, y: jax.nn.standardize(x) * y[0, 0, 0],
        ),
        dtype=("float32", "bfloat16"),
    )
    def test_work_before_a_layer_runs_as_its_input_is_staged(self, before, dtype):
        def layer(x, y, weight):
            return lax.conv_general_dilated(
                before(x, y), weight, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )

        x, y = (support.random((2, 40, 41, 33), dtype, seed=i) for i in (1, 2))
        with forms.native(16):
            self.assertEqual(
                self.kernels(layer, x, y, support.random((1, 1, 33, 24), dtype)), ["conv"]
            )

    @parameterized.parameters(jax.nn.softmax, lambda x: jnp.hstack([x[:, 32:], x[:, :32]]) * 2)
    def test_a_layer_whose_rows_straddle_those_of_the_work_before_it(self, before):
        def layer(x, weight):
            return before(x).reshape(-1, 128)[:, 3:67] @ weight

        self.kernels(layer, support.random((4000, 64)), support.random((64, 64)))

    @parameterized.parameters(33_000, 34_000)
    def test_a_float_sum_of_bytes_does_not_wrap_around(self, depth):
        def layers(x):
            images, wide = x.reshape(16, -1, 10), {"preferred_element_type": np.float32}
            return jnp.dot(x, x.T, **wide), lax.conv(images, images, [1], "VALID", **wide)

        for y in jk.accelerate(layers)(np.full((16, depth), 255, np.uint8)):
            np.testing.assert_allclose(y, depth * 255.0**2, 1e-3)


class NormTest(_Test):
    @parameterized.product(
        function=(
            lambda x: jax.nn.standardize(x, algorithm="stable"),
            lambda x: x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6),
            jax.nn.softmax,
            jax.nn.log_softmax,
        ),
        shape=((3, 70, 100), (9, 5003)),
    )
    def test_a_row_and_its_statistics_are_one_sweep(self, function, shape):
        x = support.random(shape) + 30
        self.assertEqual(self.kernels(function, x), ["sweep"])
        # The backward pass may sum its cotangent by itself.
        self.assertBetween(len(self.kernels(_with_gradients(function), x)), 1, 3)

    @parameterized.product(groups=(1, 8, 32), channels_first=(False, True))
    def test_group_norm_beside_a_large_mean(self, groups, channels_first):
        shape, axes = (
            ((2, groups, -1, 40, 40), (2, 3, 4))
            if channels_first
            else ((2, 40, 40, groups, -1), (1, 2, 4))
        )

        def norm(x):
            return jax.nn.standardize(x.reshape(shape), axes, algorithm="stable").reshape(x.shape)

        x = support.random((2, 64, 40, 40) if channels_first else (2, 40, 40, 64)) + 100
        self.kernels(_with_gradients(norm), x)
        text = jax.jit(jk.accelerate(_with_gradients(norm))).lower(x).as_text()
        self.assertEmpty(re.findall(r"hlo\.(?:reduce|multiply|subtract)\b.*40x40", text))
        exact = support.widen(x).reshape(shape)
        exact = (exact - exact.mean(axes, keepdims=True)) / np.sqrt(
            exact.var(axes, keepdims=True) + 1e-5
        )
        np.testing.assert_allclose(jk.accelerate(norm)(x), exact.reshape(x.shape), atol=3e-5)

    @parameterized.parameters(1, -1)
    def test_two_concatenations_that_share_a_part(self, order):
        def model(shared, a, b):
            first, second = (jnp.concatenate([jnp.tanh(shared), x][::order], 1) for x in (a, b))
            return first - second.max(1, keepdims=True)

        arrays = [support.random((40, n), seed=i) for i, n in enumerate((24, 40, 40))]
        with forms.whole_networks(8):
            self.assertEqual(self.kernels(model, *arrays), ["sweep"])

    @parameterized.parameters(lambda x: x.reshape(-1, 128)[:, 3:67], lambda x: x.ravel()[3:643])
    def test_rows_that_straddle_those_of_a_concatenation(self, cut):
        def model(a, b):
            return jax.nn.softmax(cut(jnp.hstack([a, b])).reshape(-1, 64))

        with forms.whole_networks(8):
            self.kernels(model, support.random((40, 24)), support.random((40, 40)))


def _newton_schulz(x):
    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True)
    for _ in range(2):
        a = x @ x.mT
        x = 3.4445 * x + (-4.775 * a + 2.0315 * a @ a) @ x
    return x


def _masked_by_select(q, k, mask):
    mask = jnp.broadcast_to(mask[:, None] > 0, (len(q), q.shape[1], k.shape[1]))
    bias = lax.select(mask, jnp.zeros(mask.shape), jnp.full(mask.shape, -1e9))
    return jax.nn.softmax(q @ k.mT + bias) @ k


_Q, _K = (3, 101, 16), (3, 67, 16)
# Operands that repeat along an axis, and scores that are used in other ways than by attention.
_ODD_PROGRAMS = {
    "masked loss": (lambda x, w, m: jnp.where(m > 0, x @ w, 0).sum(), (64, 64), (64, 64), (64, 1)),
    "masked softmax": (lambda q, k, m: jax.nn.softmax(q @ k.mT, where=m > 0), _Q, _K, (3, 1, 67)),
    "select": (_masked_by_select, _Q, _K, (3, 67)),
    "clamp": (
        lambda x, v: x @ x + lax.clamp(jnp.zeros_like(x), jnp.tile(v, (64, 1)), jnp.ones_like(x)),
        (64, 64),
        (64,),
    ),
    "summed heads": (lambda q, k, v: (jax.nn.softmax(q @ k.mT, 1) @ v).mean(-1), _Q, _K, _K),
    "repeated values": (
        lambda q, k, v: jax.nn.softmax(q @ k.mT) @ jnp.broadcast_to(v, (3, 67, 8)),
        *(_Q, _K, (3, 67, 1)),
    ),
    "repeated weights": (lambda v, x: x @ jnp.broadcast_to(v, (64, 8)), (8,), (256, 64)),
    "repeated columns": (lambda v, x: x @ jnp.broadcast_to(v, (64, 8)), (64, 1), (256, 64)),
    "squared scores": (lambda q: jnp.sin((q @ q.mT / 16) @ (q @ q.mT / 16)), _Q),
    "newton schulz": (_newton_schulz, (4, 128, 256)),
}


class OddProgramTest(_Test):
    @parameterized.named_parameters((name, *own) for name, own in _ODD_PROGRAMS.items())
    def test_results_and_gradients(self, function, *shapes):
        args = [support.random(shape, seed=i) for i, shape in enumerate(shapes)]
        step = _with_gradients(function)
        leaves.assert_same(jax.jit(jk.accelerate(step))(*args), jax.jit(step), *args)
        leaves.assert_same(jk.prepare(function, args[0])(*args[1:]), jax.jit(function), *args)

    def test_scores_that_must_be_stored_after_xla_has_been_left_to_read_them(self):
        def model(q, k, other, halves, weights):
            first = q @ k.mT
            second = first + other @ halves.repeat(2, -1).mT
            sums = (
                jnp.einsum("bnm,bnm->bn", second, weights),
                jnp.einsum("bnm,bnm->b", first, weights),
            )
            return sums, first @ k + 2 * second @ k

        shapes = (3, 24, 8), (3, 9, 8), (3, 24, 8), (3, 9, 4), (3, 24, 9)
        args = [support.random(shape, seed=i) for i, shape in enumerate(shapes)]
        with forms.whole_networks(8):
            leaves.assert_same(jax.jit(jk.accelerate(model))(*args), jax.jit(model), *args)


class LoopTest(_Test):
    def test_a_while_loop_under_vmap(self):
        def shrunk(weight, x):
            return lax.while_loop(lambda x: abs(x).max() > 0.1, lambda x: jnp.tanh(x @ weight), x)

        model = jax.vmap(shrunk, (None, 0))
        weight, x = support.random((64, 64), scale=0.03), support.random((32, 64))
        leaves.assert_same(jk.prepare(model, weight)(x), jax.jit(model), weight, x)

    @parameterized.parameters("scan", "reversed scan", "while", "cond")
    def test_weights_are_packed_ahead_and_never_sliced(self, kind):
        def model(stacked, shared, x):
            def block(x, weight):
                return jnp.tanh(x @ weight["w"] + weight["b"]) @ shared * 0.1 + x, x.sum()

            first = jax.tree.map(lambda array: array[0], stacked)
            if kind == "while":
                return lax.while_loop(
                    lambda s: s[0] < 3, lambda s: (s[0] + 1, block(s[1], first)[0]), (0, x)
                )[1]
            if kind == "cond":
                return lax.cond(x[0, 0] > 0, block, lambda x, w: block(-x, w), x, first)
            return lax.scan(block, x, stacked, reverse=kind != "scan")

        weights = (
            {"w": support.random((3, 128, 200), scale=0.1), "b": support.random((3, 200))},
            support.random((200, 128)),
        )
        run, x = jk.prepare(model, *weights), support.random((40, 128))
        leaves.assert_same(run(x), jax.jit(model), *weights, x)
        self.assertEqual({"packed" in row.kernel for row in jk.explain(run, x).rows}, {True})
        for lowered in (run.lower(x), jax.jit(jk.accelerate(model)).lower(*weights, x)):
            self.assertNotIn("pack", native_support.kernels(lowered))
            self.assertNotRegex(lowered.as_text(), r"dynamic_slice.*tensor<3x(128x200|\d{5,})x")
        if "scan" in kind:
            self.kernels(_with_gradients(model), *weights, x)


if __name__ == "__main__":
    absltest.main()
