"""The layer that writes and runs native kernels, and the choice between a kernel and XLA."""

import concurrent.futures
import dataclasses
import functools
import re
from collections.abc import Callable
from unittest import mock

import forms
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized
from llvmlite import binding
from native_support import kernels, kernels_of

import jaxkernels as jk
from jaxkernels._src.native import (
    compiler,
    functions,
    ir,
    kernel,
    primitive,
    runtime,
    target,
    values,
)
from jaxkernels._src.native.control import loop
from jaxkernels._src.native.refs import Ref

_test_p = primitive.define("test_kernel")


@dataclasses.dataclass(frozen=True)
class _Kernel:
    write: Callable
    result: jax.ShapeDtypeStruct
    name, implementation = "test", "native"

    def results(self, *arrays):
        return [self.result]

    def as_layer(self, *arrays):
        return None


def _run(write, shape, dtype, *arrays):
    operation = _Kernel(write, jax.ShapeDtypeStruct(shape, dtype))
    return np.asarray(_test_p.bind(*arrays, operation=operation, depth=0)[0])


class WritingTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(forms.native())

    @parameterized.parameters("load", "store", "gather", "scratch")
    def test_the_checked_build_traps_an_access_outside_an_array(self, access):
        def write(at, x, y):
            for _ in kernel.parallel(1):
                y.store(values.zeros(8))
                if access == "load":
                    y.store(x[at.load()].load(8))
                elif access == "store":
                    y[at.load()].store(x.load(8))
                elif access == "gather":
                    y.store(x.gather(values.iota(8) + at.load()))
                else:
                    kernel.private(8)[at.load()].store(x.load(8))

        x = np.ones(8, np.float32)
        _run(write, (8,), np.float32, np.int32([0]), x)
        for at in (-1, 1):
            with self.assertRaisesRegex(Exception, "went outside one of its arrays"):
                _run(write, (8,), np.float32, np.int32([at]), x)

    @parameterized.product(dtype=("bfloat16", "float16"), width=(1, 8))
    def test_half_types_are_rounded_to_nearest_even(self, dtype, width):
        def copy(x, y):
            for _ in kernel.parallel(1):
                for i in loop(0, x.size, width):
                    y[i].store(x[i].load(width))

        every = np.arange(1 << 16, dtype=np.uint16).view(jnp.dtype(dtype))
        with np.errstate(all="ignore"):
            exact = every.astype(np.float32)
            ties = (exact / 2 + np.roll(exact, 1) / 2).astype(np.float32)
            x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
            expected = x.astype(every.dtype).astype(np.float32)
        if (dtype, width) == ("bfloat16", 8) and target.features().get("avx512bf16"):
            # That instruction takes a subnormal number for zero, as all of XLA's arithmetic does.
            expected[abs(x) < np.finfo(np.float32).tiny] = 0
        np.testing.assert_array_equal(_run(copy, exact.shape, np.float32, every), exact)
        np.testing.assert_array_equal(_run(copy, x.shape, dtype, x).astype(np.float32), expected)

    def test_llvm_takes_a_gather_as_it_is_written(self):
        def write(x, y):
            for _ in kernel.parallel(1):
                y.store(x.gather(values.iota(8) * 2))

        arrays = [jax.ShapeDtypeStruct((size,), np.float32) for size in (16, 8)]
        written = kernel.write(write, arrays, 0, target.current()).text
        # LLVM rewrites an outdated signature as it reads it, for as long as it still knows it.
        declared, read = (
            re.search(r"declare .*gather.*?\)", text)[0]
            for text in (written, str(binding.parse_assembly(written)))
        )
        self.assertEqual(declared, read)

    def test_threads_compile_what_one_does(self):
        def source(width):
            def write(x, y):
                for _ in kernel.parallel(1):
                    for i in range(0, 8 * width, width):
                        y[i].store(functions.erf(x[i].load(width)))

            arrays = [jax.ShapeDtypeStruct((640,), np.float32)] * 2
            return kernel.write(write, arrays, 0, target.current()).text

        texts = [source(width) for width in (2, 4, 8)]
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            found = list(pool.map(compiler.object_code, texts * 4))
        self.assertEqual(found, [*map(compiler.object_code, texts)] * 4)

    def test_a_large_stack_frame(self):
        # Windows grows a stack only if its pages are touched in order.
        def write(x, y):
            room = values.Value(ir.current().allocate(ir.F32, x.size), ir.POINTER)
            copy = Ref.to(room, x.shape, np.float32, checked=False)
            for _ in kernel.parallel(1):
                for i in loop(x.size):
                    copy[i].store(x[i].load())
                for i in loop(x.size):
                    y[i].store(copy[x.size - 1 - i].load())

        x = support.random((50_000,))
        np.testing.assert_array_equal(_run(write, x.shape, x.dtype, x), x[::-1])

    @parameterized.parameters(2, 3, 40)
    def test_every_task_of_every_stage_runs_once(self, threads):
        counts = range(1, 120, 10)

        def write(x, y):
            for _ in kernel.parallel(1):
                y.store(x.load(x.size))
            for count in counts:
                for i in kernel.parallel(count):
                    y[i].add(values.constant(ir.F32, 1))

        expected = sum(np.arange(128) < count for count in counts)
        with forms.planned_for(dataclasses.replace(forms.TARGETS[8], threads=threads)):
            found = _run(write, (128,), np.float32, np.zeros(128, np.float32))
        np.testing.assert_array_equal(found, expected)

    @parameterized.product(extra=(0, 16), serves_any_size=(False, True))
    def test_private_scratch_up_to_a_threads_own_and_beyond(self, extra, serves_any_size):
        size = runtime.THREAD_SCRATCH_BYTES // 4 + extra

        def write(x, y):
            if serves_any_size:
                kernel.serve_any_size()
            for task in kernel.parallel(x.size):
                scratch = kernel.private(size)
                for i in loop(size):
                    scratch[i].store(x[task].load())
                y[task].store(values.zeros(1))
                for i in loop(size):
                    y[task].add(scratch[i].load())

        x = np.arange(1, 17, dtype=np.float32)
        np.testing.assert_array_equal(_run(write, x.shape, x.dtype, x), x * size)
        source = kernel.write(
            write, [jax.ShapeDtypeStruct(x.shape, x.dtype)] * 2, 0, forms.TARGETS[8]
        )
        self.assertEqual(source.scratch_bytes[1], 4 * size * source.workers if extra else 0)

    def test_the_checked_build_starts_each_task_with_nan_in_its_scratch(self):
        def write(x, y):
            for task in kernel.parallel(x.size):
                scratch = kernel.private(1)
                y[task].store(scratch.load())
                scratch.store(x[task].load())

        x = np.ones(40, np.float32)
        np.testing.assert_array_equal(_run(write, x.shape, x.dtype, x), x * np.nan)

    def test_a_stage_sees_all_of_the_one_before(self):
        def write(x, y):
            doubled = kernel.shared(x.size)
            for i in kernel.parallel(x.size):
                doubled[i].store(x[i].load() * 2.0)
            for i in kernel.parallel(x.size):
                y[i].store(doubled[x.size - 1 - i].load())

        for seed in range(20):
            x = support.random((5000,), seed=seed)
            np.testing.assert_array_equal(_run(write, x.shape, x.dtype, x), 2 * x[::-1])


_X, _WEIGHT = support.random((4, 24, 24, 32)), support.random((3, 3, 32, 32), seed=1)


def _convolve(x, weight=_WEIGHT, **options):
    return jk.conv2d(x, weight, padding=1, **options)


def _loss(weight, x):
    return (_convolve(x, weight) ** 2).sum()


@absltest.skipUnless(target.is_tested(), "Here, None does not choose the native kernels.")
class ThisProcessorTest(support.TestCase):
    """The code that users get: chosen by default, planned for this machine, and unchecked."""

    @parameterized.named_parameters(
        ("direct", (1, 30, 30, 22), (3, 3, 22, 40), {"stride": 2}),
        ("stem", (1, 40, 40, 3), (7, 7, 3, 32), {"stride": 2}),
        ("winograd", (1, 28, 28, 32), (3, 3, 32, 32), {}),
        ("pointwise", (1, 38, 28, 28), (44, 38, 1, 1), {"data_format": "channels_first"}),
        ("stationary", (1, 7, 7, 258), (1, 1, 258, 200), {}),
        ("depthwise", (2, 40, 45, 42), (3, 3, 1, 42), {"groups": 42}),
        ("narrow_depthwise", (8, 7, 7, 202), (3, 3, 1, 202), {"groups": 202}),
    )
    def test_a_convolution(self, x, weight, options):
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))
        arrays = support.random(x), support.random(weight, seed=1)
        options = {"padding": "same", "activation": "relu6", **options}
        lowered = jax.jit(functools.partial(jk.conv2d, **options)).lower(*arrays)
        self.assertLen(kernels(lowered), 1)
        expected = jk.reference.conv2d(*arrays, **options)
        np.testing.assert_allclose(lowered.compile()(*arrays), expected, atol=1e-3)

    @parameterized.parameters("int8", "uint8", "bfloat16")
    def test_the_dot_instruction(self, dtype):
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))
        self.enter_context(mock.patch.object(target, "has_matrix_unit", return_value=False))
        weights, sums = ("bfloat16", "float32") if dtype == "bfloat16" else ("int8", "int32")
        # Bytes are exact in bfloat16 too, and so are their sums in float32.
        x = support.random((37, 203), "uint8" if dtype == "uint8" else "int8").astype(dtype)
        weight = support.random((203, 70), "int8", seed=1).astype(weights)

        def product(x, weight):
            operands = (own.astype("int16") if dtype == "uint8" else own for own in (x, weight))
            return jnp.dot(*operands, preferred_element_type=sums)

        lowered = jax.jit(jk.accelerate(product)).lower(x, weight)
        self.assertLen(kernels(lowered), 1)
        expected = x.astype("int64") @ weight.astype("int64")
        np.testing.assert_array_equal(lowered.compile()(x, weight), expected)


@absltest.skipUnless(target.is_tested(), "Here, None does not choose the native kernels.")
class ChoiceTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))

    def test_none_takes_a_kernel_unless_the_call_is_tiny(self):
        self.assertLen(kernels_of(_convolve, _X), 1)
        self.assertEmpty(kernels_of(functools.partial(_convolve, implementation="XLA"), _X))
        self.assertEmpty(kernels_of(_convolve, _X[:1, :2, :2]))
        self.assertLen(
            kernels_of(functools.partial(_convolve, implementation="native"), _X[:1, :2]), 1
        )

    def _lowerings(self):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",))
        symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 24, 24, 32"), np.float32)

        def in_float64(function):
            with jax.enable_x64(True):
                return function.lower(support.widen(_X)).as_text()

        return {
            "exported": lambda f: jax.export.export(f)(_X).mlir_module(),
            "symbolic": lambda f: jax.export.export(f)(symbolic).mlir_module(),
            "partitioned": lambda f: f.lower(
                jax.device_put(_X, jax.NamedSharding(mesh, jax.P("d")))
            ).as_text(),
            "float64": in_float64,
            "needs a CPU": lambda f: f.trace(_X).lower(lowering_platforms=("tpu",)).as_text(),
        }

    @parameterized.parameters("exported", "symbolic", "partitioned", "float64", "needs a CPU")
    def test_none_gives_way_to_xla_where_native_is_refused(self, reason):
        lower = self._lowerings()[reason]
        self.assertNotIn("jaxkernels_native", lower(jax.jit(_convolve)))
        with self.assertRaisesRegex(NotImplementedError, f"conv2d.*'native'.*{reason}"):
            lower(jax.jit(functools.partial(_convolve, implementation="native")))

    def test_shard_map_runs_a_kernel_on_each_device(self):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("d",))
        sharded = jax.shard_map(_convolve, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
        self.assertLen(kernels_of(sharded, _X), 1)
        support.assert_close(jax.jit(sharded)(_X), _convolve(_X))

    def test_vmap_joins_the_batch(self):
        def code(function, x):
            return re.findall(r"key = \d+", jax.jit(function).lower(x).as_text())

        mapped = jax.vmap(jax.vmap(_convolve), 1, 1)
        x = _X.reshape(2, 2, 1, 24, 24, 32)
        self.assertEqual(code(mapped, x), code(_convolve, _X))
        support.assert_close(mapped(x), _convolve(_X).reshape(x.shape))

    def test_gradients_of_each_example_and_of_each_weight(self):
        weights, x = np.stack([_WEIGHT, _WEIGHT[::-1]]), _X[:, None]
        mapped = jax.jit(jax.vmap(jax.vmap(jax.grad(_loss), (None, 0)), (0, None)))
        self.assertLen(kernels(mapped.lower(weights, x)), 2)
        one = jax.jit(jax.grad(_loss))
        support.assert_close(mapped(weights, x), [[one(w, image) for image in x] for w in weights])

    def test_every_run_from_every_thread_gives_the_same_bits(self):
        offset = support.random((4, 24, 24, 18), scale=3)

        def loss(x, offset, weight):
            return _loss(weight, jk.deform_conv2d(x, offset, weight, padding=1))

        step = jax.jit(jax.grad(loss, (0, 1, 2)))

        def bits(_):
            return b"".join(np.asarray(array).tobytes() for array in step(_X, offset, _WEIGHT))

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            self.assertLen({bits(0), *pool.map(bits, range(32))}, 1)


if __name__ == "__main__":
    absltest.main()
