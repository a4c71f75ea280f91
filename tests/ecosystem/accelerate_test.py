"""Unedited models of five libraries under `accelerate` and `prepare`, against plain JAX."""

import functools
from unittest import mock

import extras
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels._src.accelerate import api

extras.require("equinox", "flax", "haiku", "keras", "optax")

import keras  # noqa: E402
import library_models  # noqa: E402
import optax  # noqa: E402
from flax import nnx  # noqa: E402

import jaxkernels.nnx  # noqa: E402

_IMAGES = support.random(library_models.IMAGES)
_TARGETS = support.random((len(_IMAGES), library_models.CLASSES), seed=1)
_each_library = parameterized.named_parameters((name, name) for name in library_models.LIBRARIES)


class _Network:
    def __init__(self, library):
        self.apply, params, state, channels_first = library_models.LIBRARIES[library]()
        self.args = params, state, _IMAGES.transpose(0, 3, 1, 2) if channels_first else _IMAGES

    def infer(self, params, state, x):
        return self.apply(params, state, x, train=False)[0]

    def loss(self, params, state, x):
        logits, state = self.apply(params, state, x, train=True)
        return jnp.mean((logits - _TARGETS) ** 2), state

    def step(self, params, state, x):
        """The loss, the new state and the gradients."""
        return jax.value_and_grad(self.loss, has_aux=True)(params, state, x)

    @functools.cached_property
    def plain(self):
        return jax.jit(lambda *args: (self.infer(*args), self.step(*args)))(*self.args)

    @functools.cached_property
    def _exact_step(self):
        def same_mask(key, p, shape, *, draw=jax.random.bernoulli, **options):
            return draw(key, jnp.float32(p), shape, **options)

        with jax.enable_x64(), mock.patch.object(jax.random, "bernoulli", same_mask):
            wide = jax.tree.map(lambda x: x.astype(float) if x.dtype == "float32" else x, self.args)
            return jax.tree.map(np.float32, jax.jit(self.step)(*wide)[1])

    def step_nearest_to(self, found):
        """Plain JAX's, with gradients that are as near to float64's as its own are.

        XLA computes these small norms on both sides. Their variance cancels, so that its rounding
        alone takes two float32 results further apart than the tolerance.
        """

        def between(ours, plain, exact):
            error = abs(plain - exact).max()
            return np.clip(ours, exact - error, exact + error)

        value, gradients = self.plain[1]
        return value, jax.tree.map(between, found[1], gradients, self._exact_step)


_network = functools.cache(_Network)


class _Test(support.TestCase):
    def setUp(self):
        super().setUp()
        if jax.default_backend() != "cpu":
            self.skipTest("Only a CPU program is rewritten.")
        self.compile_quickly()
        # The libraries rely on JAX's defaults.
        self.enter_context(jax.numpy_dtype_promotion("standard"))
        self.enter_context(jax.numpy_rank_promotion("allow"))

    def assert_same(self, actual, expected):
        self.assertEqual(jax.tree.structure(actual), jax.tree.structure(expected))
        leaves = jax.tree.leaves_with_path(actual), jax.tree.leaves(expected)
        for (path, ours), theirs in zip(*leaves, strict=True):
            self.assertEqual(ours.dtype, theirs.dtype)
            if jnp.issubdtype(ours.dtype, jax.dtypes.prng_key):
                ours, theirs = map(jax.random.key_data, (ours, theirs))
            support.assert_close(ours, theirs, what=jax.tree_util.keystr(path))

    def run_on_kernels(self, jitted, *args):
        lowered = jitted.lower(*args)
        self.assertNotRegex(lowered.as_text(), "stablehlo.(convolution|reduce_window|select_and)")
        return lowered.compile()(*args)


class LibraryTest(_Test):
    @_each_library
    def test_inference(self, library):
        net = _network(library)
        self.assert_same(
            self.run_on_kernels(jax.jit(jk.accelerate(net.infer)), *net.args), net.plain[0]
        )

    @_each_library
    def test_prepared(self, library):
        net = _network(library)
        *weights, x = net.args
        run = jk.prepare(net.infer, *weights)
        self.assert_same(run(x), net.plain[0])
        convolutions = [row for row in jk.explain(run, x).rows if "conv" in row.operation]
        self.assertEqual([row.kernel.endswith("packed") for row in convolutions], [True] * 3)

    @_each_library
    def test_norms_activations_and_padding_are_fused(self, library):
        net = _network(library)
        rows = jk.explain(net.infer, *net.args).rows
        stem, block, up = (row.note for row in rows if "conv" in row.operation)
        self.assertRegex(stem, "(mul|div).*add.*max")
        self.assertRegex(block, "(wrap|reflection) padding.*(mul|div).*add.*max")
        self.assertRegex(up, "add.*(tanh|erf)")

    @_each_library
    def test_gradient_inside(self, library):
        net = _network(library)
        found = self.run_on_kernels(jax.jit(jk.accelerate(net.step)), *net.args)
        self.assert_same(found, net.step_nearest_to(found))

    @_each_library
    def test_gradient_outside(self, library):
        net = _network(library)
        step = jax.jit(jax.value_and_grad(jk.accelerate(net.loss), has_aux=True))
        found = self.run_on_kernels(step, *net.args)
        self.assert_same(found, net.step_nearest_to(found))


def _nnx_loss(model, x):
    return jnp.mean((model(x, train=True) - _TARGETS) ** 2)


def _nnx_step(model, optimizer, x, loss=_nnx_loss):
    value, gradients = nnx.value_and_grad(loss)(model, x)
    optimizer.update(model, gradients)
    return value


def _nnx_training(step):
    """The losses of two steps, and all the state after them."""
    model = library_models.nnx_model()
    optimizer = nnx.Optimizer(model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param)
    losses = [step(model, optimizer, _IMAGES) for _ in range(2)]
    return losses, jax.tree.leaves(nnx.state((model, optimizer)))


class NnxTest(_Test):
    def test_training_updates_the_model_and_the_optimizer(self):
        accelerate = jaxkernels.nnx.accelerate
        expected = _nnx_training(nnx.jit(_nnx_step))
        of_loss = functools.partial(_nnx_step, loss=accelerate(_nnx_loss))
        for step in (accelerate(_nnx_step), of_loss):
            self.assert_same(_nnx_training(nnx.jit(step)), expected)

    def test_a_module_that_is_called_keeps_its_changes(self):
        ours, theirs = library_models.nnx_model(), library_models.nnx_model()
        actual = jaxkernels.nnx.accelerate(ours)(_IMAGES, train=True)
        expected = nnx.jit(lambda model: model(_IMAGES, train=True))(theirs)
        self.assert_same((actual, nnx.state(ours)), (expected, nnx.state(theirs)))

    def test_a_jit_may_close_over_a_module_that_does_not_change(self):
        fast = jaxkernels.nnx.accelerate(library_models.nnx_model())
        self.assert_same(self.run_on_kernels(jax.jit(fast), _IMAGES), _network("nnx").plain[0])

    def test_prepare_takes_a_jitted_module(self):
        run = jk.prepare(nnx.jit(library_models.nnx_model()))
        self.assert_same(run(_IMAGES), _network("nnx").plain[0])

    def test_new_variables_and_returned_modules_are_kept(self):
        @jaxkernels.nnx.accelerate
        def record(model, x, *, name):
            setattr(model, name, nnx.Intermediate(x + 1))
            return model.head, name

        model = library_models.nnx_model()
        head, name = record(model, jnp.ones(2), name="seen")
        self.assertIs(head, model.head)
        self.assertEqual((name, model.seen[...].tolist()), ("seen", [2, 2]))

    def test_prepare_keeps_the_weights_of_its_time(self):
        model = library_models.nnx_model()
        runs = [
            jk.prepare(model),
            jk.prepare(model.__call__),
            jk.prepare(functools.partial(model, train=False)),
            jk.prepare(library_models.NnxNet.__call__, model),
        ]
        nnx.update(model, jax.tree.map(np.negative, nnx.state(model, nnx.Param)))
        for run in runs:
            self.assert_same(run(_IMAGES), _network("nnx").plain[0])


class KerasTest(_Test):
    def test_prepare_keeps_the_weights_of_its_time(self):
        model = library_models.keras_model()
        runs = [
            jk.prepare(model),
            jk.prepare(model.call),
            jk.prepare(lambda x: model(x, training=False)),
            jk.prepare(lambda model, x: model(x), model),
        ]
        changed = [-weight for weight in model.get_weights()]
        model.set_weights(changed)
        for run in runs:
            self.assert_same(run(_IMAGES), _network("keras").plain[0])
        self.assert_same(model.get_weights(), changed)

    def test_prepare_refuses_a_model_that_is_not_built(self):
        with self.assertRaisesRegex(ValueError, "has no weights yet"):
            jk.prepare(keras.Sequential([keras.layers.Conv2D(8, 3)]))

    def test_fit_and_predict(self):
        def results(transform):
            model = library_models.keras_model()
            model.compile(keras.optimizers.SGD(0.01), "mse")
            model.train_step = transform(model.train_step)
            model.predict_step = transform(model.predict_step)
            prepared = jk.prepare(model)
            history = model.fit(_IMAGES, _TARGETS, epochs=2, shuffle=False, verbose=0).history
            # Keras has donated the arrays that the model had.
            self.assert_same(prepared(_IMAGES), _network("keras").plain[0])
            predictions = model.predict(_IMAGES, verbose=0)
            return np.float32(history["loss"]), predictions, model.get_weights()

        with mock.patch.object(api, "rewrite", wraps=api.rewrite) as rewrite:
            self.assert_same(results(jk.accelerate), results(lambda step: step))
        self.assertGreaterEqual(rewrite.call_count, 2, "Keras did not compile both steps")


if __name__ == "__main__":
    absltest.main()
