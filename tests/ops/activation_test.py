"""The activations: accuracy over each type's whole range, kinks, limits and parameters."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_NAMES = ("relu", "relu6", "leaky_relu", "sigmoid", "tanh", "swish", "exp")
_PARAMETERS = (("relu6", "threshold"), ("leaky_relu", "negative_slope"), ("swish", "beta"))
NAN, INF = np.nan, np.inf


def _whole_range(dtype):
    """Every value of a 16-bit type; of a wider one, a sweep through every binade and around 0."""
    info = jnp.finfo(dtype)
    if info.bits == 16:
        return np.arange(2**16, dtype=np.uint16).view(dtype)
    magnitudes = np.geomspace(float(info.tiny), float(info.max) / 2, 4000)
    special = [0, NAN, INF, -INF, info.max, info.min]
    return np.concatenate([magnitudes, -magnitudes, np.linspace(-110, 110, 8001), special]).astype(
        dtype
    )


def _slopes(function, values, dtype="float32"):
    return jax.jit(jax.vmap(jax.grad(function)))(np.array(values, dtype))


class ActivationTest(support.TestCase):
    @parameterized.product(name=_NAMES, dtype=support.FLOAT_TYPES)
    def test_values_over_the_whole_range(self, name, dtype):
        self.enable(dtype)
        x, info = _whole_range(dtype), jnp.finfo(dtype)
        y, expected = getattr(jk, name)(x), getattr(jk.reference, name)(x)
        self.assertEqual(y.dtype, x.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            expected = np.where(np.isinf(expected.astype(dtype)), expected * INF, expected)
        wide = np.finfo("float64" if dtype == "float64" else "float32")
        np.testing.assert_allclose(
            support.widen(y),
            expected,
            rtol=support.TOLERANCES[dtype].rounding + 8 * float(wide.eps),
            # XLA flushes subnormals to 0.
            atol=max(float(wide.tiny), float(info.smallest_subnormal)),
        )

    @parameterized.product(name=_NAMES, dtype=["float32", "bfloat16"])
    def test_gradients(self, name, dtype):
        x = support.random((3, 50), dtype, scale=4)
        self.assert_matches(getattr(jk, name), getattr(jk.reference, name), {"x": x})

    @parameterized.parameters(*_PARAMETERS)
    def test_parameters_are_traced_and_differentiable(self, name, parameter):
        arrays = {"x": support.random((3, 50), scale=4), parameter: np.array(1.7, np.float32)}
        self.assert_matches(getattr(jk, name), getattr(jk.reference, name), arrays)

    @parameterized.parameters(*_PARAMETERS)
    def test_a_new_parameter_needs_no_new_trace(self, name, parameter):
        x = support.random((5,), "float16", scale=4)
        function = functools.partial(getattr(jk, name), x)
        self.assert_traced_once(function, {}, {parameter: 2}, {parameter: np.float32(0.5)})

        chex.clear_trace_counter()
        jitted = jax.jit(chex.assert_max_traces(lambda p: function(**{parameter: p}), n=1))
        for value in (0.5, 2.0):
            expected = getattr(jk.reference, name)(x, **{parameter: value})
            self.assertEqual(jitted(value).dtype, x.dtype)
            support.assert_close(jitted(value), expected)

    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(*_NAMES)
    def test_any_shape(self, name):
        for x in (-0.5, support.random((0, 3)), support.random((2, 1, 3, 1, 2, 2))):
            support.assert_close(self.variant(getattr(jk, name))(x), getattr(jk.reference, name)(x))

    @parameterized.parameters("relu", "relu6", "leaky_relu")
    def test_derivatives_at_kinks_are_those_of_jax(self, name):
        kinks = [-INF, -1, -0.0, 0, 1, 6, 7, INF]
        np.testing.assert_array_equal(*(_slopes(getattr(m, name), kinks) for m in (jk, jax.nn)))

    @parameterized.product(
        [
            {"name": "sigmoid", "values": (0, 1), "slopes": (0, 0)},
            {"name": "tanh", "values": (-1, 1), "slopes": (0, 0)},
            {"name": "swish", "values": (0, None), "slopes": (0, 1)},
        ],
        dtype=["float32", "float16"],
    )
    def test_nothing_overflows_far_from_zero(self, name, values, slopes, dtype):
        function, far = getattr(jk, name), np.array([100, jnp.finfo(dtype).max, INF], dtype)
        for x, value, slope in zip((-far, far), values, slopes, strict=True):
            np.testing.assert_allclose(function(x), x if value is None else value, atol=1e-30)
            np.testing.assert_allclose(_slopes(function, x, dtype), slope, atol=1e-30)
            np.testing.assert_allclose(_slopes(jax.grad(function), x, dtype), 0, atol=1e-30)

    @parameterized.parameters(("relu6", "bool"), ("swish", "float32"))
    def test_the_backward_pass_keeps_one_array(self, name, dtype):
        _, pull = jax.vjp(getattr(jk, name), jnp.ones(99))
        self.assertEqual([a.dtype.name for a in jax.tree.leaves(pull) if a.size == 99], [dtype])

    def test_swish_does_not_underflow_with_its_gate(self):
        x = np.float32([-88, -91.5, -1e6, -1e30]).reshape(-1, 1)
        for value, beta in zip(x, np.float32([1, 1, 2**-14 * 1.5, 2**-93]), strict=True):
            expected = jk.reference.swish(value, beta=beta)
            self.assertGreater(abs(expected), np.finfo(np.float32).tiny)
            support.assert_close(jk.swish(value, beta=beta), expected)

    def test_a_fixed_beta_stays_out_of_the_tangent(self):
        x = np.float32([-1e30, 1e30])
        _, tangent = jax.jvp(functools.partial(jk.swish, beta=0), [x], [np.ones_like(x)])
        np.testing.assert_array_equal(tangent, 0.5)

    def test_a_large_cotangent_does_not_overflow_swish(self):
        x = np.float32([-1e30, 1e30])
        gradient, of_beta = jax.grad(lambda x, b: jk.swish(x, beta=b).sum() * 1e30, (0, 1))(x, 2.0)
        np.testing.assert_array_equal(gradient, np.float32([0, 1e30]))
        self.assertEqual(of_beta, 0)

    @parameterized.parameters(
        (0, [-INF, -0.5, INF]), (-1, [-INF, -1 / (1 + np.exp(-1)), 0]), (1e30, [0, 0, INF])
    )
    def test_limits_of_swish(self, beta, expected):
        for swish in (jk.swish, jk.reference.swish):
            support.assert_close(swish(np.float32([-INF, -1, INF]), beta=beta), expected, "float32")

    @parameterized.parameters(*_NAMES)
    def test_refuses_what_is_not_a_float_array(self, name):
        functions = getattr(jk, name), getattr(jk.reference, name)
        self.assert_refused(TypeError, "x has type int32", functions, np.int32([1]))
        self.assert_refused(TypeError, "x has type complex64", functions, np.complex64([1]))
        self.assert_refused(TypeError, "x must be a JAX or NumPy array, got list", functions, [1.0])

    @parameterized.parameters(*_PARAMETERS)
    def test_refuses_parameters(self, name, parameter):
        functions = getattr(jk, name), getattr(jk.reference, name)
        for error, pattern, value in (
            (ValueError, r"must be a scalar.*\(2,\)", np.ones(2)),
            (TypeError, "must be a number, got None", None),
            (TypeError, "must be a real number.*complex64", np.complex64(1)),
        ):
            self.assert_refused(
                error, f"{parameter} {pattern}", functions, 1.0, **{parameter: value}
            )


if __name__ == "__main__":
    absltest.main()
