"""`jaxkernels.keras.accelerate`, and the state of Keras models, against Keras itself."""

import functools
import pathlib
import pickle
import tempfile
from unittest import mock

import extras
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels._src.accelerate import api

extras.require("keras")

import keras  # noqa: E402

import jaxkernels.keras  # noqa: E402

_X, _Y = support.random((4, 6, 6, 3)), support.random((4, 4), seed=1)
_QUIET = {"verbose": 0, "batch_size": 2}
_IN_ORDER = {"fit": {"shuffle": False}}


class _OwnStep(keras.Sequential):
    def train_step(self, state, data):
        return super().train_step(state, (data[0] * 2, *data[1:]))


def _model(kind=keras.Sequential):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    middle = layers.BatchNormalization(), layers.Dropout(0.5), layers.GlobalAveragePooling2D()
    return kind([keras.Input(_X.shape[1:]), layers.Conv2D(4, 3, use_bias=False), *middle])


def _assign_steps(model):
    model.train_step = jk.accelerate(model.train_step)
    model.test_step = jk.accelerate(model.test_step)
    model.predict_step = jk.accelerate(model.predict_step)
    return model


def _assert_same(ours, theirs):
    jax.tree.map(lambda a, b: support.assert_close(np.float32(a), np.float32(b)), ours, theirs)


class _Test(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()
        # Keras relies on JAX's defaults.
        self.enter_context(jax.numpy_dtype_promotion("standard"))
        self.enter_context(jax.numpy_rank_promotion("allow"))
        self.rewrite = self.enter_context(mock.patch.object(api, "rewrite", wraps=api.rewrite))

    def run_and_count(self, function, *args, **kwargs):
        """The result, and whether a program was rewritten for it."""
        self.rewrite.reset_mock()
        return function(*args, **kwargs), self.rewrite.called


class AccelerateTest(_Test):
    def compare(self, ours, theirs, *calls):
        for method, *args in calls:
            options = {} if "batch" in method else _QUIET | _IN_ORDER.get(method, {})
            actual, is_rewritten = self.run_and_count(getattr(ours, method), *args, **options)
            expected = getattr(theirs, method)(*args, **options)
            _assert_same(*(getattr(r, "history", r) for r in (actual, expected)))
            self.assertEqual(is_rewritten, jax.default_backend() == "cpu", method)
        _assert_same(ours.get_weights(), theirs.get_weights())

    @parameterized.parameters(jaxkernels.keras.accelerate, _assign_steps)
    def test_it_holds_across_compile_freezing_and_new_weights(self, accelerate):
        models = accelerate(_model()), _model()
        calls = ("fit", _X, _Y), ("evaluate", _X, _Y), ("predict", _X)
        # Nothing but the loss changes at first, so that JAX could take the steps for the old ones.
        for loss, is_frozen in ("mse", False), ("mae", False), ("mae", True):
            for model in models:
                model.layers[1].trainable = not is_frozen
                model.set_weights([abs(weight) for weight in model.get_weights()])
                model.compile("sgd", loss)
            self.compare(*models, *calls)

    @parameterized.parameters((keras.Sequential, 2), (_OwnStep, 1))
    def test_after_a_first_fit_and_twice(self, kind, steps):
        ours, theirs = _model(kind), _model(kind)
        for model in ours, theirs:
            model.compile("sgd", "mse", steps_per_execution=steps)
            model.fit(_X, _Y, shuffle=False, **_QUIET)
        self.assertIs(jaxkernels.keras.accelerate(jaxkernels.keras.accelerate(ours)), ours)
        self.compare(ours, theirs, ("fit", _X, _Y))

    def test_single_batches(self):
        models = jaxkernels.keras.accelerate(_model()), _model()
        for model in models:
            model.compile("sgd", "mse")
        calls = ("train_on_batch", _X, _Y), ("test_on_batch", _X, _Y), ("predict_on_batch", _X)
        self.compare(*models, *calls)

    def test_an_eager_model_is_not_traced(self):
        doubled = keras.layers.Lambda(lambda x: np.asarray(x) * 2, output_shape=(4,))
        model = jaxkernels.keras.accelerate(keras.Sequential([keras.Input((4,)), doubled]))
        model.compile(run_eagerly=True)
        _assert_same(model.predict(_Y, **_QUIET), _Y * 2)

    def test_a_saved_pickled_or_cloned_model_is_an_ordinary_one(self):
        model = jaxkernels.keras.accelerate(_model())
        model.compile("sgd", "mse")
        model.fit(_X, _Y, **_QUIET)
        expected, clone = model.predict(_X, **_QUIET), keras.models.clone_model(model)
        clone.set_weights(model.get_weights())
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory())) / "model.keras"
        model.save(path)
        self.assertNotIn(b"jaxkernels", path.read_bytes() + (pickled := pickle.dumps(model)))
        for other in clone, keras.saving.load_model(path), pickle.loads(pickled):
            actual, is_rewritten = self.run_and_count(other.predict, _X, **_QUIET)
            _assert_same((actual, is_rewritten), (expected, False))

    def test_bad_input(self):
        with self.assertRaisesRegex(TypeError, "takes a keras.Model, got Dense"):
            jaxkernels.keras.accelerate(keras.layers.Dense(2))
        model = _model()
        with (
            mock.patch.object(keras.config, "backend", lambda: "torch"),
            self.assertRaisesRegex(RuntimeError, "runs on torch.*KERAS_BACKEND=jax"),
        ):
            jaxkernels.keras.accelerate(model)


class StateTest(_Test):
    def test_accelerate_keeps_what_a_model_in_training_assigns(self):
        ours, theirs = _model(), _model()
        jk.explain(ours, _X, training=True)
        for fast in jk.accelerate(ours), jk.accelerate(lambda x, **mode: ours(x, **mode)):
            _assert_same(fast(_X, training=True), theirs(_X, training=True))
        _assert_same(*([v.value for v in model.variables] for model in (ours, theirs)))

    def test_accelerate_inside_a_stateless_scope(self):
        model = _model()

        def results(function):
            with keras.StatelessScope([(v, v.value * 2) for v in model.variables]) as scope:
                y = function(_X, training=True)
            return y, [scope.get_current_value(v) for v in model.variables], model.get_weights()

        _assert_same(results(jk.accelerate(model)), results(model))

    def test_accelerate_builds_a_layer_and_sees_its_losses(self):
        layer = keras.layers.Dense(2, activity_regularizer="l2")
        y, losses = jk.accelerate(lambda x: (layer(x), layer.losses))(_Y)
        _assert_same((y, losses), (layer(_Y), layer.losses))

    @parameterized.parameters(1, 2)
    def test_prepare_refuses_training(self, number):
        layer = _model().layers[number]
        x, before = support.random((2, 4, 4, 4)), [v.value for v in layer.variables]
        for function in layer, lambda x, **mode: layer(x, **mode):
            with self.assertRaisesRegex(ValueError, "`training=False`"):
                jk.prepare(function)(x, training=True)
        _assert_same([v.value for v in layer.variables], before)

    def test_prepare_refuses_a_seed_generator(self):
        seed = keras.random.SeedGenerator(0)
        with self.assertRaisesRegex(ValueError, "`training=False`"):
            jk.prepare(lambda x: keras.random.dropout(x, 0.5, seed=seed))(_X)

    def test_prepare_keeps_a_model_that_is_compiled_frozen_and_trained(self):
        model = _model()
        model.compile("sgd", "mse")
        model.fit(_X, _Y, **_QUIET)
        runs = jk.prepare(model), jk.prepare(functools.partial(model, training=False))
        expected = model(_X)
        model.layers[1].trainable = False
        jaxkernels.keras.accelerate(model).compile("adam", "mae", metrics=["mse"])
        model.fit(_X, _Y, validation_data=(_X, _Y), **_QUIET)
        for run in runs:
            _assert_same((run(_X), run(_X[:1])), (expected, expected[:1]))

    def test_prepare_refuses_a_model_that_has_gained_a_layer(self):
        run = jk.prepare(model := _model())
        model.add(keras.layers.ReLU())
        with self.assertRaisesRegex(ValueError, "has changed since `prepare`"):
            run(_X)

    def test_a_model_is_no_argument_of_run(self):
        with self.assertRaisesRegex(TypeError, "holds arrays but is no pytree"):
            jk.prepare(lambda model, x: model(x))(_model(), _X)


if __name__ == "__main__":
    absltest.main()
