"""Draws small networks in plain JAX, written in the many ways in which people write them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.custom_jvp
def _straight_through(x):
    return jnp.tanh(x)


_straight_through.defjvp(lambda primals, tangents: (jnp.tanh(*primals), 0.5 * tangents[0]))


@jax.custom_vjp
def _reversed_gradient(x):
    return x * 2


_reversed_gradient.defvjp(lambda x: (x * 2, None), lambda _, g: (-g,))

_ACTIVATIONS = (
    jax.nn.relu,
    jax.nn.relu6,
    jax.nn.silu,
    jax.nn.gelu,
    functools.partial(jax.nn.gelu, approximate=False),
    jax.nn.hard_swish,
    jax.nn.elu,
    jax.nn.mish,
    jax.nn.leaky_relu,
    jnp.sin,
    lambda x: jnp.where(x > 0.1, x, x * x * 0.1),
    lambda x: x + lax.stop_gradient(jnp.clip(x, -1, 1) - x),
    _straight_through,
    _reversed_gradient,
    jax.nn.softplus,
    jax.nn.sigmoid,
    jnp.tanh,
    jax.nn.selu,
    jax.nn.log_sigmoid,
    jax.nn.soft_sign,
    jax.nn.squareplus,
)
# Their gradients compare a value with itself, or with a bound.
_CLAMPS = (
    lambda x: jnp.clip(x, -10, 10),
    lambda x: jnp.clip(x, -0.1, 0.9),
    lambda x: jnp.maximum(x, 1e-3),
    lambda x: jnp.minimum(x, 6),
    lambda x: jnp.maximum(x, 0.3 * x * x),
    lambda x: lax.clamp(x.dtype.type(-1), x, x.dtype.type(2)),
    lambda x: x * jnp.sign(x) * 0.7,
    lambda x: x + lax.stop_gradient(jnp.floor(4 * x) / 4 - x),
    jax.nn.hard_tanh,
)


class Network:
    """`network(params, x)` returns several arrays. Each draw appends a step to `_steps`.

    `second` names the second layer, which may be one that is never drawn otherwise. So a new kind
    of layer leaves each seed its program.
    """

    def __init__(self, seed, *, grouped=True, dtype="float32", second=None):
        self._rng, self._grouped = np.random.default_rng(seed), grouped
        self.dtype = jnp.dtype(dtype)
        self.rank = self._pick(1, 2, 2, 2, 3)
        self._channel_axis = self._pick(1, self.rank + 1, self.rank + 1)
        self._spatial = [a for a in range(1, self.rank + 2) if a != self._channel_axis]
        sizes = [
            self._pick(*{1: (7, 70, 131), 2: (3, 9, 12, 17), 3: (5, 6, 8)}[self.rank])
            for _ in self._spatial
        ]
        sizes.insert(self._channel_axis - 1, self._pick(3, 8, 20, 33))
        self.shape = (self._pick(1, 2, 3), *sizes)
        self._updates = []
        self.params, self.kinds, self._steps, self._shapes = [], [], [], [self.shape]
        layers = (self._convolution,) * 4 + (self._pool, self._dense, self._control_flow)
        layers += self._dense, self._attention, self._resize
        layers += (self._inverted_residual,) * 3 * grouped
        between = (self._affine,) * 3 + (self._activation, self._residual) * 2
        between += self._normalisation, self._normalisation, self._shuffle, self._concatenation
        between += (self._clamped_activation,) * 3 + (self._softmax, self._extreme, self._gate)
        between += self._group_normalisation, self._state, self._ranking
        for i in range(self._pick(2, 3)):
            layer = self._pick(*layers) if i else self._pick(*layers[:3], self._dense)
            self._add(getattr(self, f"_{second}") if second and i == 1 else layer)
            for _ in range(self._pick(0, 2, 3, 4)):
                self._add(self._pick(*between))
        self._returned = [-1, *self._rng.integers(len(self._shapes), size=self._pick(0, 0, 2))]

    def __call__(self, params, x):
        values = [x]
        for step in self._steps:
            values.append(step(params, values[-1], values))
        return [values[i] for i in self._returned] + [
            update(params, values) for update in self._updates
        ]

    def _pick(self, *options):
        return options[self._rng.integers(len(options))]

    def _parameter(self, *shape, scale=1.0):
        self.params.append((scale * self._rng.normal(size=shape)).astype(self.dtype))
        return len(self.params) - 1

    def _add(self, draw):
        step = draw(self._shapes[-1])
        values = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self._shapes]
        self._shapes.append(jax.eval_shape(step, self.params, values[-1], values).shape)
        self._steps.append(step)
        self.kinds.append(draw.__name__[1:])

    def _layer(self, channels, outputs, kernel, groups=1, **options):
        order = self._pick(
            [self.rank + 1, self.rank, *range(self.rank)],
            list(range(self.rank + 2)),
            self._rng.permutation(self.rank + 2).tolist(),
        )
        extents = np.array([outputs, channels // groups, *kernel])[np.argsort(order)]
        weight = self._parameter(*extents, scale=(np.prod(extents) / outputs) ** -0.5)
        image = (0, self._channel_axis, *self._spatial)
        numbers = lax.ConvDimensionNumbers(image, tuple(order), image)
        return lambda params, x: lax.conv_general_dilated(
            x, params[weight], dimension_numbers=numbers, feature_group_count=groups, **options
        )

    def _convolution(self, shape):
        channels, sizes = shape[self._channel_axis], [shape[a] for a in self._spatial]
        groups = self._pick(1, 1, 1, channels, 2 - channels % 2) if self._grouped else 1
        outputs = groups * (1 if groups == channels else self._pick(5, 16, 24, 35))

        def each(*options):
            same = [self._pick(*options)] * self.rank
            return self._pick(same, same, [self._pick(*options) for _ in sizes])

        kernel, dilation = each(1, 2, 3, 3, 3), each(1, 1, 1, 2)
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
        pads = [(s // 2 + self._pick(0, 0, 0, 1), s // 2) for s in spans]
        mode = self._pick(None, None, None, "constant", "reflect", "edge", "wrap", "symmetric")
        layer = self._layer(
            channels,
            outputs,
            kernel,
            groups,
            window_strides=each(1, 1, 1, 2, 3) if min(sizes) > 4 else [1] * self.rank,
            padding=[(0, 0)] * self.rank if mode else pads,
            lhs_dilation=each(1, 1, 1, 2) if np.prod(sizes) < 200 and not mode else None,
            rhs_dilation=dilation,
        )
        edges = [
            pads[self._spatial.index(a)] if a in self._spatial else (0, 0)
            for a in range(len(shape))
        ]
        return lambda params, x, _: layer(params, jnp.pad(x, edges, mode) if mode else x)

    def _inverted_residual(self, shape):
        channels, wide, ones = shape[self._channel_axis], self._pick(24, 37), [1] * self.rank
        size, stride = self._pick(3, 3, 5), self._pick(1, 1, 2)
        pointwise = {"kernel": ones, "window_strides": ones, "padding": "VALID"}
        expand, project = (
            self._layer(channels, wide, **pointwise),
            self._layer(wide, channels, **pointwise),
        )
        options = {"window_strides": [stride] * self.rank, "padding": "SAME"}
        depthwise = self._layer(wide, wide, [size] * self.rank, wide, **options)
        activation, excites = self._pick(*_ACTIVATIONS), self._pick(True, False)

        def block(params, x, _):
            y = activation(depthwise(params, activation(expand(params, x) + 0.5)))
            if excites:
                y *= jax.nn.sigmoid(y.mean(self._spatial, keepdims=True))
            return project(params, y) + (x if stride == 1 else 0)

        return block

    def _pool(self, shape):
        size, stride = self._pick(2, 3), self._pick(1, 2)
        window, strides = (
            [n if a in self._spatial else 1 for a in range(len(shape))] for n in (size, stride)
        )
        fits = all(n >= k for n, k in zip(shape, window, strict=True))
        padding = self._pick("SAME", "VALID") if fits else "SAME"
        start, combine = self._pick((-np.inf, lax.max), (0.0, lax.add))
        start = self.dtype.type(start)
        return lambda params, x, _: lax.reduce_window(x, start, combine, window, strides, padding)

    def _dense(self, shape):
        axis = self._channel_axis
        weight = self._parameter(shape[axis], self._pick(7, 40), scale=shape[axis] ** -0.5)
        return self._pick(
            lambda params, x, _: jnp.moveaxis(jnp.moveaxis(x, axis, -1) @ params[weight], -1, axis),
            lambda params, x, _: jnp.moveaxis(
                jnp.tensordot(params[weight].T, x, (1, axis)), 0, axis
            ),
        )

    def _control_flow(self, shape):
        channels, activation = shape[self._channel_axis], self._pick(*_ACTIVATIONS)
        ones = [1] * self.rank
        layer = self._layer(
            channels, channels, [3] * self.rank, window_strides=ones, padding="SAME"
        )

        def block(params, x):
            return activation(layer(params, x)) + x

        def repeated(params, x, _):
            return lax.scan(lambda x, _: (block(params, x), None), x, length=2)[0]

        return self._pick(
            repeated,
            lambda params, x, _: lax.fori_loop(
                0, 2, lambda i, x: block(params, x) * (jnp.asarray(i, x.dtype) + 0.5), x
            ),
            lambda params, x, _: lax.cond(params[0].sum() > 0, block, lambda _, x: -x, params, x),
            lambda params, x, _: jax.checkpoint(block)(params, x),
            lambda params, x, _: jax.jit(block)(params, x),
            lambda params, x, _: jax.vmap(lambda image: block(params, image[None])[0])(x),
        )

    def _affine(self, shape):
        """With an operand that varies along the channels, or along any other axes."""
        others = self._rng.permutation(len(shape))[: self._pick(0, 1, 1, 2, len(shape))].tolist()
        axes = self._pick([self._channel_axis], [self._channel_axis], others)
        number = self._parameter(*(shape[axis] for axis in axes))
        combine = self._pick(
            jnp.add, jnp.multiply, lambda a, b: b - a, lambda a, b: a / (1 + b * b)
        )
        full = self._pick(True, False)

        def step(params, x, _):
            operand = params[number].transpose(np.argsort(axes))
            operand = operand.reshape([n if a in axes else 1 for a, n in enumerate(shape)])
            return combine(x, jnp.broadcast_to(operand, shape) if full else operand)

        return step

    def _activation(self, shape):
        activation = self._pick(*_ACTIVATIONS)
        return lambda params, x, _: activation(x)

    def _clamped_activation(self, shape):
        chain = [
            self._pick(*own) for _ in range(self._pick(1, 2)) for own in (_ACTIVATIONS, _CLAMPS)
        ]
        return lambda params, x, _: functools.reduce(lambda x, function: function(x), chain, x)

    def _axes(self):
        everywhere = (0, *self._spatial), tuple(self._spatial), (self._spatial[-1],)
        return self._pick(*everywhere, *[(self._channel_axis,)] * 2)

    def _softmax(self, shape):
        axes, function = self._axes(), self._pick(jax.nn.softmax, jax.nn.log_softmax)
        return lambda params, x, _: function(x * 2, axes) + x

    def _extreme(self, shape):
        axes, function = self._axes(), self._pick(jnp.max, jnp.min)
        return lambda params, x, _: x - 0.5 * function(x, axes, keepdims=True)

    def _ranking(self, shape):
        axis = self._channel_axis

        def step(params, x, _):
            second = lax.top_k(jnp.moveaxis(x, axis, -1), min(2, shape[axis]))[0][..., -1]
            return jnp.where(x >= jnp.expand_dims(second, axis), x, 0.5 * x)

        return step

    def _gate(self, shape):
        axis, half = self._channel_axis, shape[self._channel_axis] // 2
        return self._pick(
            lambda params, x, _: jax.nn.glu(x, axis) if shape[axis] % 2 == 0 else x,
            lambda params, x, _: (
                lax.slice_in_dim(x, 0, 2 * half, 2, axis) * lax.slice_in_dim(x, 1, None, 2, axis)
                if half
                else x
            ),
        )

    def _group_normalisation(self, shape):
        axis = self._channel_axis
        groups = self._pick(*(n for n in (1, 2, 3, 4, 5) if shape[axis] % n == 0))
        grouped = (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
        axes = tuple(a for a in range(1, len(grouped)) if a != axis)
        return lambda params, x, _: jax.nn.standardize(
            x.reshape(grouped), axes, epsilon=0.1, algorithm="stable"
        ).reshape(shape)

    def _state(self, shape):
        """A running statistic is among the results."""
        average, at = self._parameter(shape[self._channel_axis]), len(self._shapes) - 1
        reduce, axes = self._pick(jnp.mean, jnp.var, jnp.max), (0, *self._spatial)
        self._updates.append(
            lambda params, values: 0.9 * params[average] + reduce(values[at], axes)
        )
        return lambda params, x, _: x

    def _resize(self, shape):
        if np.prod(shape) > 20_000:
            return lambda params, x, _: x
        factor = self._pick(2, 2, 0.6, 1.5)
        size = [max(int(n * factor), 1) if a in self._spatial else n for a, n in enumerate(shape)]
        method = self._pick("nearest", "linear", "cubic", "lanczos3")
        return self._pick(
            *[lambda params, x, _: jax.image.resize(x, size, method)] * 2,
            lambda params, x, _: functools.reduce(
                lambda x, a: x.repeat(2, a), self._spatial[:2], x
            ),
        )

    def _upsampled_head(self, shape):
        """Smaller images are upsampled and joined, perhaps with `x`, for a 1x1 or dense layer."""
        axis, ones = self._channel_axis, [1] * self.rank
        widths = [self._pick(24, 41, 64) for _ in range(self._pick(1, 2, 3))]
        levels = [
            self._layer(shape[axis], n, ones, window_strides=[i + 2] * self.rank, padding="VALID")
            for i, n in enumerate(widths)
        ]
        methods = [self._pick("nearest", "linear", "cubic") for _ in widths]
        place, has_x = self._rng.integers(len(widths) + 1), self._pick(True, False)

        def with_channels(count):
            return (*shape[:axis], count, *shape[axis + 1 :])

        joined = with_channels(sum(widths) + has_x * shape[axis])
        outputs = self._pick(1, 5, 19)
        pointwise = self._layer(joined[axis], outputs, ones, window_strides=ones, padding="SAME")
        head = self._pick(lambda params, x, _: pointwise(params, x), self._dense(joined))

        def step(params, x, values):
            parts = [
                jax.image.resize(jnp.tanh(level(params, x)), with_channels(n), method)
                for level, n, method in zip(levels, widths, methods, strict=True)
            ]
            parts[place:place] = [x] * has_x
            return head(params, jnp.concatenate(parts, axis), values)

        return step

    def _attention_to_a_square(self, shape):
        """Each query has a bias for the rows of a square of keys, for its columns, or for both."""
        axis, heads, size = self._channel_axis, self._pick(1, 2), self._pick(5, 16)
        square = self._pick(3, 7, 17), self._pick(3, 8, 19)
        ahead, back = (self._parameter(shape[axis], heads, size, scale=0.2) for _ in range(2))
        keys, values = (self._parameter(shape[0], np.prod(square), heads, size) for _ in range(2))
        sides = self._pick([0], [1], [0, 1], [1, 0])
        tables = {side: self._parameter(size, square[side], scale=0.3) for side in sides}
        is_mask, by_repeats = self._pick(True, False, False), self._pick(True, False)

        def step(params, x, _):
            image = jnp.moveaxis(x, axis, -1)
            q = jnp.einsum("btc,chd->bhtd", image.reshape(shape[0], -1, shape[axis]), params[ahead])
            scores = jnp.einsum("bhtd,bkhd->bhtk", q, params[keys])
            for side, table in tables.items():
                bias = jnp.tensordot(q, params[table], 1)
                if by_repeats:
                    bias = jnp.tile(bias, square[0]) if side else bias.repeat(square[1], -1)
                else:
                    scores = scores.reshape(*q.shape[:3], *square)
                    bias = jnp.expand_dims(bias, -1 - side)
                scores = jnp.where(bias > 0, scores, -9) if is_mask else scores + bias
            weights = jax.nn.softmax(scores.reshape(*q.shape[:3], -1))
            y = jnp.einsum("bhtk,bkhd->bthd", weights, params[values])
            y = jnp.einsum("bthd,chd->btc", y, params[back]).reshape(image.shape)
            return jnp.moveaxis(image + y, -1, axis)

        return step

    def _attention(self, shape):
        axis, channels = self._channel_axis, shape[self._channel_axis]
        tokens = int(np.prod(shape)) // (shape[0] * channels)
        if tokens > 600:
            return self._dense(shape)
        heads, size = self._pick(1, 2, 3), self._pick(5, 16, 24)
        shared, keys = self._pick(heads, heads, 1), self._pick(tokens, tokens, (tokens + 1) // 2)
        weights = [
            self._parameter(channels, n, size, scale=channels**-0.5)
            for n in (heads, shared, shared)
        ]
        bias, back = (
            self._parameter(heads, tokens, keys),
            self._parameter(heads, size, channels, scale=0.2),
        )
        has_bias, is_causal, is_capped, by_hand = (self._pick(True, False) for _ in range(4))

        def step(params, x, _):
            image = jnp.moveaxis(x, axis, -1)
            x = image.reshape(shape[0], tokens, channels)
            q, k, v = (jnp.einsum("btc,chd->bthd", x, params[w]) for w in weights)
            k, v, added = k[:, :keys], v[:, :keys], params[bias][None] if has_bias else None
            if by_hand or x.dtype != np.float32:
                k, v = (jnp.repeat(array, heads // shared, 2) for array in (k, v))
                scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * size**-0.5
                scores = 3 * jnp.tanh(scores / 3) if is_capped else scores
                scores += added if has_bias else 0
                if is_causal:
                    scores = jnp.where(
                        jnp.tri(tokens, keys, dtype=bool)[None, None], scores, -jnp.inf
                    )
                y = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
            else:
                y = jax.nn.dot_product_attention(q, k, v, added, is_causal=is_causal)
            y = jnp.einsum("bthd,hdc->btc", y, params[back]).reshape(image.shape)
            return jnp.moveaxis(image + y, -1, axis)

        return step

    def _residual(self, shape):
        earlier = self._pick(*(i for i, other in enumerate(self._shapes) if other == shape))
        combine = self._pick(jnp.add, jnp.add, lambda a, b: a * jax.nn.sigmoid(b))
        return lambda params, x, values: combine(x, values[earlier])

    def _normalisation(self, shape):
        axes = self._pick((0, *self._spatial), tuple(self._spatial), (self._channel_axis,))
        return lambda params, x, _: (
            (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 0.1)
        )

    def _shuffle(self, shape):
        """Keeps the shape, and moves elements between the axes."""
        order = self._rng.permutation(len(shape)).tolist()
        return self._pick(
            lambda params, x, _: x.transpose(order).reshape(shape),
            lambda params, x, _: x.reshape(shape[::-1]).T,
            lambda params, x, _: jnp.tanh(x.transpose(order).ravel()).reshape(shape),
        )

    def _concatenation(self, shape):
        earlier = self._pick(*(i for i, other in enumerate(self._shapes) if other == shape))
        return lambda params, x, values: jnp.concatenate([x, values[earlier]], self._channel_axis)
