"""The state of NNX, Linen and Equinox models under `prepare` and `accelerate`."""

import functools

import extras
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxkernels as jk

extras.require("equinox", "flax")

import equinox as eqx  # noqa: E402
import flax.linen as nn  # noqa: E402
from flax import errors, nnx  # noqa: E402

_X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(6, 4)
_PASS_IN_WEIGHTS, _PASS_TO_RUN = r"in `weights`", r"`eval\(\)`.*`training=False`.*`Rngs`.* to `run`"
_assert_close = functools.partial(np.testing.assert_allclose, atol=1e-6)


class _Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.eval()

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


class _Jitted(_Net):
    @nnx.jit
    def __call__(self, x):
        jax.debug.callback(lambda _: None, x)
        return _Net.__call__(self, x)


class _Scanned(_Net):
    def __init__(self):
        self.layers = nnx.vmap(lambda _: _Net())(jnp.arange(3))

    def __call__(self, x):
        return nnx.scan(nnx.remat(lambda x, layer: layer(x)), out_axes=nnx.Carry)(x, self.layers)


class _HoldsItsMethod(_Net):
    def __init__(self):
        super().__init__()
        self.forward = self.apply

    def apply(self, x):
        return _Net.__call__(self, x)

    def __call__(self, x):
        return self.forward(x)


class _Records(_Net):
    def __init__(self):
        super().__init__()
        self.last = nnx.Intermediate(jnp.zeros(4))

    def __call__(self, x):
        self.last[...] = x.sum(0)
        self.inputs = nnx.Intermediate(x)
        return super().__call__(x) + self.last[...]


_NNX = [_Net, _Jitted, _Scanned, _HoldsItsMethod, _Records]


def _train(model):
    """Changes every weight, and deletes the old ones."""
    old = nnx.state(model, nnx.Param)
    arrays = jax.tree.leaves(old)
    nnx.update(model, jax.tree.map(lambda weight: weight + 1, old))
    for array in arrays:
        array.delete()
    model.train()


class NnxTest(parameterized.TestCase):
    @parameterized.product(
        kind=_NNX,
        bind=[
            lambda model: (model,),
            lambda model: (functools.partial(model.__call__),),
            lambda model: (lambda models, x: models["net"](x), {"net": model}),
            lambda model: (nnx.jit(lambda model, x: model(x)), model),
        ],
    )
    def test_a_model_is_kept(self, kind, bind):
        model = kind()
        expected = model(_X)
        run = jk.prepare(*bind(model))
        _train(model)
        for rows in 6, 6, 3:
            result = run(_X[:rows])
            _assert_close(result, kind()(_X[:rows]) if rows == 3 else expected)

    @parameterized.parameters(nnx.jit, lambda model: lambda x: model(x))
    def test_a_model_in_a_closure(self, hold):
        model = _Net()
        run, expected = jk.prepare(hold(model)), model(_X)
        _assert_close(run(_X), expected)
        _train(model)
        _assert_close(run(_X), expected)
        with self.assertRaisesRegex(ValueError, _PASS_IN_WEIGHTS):
            run(_X[:3])

    @parameterized.product(
        kind=[_Net, _Jitted, _Scanned],
        mode=[{"deterministic": False}, {"use_running_average": False}],
        hold=[lambda model: model, lambda model: lambda x: model(x)],
    )
    def test_a_model_in_training_is_refused(self, kind, mode, hold):
        model = kind()
        model.set_attributes(**mode)
        before = jax.tree.leaves(model)
        with self.assertRaisesRegex(ValueError, _PASS_TO_RUN):
            jk.prepare(hold(model))(_X)
        self.assertEqual([*map(id, jax.tree.leaves(model))], [*map(id, before)])

    def test_bound_rngs_are_refused(self):
        with self.assertRaisesRegex(ValueError, _PASS_TO_RUN):
            jk.prepare(lambda rngs, x: x + rngs.normal(x.shape), nnx.Rngs(0))(_X)

    def test_what_is_shared_stays_shared(self):
        def function(first, second, x):
            return first is second["again"], first.linear.kernel is second["kernel"]

        model = _Net()
        run = jk.prepare(function, model, {"again": model, "kernel": model.linear.kernel})
        self.assertEqual(run(_X), (True, True))

    @parameterized.parameters(lambda run: run, nnx.jit)
    def test_objects_passed_to_run_change_as_under_nnx_jit(self, outer):
        def function(dropout, x, model, rngs, *, again):
            y = dropout(model(x), rngs=rngs) + again.normal(x.shape)
            return y, model.linear

        def results(run):
            model, rngs = _Records(), nnx.Rngs(1)
            model.train()
            ys, returned = zip(*(run(_X, model, rngs, again=rngs) for _ in range(3)), strict=True)
            self.assertIs(returned[-1], model.linear)
            return ys, jax.tree.leaves(nnx.state((model, rngs), nnx.Not(nnx.RngKey)))

        dropout = nnx.Dropout(0.5)
        ours = results(outer(jk.prepare(function, dropout)))
        jax.tree.map(_assert_close, ours, results(nnx.jit(functools.partial(function, dropout))))

    def test_an_executable_cannot_change_its_arguments(self):
        run = jk.prepare(lambda x, rngs: x + rngs.normal(x.shape))
        with self.assertRaisesRegex(TypeError, "cannot change the NNX objects"):
            run.lower(_X, nnx.Rngs(0))

    def test_accelerate_changes_a_module_in_a_partial_but_not_in_a_closure(self):
        ours, theirs = _Net(), _Net()
        ours.train(), theirs.train()
        for fast in functools.partial(ours), functools.partial(_Net.__call__, ours):
            _assert_close(jk.accelerate(fast)(_X), theirs(_X), rtol=1e-5)
        with self.assertRaises(errors.TraceContextError) as caught:
            jk.accelerate(lambda x: ours(x))(_X)
        self.assertIn("only the NNX objects passed to it", caught.exception.__notes__[-1])


class _Compact(nn.Module):
    @nn.compact
    def __call__(self, x, dropout=False, norm=False):
        x = nn.BatchNorm(use_running_average=not norm)(nn.Dense(4)(x))
        return nn.Dropout(0.5, deterministic=not dropout)(x)


class _WithSetup(nn.Module):
    def setup(self):
        self.inner = _Compact()

    def __call__(self, x, **modes):
        return self.inner(x, **modes)


@parameterized.parameters(_Compact, _WithSetup)
class LinenTest(parameterized.TestCase):
    def test_a_bound_module(self, kind):
        variables = kind().init(jax.random.key(0), _X)
        model = kind().bind(variables)
        run = jk.prepare(model)
        for x in _X[:3], _X:
            expected = model(x)
            _assert_close(run(x), expected)
        params = model.variables["params"]
        params.get("inner", params)["Dense_0"]["bias"] += 1
        _assert_close(run(_X), expected)
        with self.assertRaisesRegex(ValueError, _PASS_IN_WEIGHTS):
            run(_X[:2])

    def test_a_bound_module_in_training_is_refused(self, kind):
        for mode in "dropout", "norm":
            variables = kind().init(key := jax.random.key(0), _X)
            model = kind().bind(variables, rngs={"dropout": key}, mutable="batch_stats")
            with self.assertRaisesRegex(ValueError, _PASS_TO_RUN):
                jk.prepare(model)(_X, **{mode: True})

    def test_apply_may_return_new_state(self, kind):
        variables = kind().init(key := jax.random.key(0), _X)
        apply = functools.partial(kind().apply, dropout=True, norm=True, mutable="batch_stats")
        run = jk.prepare(apply, variables)
        for rngs in jax.random.split(key):
            expected = jax.jit(apply)(variables, _X, rngs=rngs)
            jax.tree.map(_assert_close, run(_X, rngs=rngs), expected)


class EquinoxTest(parameterized.TestCase):
    @parameterized.parameters(lambda m: m, lambda m: m.__call__, eqx.filter_jit)
    def test_a_module_is_kept(self, hold):
        model = eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0))
        run, expected = jk.prepare(hold(model)), model(_X[0])
        for array in jax.tree.leaves(eqx.filter(model, eqx.is_array)):
            array.delete()
        _assert_close(run(_X[0]), expected)

    def test_state_may_be_bound_or_passed(self):
        def step(norm, state, x):
            return jax.vmap(norm, (0, None), (0, None), "batch")(x, state)

        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch")
        bound, passed = jk.prepare(step, norm, state), jk.prepare(step, norm)
        for x in _X, _X[:3]:
            expected = eqx.filter_jit(step)(norm, state, x)
            jax.tree.map(_assert_close, [bound(x), passed(state, x)], [expected] * 2)


if __name__ == "__main__":
    absltest.main()
