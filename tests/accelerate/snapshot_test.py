"""`run` gives what the function would have given at `prepare`, or an error with the way out."""

import collections
import dataclasses
import enum
import functools
import itertools
import random
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized

import jaxkernels as jk

_Part = enum.Enum("_Part", "WEIGHT BIAS")
_ONE, _TWO = np.ones((1, 2), np.float32), np.ones((2, 2), np.float32)
_PASS_IN_WEIGHTS, _PASS_TO_RUN = r"in `weights`", r"`eval\(\)`.*`training=False`.*`Rngs`.* to `run`"
_GLOBALS = {}
_context = jax.make_user_context(1)


@dataclasses.dataclass
class _Layer:
    weight: object

    def __call__(self, x):
        return self.scaled(x)

    def scaled(self, x):
        return x * self.weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Tree(_Layer):
    pass


class _Slotted:
    __slots__ = ("weight",)


class _Forwarding:
    def __init__(self, items):
        self._items = items

    def __getattr__(self, name):
        return self._items[name]


class _Dictionary(dict):
    pass


class _Opaque:
    """Holds a value where only running the function reveals it."""

    def __init__(self, value):
        self.frames = self._frames(value)
        next(self.frames)

    def _frames(self, value):
        while True:
            given = yield value
            value = value if given is None else given


def _by_attribute(owner, function):
    return function, functools.partial(setattr, owner, "weight")


def _by_item(owner, weight, key="weight"):
    owner[key] = weight
    return (lambda x: x * owner[key]), functools.partial(owner.__setitem__, key)


# Each of these gives a function that multiplies by `weight`, and a way to replace that.


def _in_an_object(weight):
    return _by_attribute(layer := _Layer(weight), layer)


def _in_an_object_that_holds_its_method(weight):
    layer = _Layer(weight)
    layer.forward = layer.scaled
    return _by_attribute(layer, lambda x: layer.forward(x))


def _in_a_namespace(weight):
    model = types.SimpleNamespace(layers=[_Layer(weight)])
    return _by_attribute(model.layers[0], lambda x: model.layers[0](x))


def _in_a_slot(weight):
    (owner := _Slotted()).weight = weight
    return _by_attribute(owner, lambda x: x * owner.weight)


def _in_a_class(weight):
    kind = type("Model", (), {"weight": weight})
    model = kind()
    return _by_attribute(kind, lambda x: x * model.weight)


def _under_a_computed_name(weight):
    layer, name = _Layer(weight), "weight"
    return _by_attribute(layer, lambda x: x * getattr(layer, name))


def _behind_getattr(weight):
    model = _Forwarding(items := {})
    return (lambda x: x * model.weight), _by_item(items, weight)[1]


def _in_a_dictionary_subclass(weight):
    return _by_item(_Dictionary(), weight)


def _in_a_user_dictionary(weight):
    return _by_item(collections.UserDict(), weight)


def _in_a_cycle(weight):
    model = {}
    model["parent"] = model
    return _by_item(model, weight)


def _under_unsortable_keys(weight):
    return _by_item({_Part.BIAS: 0}, weight, _Part.WEIGHT)


def _in_a_global(weight):
    return (lambda x: x * _GLOBALS["weight"]), _by_item(_GLOBALS, weight)[1]


def _in_a_module(weight):
    (module := types.ModuleType("settings")).weight = weight
    return _by_attribute(module, lambda x: x * module.weight)


def _in_a_cell(weight):
    def replace(new):
        nonlocal weight
        weight = new

    return (lambda x: x * weight), replace


def _in_a_jitted_closure(weight):
    function, replace = _in_a_cell(weight)
    return jax.jit(function), replace


def _in_a_keyword_default(weight):
    def function(x, *, weight=weight):
        return x * weight

    return function, functools.partial(function.__kwdefaults__.__setitem__, "weight")


_HOLDERS = [value for name, value in globals().items() if name.startswith(("_in", "_un", "_be"))]


class ChangesTest(parameterized.TestCase):
    @parameterized.product(holder=_HOLDERS, kind=["jax", "numpy", "in place", "number"])
    def test_a_change_to_what_the_function_holds_is_never_read(self, holder, kind):
        make = {"jax": jnp.array, "number": lambda values: values[0]}.get(kind, np.float32)
        function, replace = holder(weight := make([2.0, 2.0]))
        called, not_called = jk.prepare(function), jk.prepare(function)
        np.testing.assert_array_equal(called(_ONE), 2 * _ONE)
        if kind == "in place":
            weight[:] = 5
        else:
            replace(make([5.0, 5.0]))
        np.testing.assert_array_equal(called(_ONE), 2 * _ONE)
        np.testing.assert_array_equal(jax.jit(called)(_ONE), 2 * _ONE)
        for run, x in (called, _TWO), (not_called, _TWO):
            with self.assertRaisesRegex(ValueError, _PASS_IN_WEIGHTS):
                run(x)

    @parameterized.product(jit=[False, True], weak=[False, True])
    def test_a_deleted_array_of_a_closure(self, jit, weak):
        weight = jnp.full(2, 2.0, None if weak else float)
        run = jk.prepare((jax.jit if jit else lambda f: f)(lambda x: x * weight))
        run(_ONE)
        weight.delete()
        np.testing.assert_array_equal(jax.vmap(run)(_ONE[None]), 2 * _ONE[None])
        with self.assertRaisesRegex(ValueError, _PASS_IN_WEIGHTS):
            run(_TWO)

    def test_a_numpy_scalar_that_is_changed_in_place(self):
        weight = np.array(2, np.float32)
        run = jk.prepare(jax.jit(lambda x: x * weight))
        run(_ONE)
        weight[...] = 5
        np.testing.assert_array_equal(jax.jit(run)(_ONE), 2 * _ONE)

    @parameterized.parameters(False, True)
    def test_a_pytorch_tensor_that_is_changed_in_place(self, requires_grad):
        torch = pytest.importorskip("torch")
        weight = torch.ones(1, requires_grad=requires_grad)
        run = jk.prepare(lambda weight, x: x * weight.detach().numpy(), weight)
        np.testing.assert_array_equal(run(_ONE), _ONE)
        weight.detach().mul_(5)
        np.testing.assert_array_equal(run(_ONE), _ONE)
        with self.assertRaisesRegex(ValueError, "has changed"):
            run(np.ones(7, np.float32))

    def test_a_flag_and_a_longer_list(self):
        options, weights = {"negate": False}, [2.0]
        runs = (
            jk.prepare(lambda x: -x if options["negate"] else x),
            jk.prepare(lambda x: x * sum(weights)),
        )
        options["negate"] = True
        weights.append(3.0)
        for run, name in zip(runs, ("options", "weights"), strict=True):
            with self.assertRaisesRegex(ValueError, f"`{name}` has changed"):
                run(_ONE)

    @parameterized.parameters(jax.jit, lambda f: f)
    def test_arrays_that_only_tracing_reveals_are_those_of_the_first_call(self, wrap):
        hidden = _Opaque(jnp.full(2, 2.0))
        run = jk.prepare(wrap(lambda x: x * next(hidden.frames)))
        run(_ONE), run(_TWO)
        hidden.frames.send(jnp.full(2, 5.0))
        np.testing.assert_array_equal([*run(_ONE), *run(_TWO)], np.full((3, 2), 2))
        with self.assertRaisesRegex(ValueError, _PASS_IN_WEIGHTS):
            run(np.ones((3, 2), np.float32))

    def test_a_table_may_depend_on_the_shape(self):
        run = jk.prepare(jax.jit(lambda x: x * np.full(2, len(x), np.float32)))
        np.testing.assert_array_equal([*run(_ONE), *run(_TWO)], [[1, 1], [2, 2], [2, 2]])

    def test_what_the_function_does_not_read_may_change(self):
        server = _Layer(jnp.full(2, 2.0))
        server.requests, server.last = 0, _ONE
        server.run = jk.prepare(server.scaled)
        for x in _ONE, _TWO:
            server.requests += 1
            server.last = server.run(x)
            np.testing.assert_array_equal(server.last, 2 * x)


class WeightsTest(parameterized.TestCase):
    @parameterized.product(
        bind=[
            lambda tree: (tree,),
            lambda tree: (tree.scaled,),
            lambda tree: (functools.partial(tree.scaled),),
            lambda tree: (jax.tree_util.Partial(_Tree.scaled, tree),),
            lambda tree: (_Tree.scaled, tree),
            lambda tree: (lambda trees, x: trees["a"][0](x), {"a": [tree]}),
        ],
        make=[jnp.float32, np.float32, np.float64, lambda values: jnp.full(2, values[0])],
    )
    def test_weights_and_pytree_models_are_kept(self, bind, make):
        tree = _Tree(make([2.0, 2.0]))
        run = jk.prepare(*bind(tree))
        if isinstance(tree.weight, np.ndarray):
            tree.weight[:] = 5
        else:
            jax.jit(lambda w: w + 3, donate_argnums=0)(tree.weight)
            tree.weight.is_deleted() or tree.weight.delete()
        tree.weight = None
        np.testing.assert_array_equal([*run(_ONE), *run(_TWO)], np.full((3, 2), 2))

    def test_a_weak_weight_stays_weak_and_a_key_is_kept(self):
        def noisy(weight, key, x):
            return x * weight + jax.random.bernoulli(key, shape=x.shape)

        weights, x = (jnp.full(16, 0.1), jax.random.key(0)), jnp.ones(16, jnp.bfloat16)
        run, expected = jk.prepare(noisy, *weights), jax.jit(noisy)(*weights, x)
        for weight in weights:
            weight.delete()
        for result in run(x), jax.jit(run)(x):
            np.testing.assert_array_equal(result, expected, strict=True)

    def test_a_dictionary_of_layers_keeps_its_order(self):
        def horner(layers, x):
            for weight in layers.values():
                x = x * 10 + weight
            return x

        layers = {"layer9": jnp.float32(1), "layer10": np.array(2, np.float32)}
        self.assertEqual(jk.prepare(horner, layers)(0.0), 12)
        self.assertEqual(jk.prepare(lambda x: horner(layers, x))(0.0), 12)

    def test_a_container_that_is_held_twice_or_by_itself_stays_one(self):
        shared = {"weight": jnp.ones(2)}
        self.assertTrue(jk.prepare(lambda a, b, x: a is b, shared, shared)(_ONE))
        shared["self"] = shared
        self.assertTrue(jk.prepare(lambda a, x: a["self"] is a, shared)(_ONE))


class StateTest(parameterized.TestCase):
    @parameterized.parameters(False, True)
    def test_a_hook_may_write_what_the_model_then_reads(self, in_weights):
        features = {}

        def hook(y):
            features["stem"] = y

        def model(features, x):
            hook(x * 2)
            return features["stem"] + 1

        model(features, _ONE * 7)
        run = jk.prepare(*((model, features) if in_weights else (lambda x: model(features, x),)))
        for x in _ONE, _ONE * 3, _TWO:
            model(features, x * 9)
            np.testing.assert_array_equal(run(x), x * 2 + 1)

    def test_counters_logs_and_caches_are_no_state(self):
        count, log, tables = 0, [], {}

        def model(x):
            nonlocal count
            count += 1
            log.append(x.shape)
            return x * 2

        def cached(x):
            if x.shape not in tables:
                tables[x.shape] = np.full(x.shape, 2, np.float32)
            return x * tables[x.shape]

        for run in jk.prepare(model), jk.prepare(cached):
            for x in _ONE, _TWO, _ONE:
                np.testing.assert_array_equal(run(x), x * 2)
                log.clear()
        self.assertEqual(count, 2)

    @parameterized.parameters(
        "numpy", "python", "generator", "iterator", "counter", "key", "mean", "ref"
    )
    def test_state_in_a_closure_is_refused(self, kind):
        generator, numbers = np.random.default_rng(0), itertools.count()
        state = types.SimpleNamespace(step=0, key=jax.random.key(0), mean=jnp.zeros(2))
        ref = jax.new_ref(jnp.zeros(2))

        def counter(x):
            state.step += 1
            return x * state.step

        def key(x):
            state.key, own = jax.random.split(state.key)
            return x + jax.random.normal(own)

        def mean(x):
            state.mean += x[0]
            return x

        def accumulate(x):
            ref[...] += x[0]
            return ref[...]

        run = jk.prepare(
            {
                "numpy": lambda x: x + np.random.rand(2),  # noqa: NPY002
                "python": lambda x: x + random.random(),
                "generator": lambda x: x + generator.random(),
                "iterator": lambda x: x + next(numbers),
                "counter": counter,
                "key": key,
                "mean": mean,
                "ref": jax.jit(accumulate),
            }[kind]
        )
        for _ in range(2):
            with self.assertRaisesRegex(ValueError, _PASS_TO_RUN):
                run(_ONE)

    def test_state_in_the_weights_is_refused(self):
        def noisy(state, x):
            state["key"], own = jax.random.split(state["key"])
            return x + jax.random.normal(own)

        def counting(state, x):
            state["step"] += 1
            return x * state["step"]

        for function in noisy, counting:
            with self.assertRaisesRegex(ValueError, _PASS_TO_RUN):
                jk.prepare(function, {"key": jax.random.key(0), "step": 0})(_ONE)

    def test_state_that_equals_another_weight_is_refused(self):
        def running(state, x):
            state["mean"] = state["mean"] + x
            return x + state["shift"]

        state = {"mean": np.zeros(2, np.float32), "shift": np.zeros(2, np.float32)}
        with self.assertRaisesRegex(ValueError, _PASS_TO_RUN):
            jk.prepare(functools.partial(running, state))(_ONE)

    def test_a_ref_among_the_weights_is_kept_and_one_that_is_passed_is_changed(self):
        def accumulate(weight, total, x):
            total[...] += x * weight[...]
            return total[...]

        weight, total = jax.new_ref(jnp.full((1, 2), 2.0)), jax.new_ref(jnp.zeros((1, 2)))
        run = jk.prepare(accumulate, weight)
        weight[...] = jnp.zeros((1, 2))
        results = [run(total, _ONE), jax.jit(run)(total, _ONE), total[...]]
        np.testing.assert_array_equal(results, [2 * _ONE, 4 * _ONE, 4 * _ONE])

    def test_a_ref_in_a_closure(self):
        weight = jax.new_ref(jnp.full((1, 2), 2.0))
        run = jk.prepare(lambda x: x * weight[...])
        run(_ONE)
        weight[...] = jnp.zeros((1, 2))
        np.testing.assert_array_equal(run(_ONE), 2 * _ONE)
        with self.assertRaisesRegex(ValueError, _PASS_IN_WEIGHTS):
            run(_TWO)


class ArgumentsTest(parameterized.TestCase):
    def test_an_object_with_arrays_is_refused(self):
        run, (slotted := _Slotted()).weight = jk.prepare(lambda layer, x: x), jnp.ones(2)
        foreign = type("Tensor", (), {"__array__": lambda _: np.ones(2)})()
        for argument in _Layer(_ONE), slotted, _Dictionary(a=_ONE), _in_a_cell(_ONE)[0], foreign:
            with self.assertRaisesRegex(TypeError, "holds arrays.*Make it a pytree"):
                run(argument, _ONE)
        with self.assertRaisesRegex(TypeError, "neither an array nor hashable"):
            run(_Layer(2), _ONE)

    def test_numpy_flags_and_enums_are_static_under_any_name(self):
        modes = enum.IntEnum("Mode", ["PLAIN", "DOUBLE"])

        def model(x, mode, self):
            return 2 * x if mode is modes.DOUBLE and self else x

        np.testing.assert_array_equal(
            jk.prepare(model)(_ONE, modes.DOUBLE, self=np.True_), 2 * _ONE
        )

    def test_a_static_object_may_change_between_calls(self):
        run, options = jk.prepare(lambda options, x: x * options.weight[0]), _Slotted()
        options.weight = [0]
        for options.weight[0] in 2, 3, 2:
            np.testing.assert_array_equal(run(options, _ONE), options.weight[0] * _ONE)

    def test_equal_static_values_share_a_program(self):
        options = dataclasses.make_dataclass("Options", ["sizes"], frozen=True)
        run = jk.prepare(lambda options, activation, x: activation(x * options.sizes[0]))
        programs = {run.program(options((n, 1)), jax.nn.relu, _ONE)[0] for n in (2, 2, 3)}
        self.assertLen(programs, 2)

    def test_weak_types(self):
        run, x = jk.prepare(jnp.multiply), jnp.ones(2, jnp.bfloat16)
        for scale in 2.0, jnp.float32(2), 2:
            np.testing.assert_array_equal(run(x, scale), jnp.multiply(x, scale), strict=True)

    def test_the_size_of_a_named_axis(self):
        run = jk.prepare(lambda x: x * jax.lax.psum(1, "b") + jax.lax.axis_index("b"))
        for size in 2, 6:
            result = jax.vmap(run, axis_name="b")(jnp.ones(size))
            np.testing.assert_array_equal(result, size + np.arange(size))

    @parameterized.parameters(
        (lambda: jax.enable_x64(True),),
        (lambda: jax.default_matmul_precision("highest"),),
        (lambda: jax.threefry_partitionable(False),),
        (lambda: jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ["rows"])),),
        (lambda: _context(3),),
    )
    def test_a_context_that_is_part_of_jits_key(self, context):
        def function(weight, x):
            settings = jax.config.jax_default_matmul_precision, jax.sharding.get_abstract_mesh()
            noise = jax.random.uniform(jax.random.key(0), [3], jnp.float32)
            return x * weight * _context.value * len(str(settings)), noise

        weight = np.full((1, 2), 1 + sys.float_info.epsilon)
        run = jk.prepare(function, weight)
        run(_ONE)
        with context():
            for ours, theirs in zip(run(_ONE), jax.jit(function)(weight, _ONE), strict=True):
                np.testing.assert_array_equal(ours, theirs, strict=True)


if __name__ == "__main__":
    absltest.main()
