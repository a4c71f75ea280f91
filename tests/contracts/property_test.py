"""Drawn calls of every public function match the reference, or are refused in our own words.

Most small calls are only traced. `JAXKERNELS_TEST_SAMPLES` multiplies them, and reseeds them.
The large ones run the native kernels: `JAXKERNELS_NATIVE_PROGRAMS` programs of each operator, each
on `JAXKERNELS_NATIVE_INPUTS` inputs. With `-n 0 -s`, that test ends by counting its calls.
"""

import collections
import dis
import functools
import itertools
import os
import pathlib
import random
import re
import tempfile
import warnings

import hypothesis
import jax
import native_calls
import numpy as np
import property_draws as draws
import property_front_ends
import support
from absl.testing import absltest, parameterized
from hypothesis import strategies as st

import jaxkernels as jk

# Hypothesis keeps caches in its home, even without a database.
_HOME = tempfile.TemporaryDirectory()
hypothesis.configuration.set_hypothesis_home_dir(_HOME.name)

_BUILDERS = draws.CORE | draws.LAYOUT | property_front_ends.FRONT_ENDS
_SPOILED_FOR_EACH_LEGAL = 5
_NATIVE_PROGRAMS = int(os.environ.get("JAXKERNELS_NATIVE_PROGRAMS", support.SAMPLES))
_NATIVE_INPUTS = int(os.environ.get("JAXKERNELS_NATIVE_INPUTS", len(native_calls.KINDS)))
_PACKAGE = pathlib.Path(jk.__file__).parent


def _settings(examples, name):
    settings = hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        # Shrinking would trace hundreds of calls that are small already.
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: hypothesis.seed(f"{name} {support.SAMPLES}")(settings(test))


def _outcome(function, call):
    """What `function()` returns, or `None` and its refusal, which has to be ours."""
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            return function(), None
    except (TypeError, ValueError) as error:
        last = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        code = last.tb_frame.f_code
        is_raise = dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        if not (is_raise and pathlib.Path(code.co_filename).is_relative_to(_PACKAGE)):
            raise AssertionError(f"{call} fails with an error that is not ours: {error}") from error
        return None, error


def _traced(call):
    return _outcome(lambda: jax.eval_shape(lambda: call.function(**call.arguments)), call)


def _shapes(result):
    return [np.shape(leaf) for leaf in jax.tree.leaves(result)]


def _names(error, names):
    return any(re.search(rf"\b{name}\b", str(error)) for name in names)


def check_legal(call):
    result, error = _traced(call)
    assert error is None, f"{call} is legal, but: {error}"
    assert _shapes(result)[0] == call.shape, f"{call} gives {result}, not {call.shape}"
    assert _shapes(result) == _shapes(call.reference(**call.arguments)), call


def check_takes_parameters(call):
    wrapped = {name: support.Wrapper(array) for name, array in _float_arrays(call).items()}
    result = jax.eval_shape(lambda: call.function(**call.arguments | wrapped))
    assert _shapes(result)[0] == call.shape, call


def check_spoiled(call, name, kind, *, has_reference):
    """Returns whether the call was accepted and can be compared with the reference."""
    result, error = _traced(call)
    if error is not None:
        # Of two arguments that do not fit together, either may get the blame.
        blamed = [name] if kind == "nonsense" else call.arguments
        assert _names(error, blamed), f"{call} is refused without naming {name}: {error}"
    is_ignored = (call.function.__name__, name) in _IGNORED
    assert error or kind != "nonsense" or is_ignored, f"{call} is accepted"
    # The reference has no precision, and takes too long over huge windows and outputs.
    if not has_reference or name == "precision" or kind == "huge":
        return False
    expected, refusal = _outcome(lambda: call.reference(**call.arguments), call)
    assert str(error) == str(refusal), f"{call}: {error}, but the reference says: {refusal}"
    assert _shapes(result) == _shapes(expected), call
    return error is None


# What a framework does not read in some modes, neither do we.
_IGNORED = {("Resize", "roi"), ("deformable_conv", "mask")}


def _float_arrays(call):
    return {
        name: value
        for name, value in call.arguments.items()
        if name in draws.ARRAYS and isinstance(value, np.ndarray) and value.dtype.kind not in "iu"
    }


def check_values(call):
    arrays = _float_arrays(call)
    run = jax.jit(
        lambda arrays: call.function(**call.arguments | arrays),
        compiler_options={"xla_backend_optimization_level": 0},
    )
    results = map(jax.tree.leaves, (run(arrays), call.reference(**call.arguments)))
    for actual, expected in zip(*results, strict=True):
        # The inputs are of order 1, and so is what a sum may lose, however much it cancels.
        flat = (np.append(support.widen(y), 1) for y in (actual, expected))
        support.assert_close(*flat, actual.dtype, what=repr(call))


def _gives_values(call):
    """An empty batch, or a result of zeros, would agree with almost any code."""
    return support.widen(jax.tree.leaves(call.reference(**call.arguments))[0]).any()


def _one_that_gives_values(name):
    settings = hypothesis.settings(database=None, phases=[hypothesis.Phase.generate])
    calls = draws.legal(_BUILDERS[name])
    return hypothesis.find(calls, _gives_values, settings=settings, random=random.Random(name))


class PropertyTest(support.TestCase):
    def setUp(self):
        super().setUp()
        # The filter hides JAX's own frames, and with them who raised an error.
        self.configure("jax_traceback_filtering", "off")
        self.enter_context(jax.default_matmul_precision("highest"))
        if support.SAMPLES > 1:
            self.addCleanup(jax.clear_caches)

    def test_every_public_function_is_drawn(self):
        self.assertCountEqual(draws.CORE, jk.reference.__all__)
        self.assertCountEqual(jk.compat.mnn.__all__, ["conv3d"])
        with self.assertRaisesRegex(ValueError, "op_type must be one of") as refusal:
            jk.compat.onnx.run_node("", [], {}, opset=29)
        listed = re.findall(r"[A-Z]\w+", str(refusal.exception))
        self.assertCountEqual(property_front_ends.ONNX_OPERATORS, listed)

    @parameterized.named_parameters((f"_{name}", name) for name in _BUILDERS)
    def test_drawn_calls(self, name):
        is_core = name in draws.CORE
        accepted = []

        @_settings((4 if is_core else 2) * support.SAMPLES, name)
        @hypothesis.given(draws.legal(_BUILDERS[name]), st.data())
        def run(call, data):
            check_legal(call)
            accepted.append(call)
            for _ in range(_SPOILED_FOR_EACH_LEGAL):
                spoiled = data.draw(draws.spoiled(call))
                if check_spoiled(*spoiled, has_reference=is_core):
                    accepted.append(spoiled[0])

        run()
        # Hypothesis starts with the simplest call, so take the latest.
        self.assertGreater(len(accepted), support.SAMPLES)
        latest = accepted[-support.SAMPLES :]
        if not any(map(_gives_values, latest)):
            latest.append(_one_that_gives_values(name))
        check_takes_parameters(accepted[0])
        for call in latest:
            check_values(call)


class NativeTest(support.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.calls = collections.Counter()

    @classmethod
    def tearDownClass(cls):
        print(f"\n{cls.calls.total()} calls passed. By their gradients' oracle: {dict(cls.calls)}")
        super().tearDownClass()

    @parameterized.named_parameters(
        (f"_{name}_{number}", name, number)
        for number, name in itertools.product(range(_NATIVE_PROGRAMS), native_calls.OPERATORS)
    )
    def test_hard_data(self, name, number):
        if _NATIVE_PROGRAMS > 1:
            self.addCleanup(jax.clear_caches)
        program = native_calls.Program(name, number)
        self.assertNotEmpty(program.kernels)
        if name in ("conv2d", "conv3d") and number == 0:
            self.assertIn("winograd", program.kernels[0])
        self.calls.update(program.run(_NATIVE_INPUTS))


def _call(function, reference=jk.reference.relu):
    return draws.Call(function, {"x": np.float32([-1, 2])}, (2,), reference)


class ChecksTest(support.TestCase):
    """The checks above can fail."""

    def test_a_wrong_value(self):
        with self.assertRaisesRegex(AssertionError, "Not equal"):
            check_values(_call(jk.leaky_relu))

    def test_an_outlier_hides_no_error_elsewhere(self):
        spiked, plain = np.float32([1e8, 1, 2]), np.float32([0, 1, 2])
        with self.assertRaisesRegex(AssertionError, "away from the outliers"):
            native_calls.assert_result(spiked + 0.01, spiked, plain, (spiked, plain), "y")

    def test_a_refused_parameter(self):
        with self.assertRaises(TypeError):
            check_takes_parameters(_call(lambda x: jax.lax.neg(x + 0)))

    def test_a_wrong_shape(self):
        with self.assertRaisesRegex(AssertionError, r"not \(2,\)"):
            check_legal(_call(lambda x: jk.relu(x[:1])))

    @parameterized.parameters(
        ("not ours", lambda x: jk.relu(x).reshape(3), "x"),
        ("is accepted", jk.relu, "x"),
        ("without naming size", functools.partial(jk.relu6, threshold="six"), "size"),
    )
    def test_a_wrong_refusal(self, pattern, function, name):
        with self.assertRaisesRegex(AssertionError, pattern):
            check_spoiled(_call(lambda x: function(x)), name, "nonsense", has_reference=False)


if __name__ == "__main__":
    absltest.main()
