"""`conv_general_dilated` against `lax`'s, and the programs in which it runs a native kernel."""

import functools
import inspect
import random
import re

import chex
import forms
import jax
import jax.numpy as jnp
import native_support
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk

_NHWC = ("NHWC", "HWIO", "NHWC")
# Too large to be left to XLA.
_LARGE = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": _NHWC}
_LARGE_ARRAYS = support.random((8, 12, 12, 16)), support.random((3, 3, 16, 16))


def _draw(seed, rank, *, dtype="float32", batch_groups=1, strided=True, dilated_input=False):
    """The arrays and options of a call, with the axes of each array in any order."""
    rng = random.Random(seed)

    def each_axis(*values):
        return [rng.choice(values) for _ in range(rank)]

    groups = 1 if batch_groups > 1 else rng.choice([1, 1, 2, 3])
    inputs, outputs = rng.randint(1, 3), rng.randint(1, 3) * groups * batch_groups
    strides = each_axis(1, 2, 3) if strided else each_axis(1)
    spreads = each_axis(1, 2, 3) if dilated_input else each_axis(1)
    if rank:
        strides[0], spreads[-1] = 1 + 2 * strided, 1 + dilated_input
    # XLA itself can abort on two taps at a stride of 2.
    kernel = [
        rng.choice([1, 3] if 2 in pair else [1, 2, 3])
        for pair in zip(strides, spreads, strict=True)
    ]
    padding = list(zip(each_axis(-1, 0, 1, 4), each_axis(-1, 0, 2), strict=True))
    shapes = (
        (2 * batch_groups, inputs * groups, *each_axis(7, 8)),
        (outputs, inputs, *kernel),
    )
    orders = [tuple(rng.sample(range(rank + 2), rank + 2)) for _ in range(3)]
    arrays = [
        np.moveaxis(support.random(shape, dtype, seed=seed), range(rank + 2), order)
        for shape, order in zip(shapes, orders, strict=False)
    ]
    return arrays, {
        "window_strides": strides,
        "padding": padding
        if dilated_input
        else rng.choice([padding, "SAME", "VALID", "SAME_LOWER"]),
        "lhs_dilation": spreads,
        "rhs_dilation": each_axis(1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(*orders),
        "feature_group_count": groups,
        "batch_group_count": batch_groups,
    }


def _both(**options):
    return [functools.partial(m.conv_general_dilated, **options) for m in (jk, lax)]


def _with_gradients(convolve, *arrays):
    y, pull = jax.vjp(convolve, *arrays)
    return y, *pull(support.random(y.shape, y.dtype, seed=1))


def _lowered(function, *arrays, platform="cpu"):
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()


class NativeTest(support.TestCase):
    @support.sampled(
        8,
        seed=range(8),
        rank=[1, 2, 3],
        transposed=[False, True],
        dtype=["float32", "float32", "bfloat16", "float16"],
    )
    def test_drawn_calls_and_their_gradients(self, seed, rank, transposed, dtype):
        arrays, options = _draw(
            seed, rank, dtype=dtype, strided=not transposed, dilated_input=transposed
        )
        ours, theirs = _both(**options)
        with forms.native():
            lowered = jax.jit(functools.partial(_with_gradients, ours)).lower(*arrays)
            compiled = lowered.compile()
        self.assertLen(native_support.kernels(lowered), 3)

        def exact(*arrays):
            y, pull = jax.vjp(theirs, *(array.astype("float32") for array in arrays))
            return y, *pull(support.random(y.shape, dtype, seed=1).astype("float32"))

        for actual, expected in zip(compiled(*arrays), jax.jit(exact)(*arrays), strict=True):
            self.assertEqual(actual.dtype, dtype)
            support.assert_close(actual, expected)

    @parameterized.parameters(False, True)
    def test_many_drawn_calls_on_the_xla_forms(self, transposed):
        self.compile_quickly()
        draws = [
            _draw(seed, 1 + seed % 3, strided=not transposed, dilated_input=transposed)
            for seed in range(100, 100 + 12 * support.SAMPLES)
        ]

        def run(all_arrays):
            return [
                [convolve(*arrays) for convolve in _both(**options)]
                for arrays, (_, options) in zip(all_arrays, draws, strict=True)
            ]

        with forms.cpu():
            results = jax.jit(run)([arrays for arrays, _ in draws])
        for (actual, expected), (_, options) in zip(results, draws, strict=True):
            support.assert_close(actual, expected, what=str(options))

    def test_a_wider_result_is_not_rounded(self):
        arrays = [array.astype(jnp.bfloat16) for array in _LARGE_ARRAYS]
        ours, theirs = _both(**_LARGE, preferred_element_type=jnp.float32)
        self.assertLen(native_support.kernels_of(ours, *arrays), 1)
        self.assertEqual(ours(*arrays).dtype, jnp.float32)
        support.assert_close(ours(*arrays), theirs(*arrays))

    def test_lax_defaults_to_channels_first(self):
        x, weight = _LARGE_ARRAYS
        arrays = np.moveaxis(x, -1, 1), support.weight_in("channels_first", weight)
        ours, theirs = _both(window_strides=(1, 1), padding="SAME")
        self.assertLen(native_support.kernels_of(ours, *arrays), 1)
        self.assertNotIn("stablehlo.transpose", _lowered(ours, *arrays))
        support.assert_close(ours(*arrays), theirs(*arrays))

    def test_while_constants_are_evaluated_at_compile_time(self):
        ours, theirs = _both(**_LARGE)
        with jax.ensure_compile_time_eval():
            support.assert_close(ours(*_LARGE_ARRAYS), theirs(*_LARGE_ARRAYS))

    def test_options_in_any_container(self):
        ours, theirs = _both(dimension_numbers=list(_NHWC))
        expected = theirs(*_LARGE_ARRAYS, (1, 1), "same")
        for padding in (jnp.ones((2, 2), int), zip([1, 1], [1, 1], strict=True), [[1, 1], (1, 1)]):
            support.assert_close(ours(*_LARGE_ARRAYS, np.ones(2, int), padding), expected)

    def test_transformations(self):
        self.compile_quickly()
        (x, weight), options = _draw(0, 2)

        def transformed(convolve, x, weight):
            y, tangent = jax.jvp(convolve, (x, weight), (x * 2, -weight / 2))
            transposed = jax.linear_transpose(lambda x: convolve(x, weight), x)(y)
            mapped = jax.vmap(convolve, (None, 0))(x, jnp.stack([weight, weight**2]))
            return tangent, transposed, mapped

        ours, theirs = (
            jax.jit(functools.partial(transformed, f))(x, weight) for f in _both(**options)
        )
        jax.tree.map(support.assert_close, ours, theirs)

    @parameterized.parameters("auto", "explicit", "manual")
    def test_a_sharded_batch(self, kind):
        axis_type = jax.sharding.AxisType["Auto" if kind == "auto" else "Explicit"]
        mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:2])
        ours, theirs = _both(**_LARGE)
        expected = theirs(*_LARGE_ARRAYS)
        if kind == "manual":
            ours = jax.shard_map(ours, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch"))
        with jax.set_mesh(mesh):
            x = jax.device_put(_LARGE_ARRAYS[0], jax.P("batch"))
            lowered = jax.jit(ours).lower(x, _LARGE_ARRAYS[1])
            y = lowered.compile()(x, _LARGE_ARRAYS[1])
        self.assertLen(native_support.kernels(lowered), int(kind == "manual"))
        self.assertTrue(y.sharding.is_equivalent_to(x.sharding, y.ndim))
        support.assert_close(y, expected)


class LaxTest(support.TestCase):
    def assert_is_lax(self, arrays, options):
        """The two trace to the same program, so they agree under every transformation."""
        ours, theirs = (jax.make_jaxpr(convolve)(*arrays) for convolve in _both(**options))
        self.assertEqual(str(ours), str(theirs))
        self.assertEqual(ours.out_avals, theirs.out_avals)

    def test_signature(self):
        ours, theirs = (
            [(p.name, p.kind, p.default) for p in inspect.signature(f.func).parameters.values()]
            for f in _both()
        )
        self.assertEqual(ours, theirs)

    @parameterized.named_parameters(
        ("_no_spatial_axis", {"rank": 0}),
        ("_four_spatial_axes", {"rank": 4}),
        ("_batch_groups", {"batch_groups": 2}),
        ("_stride_and_input_dilation", {"dilated_input": True}),
        *(
            (f"_{t}", {"dtype": t})
            for t in ("int8", "int32", "complex64", "float8_e5m2", "float64")
        ),
    )
    def test_calls_that_we_have_no_kernel_for(self, kind):
        self.enable(*[dtype for dtype in ["float64"] if dtype == kind.get("dtype")])
        for seed in range(4):
            self.assert_is_lax(*_draw(seed, **{"rank": 2} | kind))

    def test_integers_are_exact(self):
        arrays, options = _draw(0, 2, dtype="int8")
        ours, theirs = _both(**options, preferred_element_type=jnp.int32)
        chex.assert_trees_all_equal(ours(*arrays), theirs(*arrays), strict=True)

    @parameterized.parameters(
        ("0, 8, 8, 4", "3, 3, 4, 2", {}),
        ("2, 8, 8, 0", "3, 3, 0, 2", {}),
        ("2, 2, 8, 4", "3, 3, 4, 2", {"padding": "VALID"}),
        ("1, 65536, 65536, 1", "3, 3, 1, 1", {}),
        ("2, 8, 8, 4", "3, 3, 4, 2", {"precision": "BF16_BF16_F32"}),
        ("n, 8, 8, 4", "3, 3, 4, 2", {}),
        ("2, h + 2, w + 2, c", "3, 3, c, 2", {}),
    )
    def test_empty_huge_and_symbolic_shapes_and_rare_options(self, lhs, rhs, options):
        scope = jax.export.SymbolicScope()
        shapes = [jax.export.symbolic_shape(shape, scope=scope) for shape in (lhs, rhs)]
        self.assert_is_lax([jax.ShapeDtypeStruct(s, "float32") for s in shapes], _LARGE | options)

    @parameterized.parameters("cuda", "tpu")
    def test_an_accelerator_gets_the_same_convolutions(self, platform):
        def convolutions(convolve):
            train = functools.partial(_with_gradients, convolve)
            text = _lowered(train, *arrays, platform=platform)
            return sorted(re.findall(r"stablehlo.convolution\(.*?\)(.*)", text))

        arrays = [array.astype(jnp.bfloat16) for array in _LARGE_ARRAYS]
        ours, theirs = map(convolutions, _both(**_LARGE))
        self.assertLen(ours, 3)
        self.assertEqual(ours, theirs)

    @parameterized.parameters(
        {"rhs": np.zeros((3, 3, 5, 16), "float32")},
        {"rhs": np.zeros((3, 3, 16, 16), "float16")},
        {"rhs": np.zeros((3, 16, 16), "float32")},
        {"lhs": [1.0]},
        {"window_strides": (1,)},
        {"window_strides": 1},
        {"padding": "CIRCULAR"},
        {"padding": [1, 1]},
        {"lhs_dilation": (2, 2)},
        {"dimension_numbers": ("NHWC", "HWIO")},
        {"feature_group_count": 3},
        {"batch_group_count": 0},
        {"precision": "best"},
        {"preferred_element_type": "bfloat16"},
        {"padding": [(-20, 0), (0, 0)]},
    )
    def test_errors(self, **change):
        call = dict(zip(("lhs", "rhs"), _LARGE_ARRAYS, strict=True)) | _LARGE | change
        errors = []
        for convolve in _both(**call):
            with self.assertRaises(Exception) as caught:
                convolve()
            errors.append(repr(caught.exception))
        self.assertEqual(*errors)


if __name__ == "__main__":
    absltest.main()
