"""Kernels in JAX's persistent cache, and how many threads they are planned for."""

import concurrent.futures
import dataclasses
import os
import pathlib
import tempfile
import time
from unittest import mock

import forms
import jax
import native_process
import numpy as np
import support
from absl.testing import absltest, parameterized
from llvmlite import binding

import jaxkernels as jk
from jaxkernels._src.native import cache, compiler, cores, kernel, launch, target


class WarmStartTest(native_process.TestCase):
    def test_a_second_process_writes_and_compiles_nothing(self):
        script = """
            show(jax.jit(jax.grad(lambda weight, x: (layer(weight, x) ** 2).sum()))(weight, x))
            show(jk.max_pool(x, (3, 3), stride=2))
            show(jk.interpolate(x, size=(31, 17), method="linear"))
            show(jk.deform_conv2d(x, x[..., :18], weight, padding=1))
            show(jk.grid_sample(x, x[..., :2]))
            show(jk.compat.pillow.resize(np.uint8(x[0].reshape(96, 64, 3) > 0), (50, 70)))

            def network(weight, x):
                def conv(x, weight, **options):
                    layout = "NHWC", "HWIO", "NHWC"
                    return jax.lax.conv_general_dilated(
                        x, weight, (1, 1), "SAME", dimension_numbers=layout, **options
                    )
                x = conv(x, weight[:, :, :1], feature_group_count=32).clip(0, 6)
                x = conv(x, weight[:1, :1])
                x = jax.nn.relu((x - x.mean((0, 1, 2))) / x.std((0, 1, 2)))
                window = 1, 2, 2, 1
                return jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID")

            step = jax.jit(jk.accelerate(jax.grad(lambda *a: (network(*a) ** 2).sum())))
            run = jk.prepare(network, weight)
            assert is_native(step, weight, x) and is_native(run, x)
            show(step(weight, x))
            show(run(x))
        """
        forbid = """
            from jaxkernels._src.native import compiler, ir
            compiler.object_code = ir.Module = mock.Mock(side_effect=AssertionError)
            warnings.simplefilter("error")
        """
        on = {"JAX_COMPILATION_CACHE_DIR": str(self.folder)}
        self.assertEqual(self.run_script(script, **on), self.run_script(forbid, script, **on))


class DispatchTest(native_process.TestCase):
    def test_a_large_call_leaves_the_calling_thread(self):
        # A call that ran inline has ended when it returns. This one takes tens of milliseconds.
        script = """
            x = jax.block_until_ready(jax.numpy.tile(x, (2, 8, 8, 1)))
            weight = jax.block_until_ready(jax.numpy.tile(weight, (3, 3, 1, 1)))
            layer(weight, x).block_until_ready()
            print(all(layer(weight, x).is_ready() for _ in range(20)))
        """
        self.assertEqual(self.run_script(script), ["False"])


class CacheTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.enter_context(forms.native())
        self.x = support.random((2, 12, 12, 8))
        # Only kernels are prepared below, so JAX's own cache does not start in this folder.
        with mock.patch.object(launch, "prepare", wraps=launch.prepare) as prepare:
            jax.jit(lambda x: jk.max_pool(x, (3, 3), stride=2)).lower(self.x)
            jax.jit(lambda x: jk.avg_pool(x, (3, 3), stride=2)).lower(self.x)
            jax.clear_caches()
        self.call, self.other_call = (call.args for call in prepare.call_args_list)
        self.configure("jax_compilation_cache_dir", str(self.folder))
        self.enter_context(mock.patch.object(cache, "_source_digest", lambda: "source"))
        self.expected = self.in_a_new_process()

    def in_a_new_process(self, call=None):
        prepare = cache.remembered(launch._prepare.__wrapped__)
        return [*prepare(*(call or self.call), target.current())]

    def is_written(self, call=None):
        with mock.patch.object(kernel, "write", wraps=kernel.write) as write:
            self.result = self.in_a_new_process(call)
        return write.called

    def entries(self):
        return sorted((self.folder / "jaxkernels").iterdir())

    def test_a_stored_kernel_is_the_compiled_one(self):
        self.assertFalse(self.is_written())
        self.assertEqual(self.result, self.expected)

    @parameterized.parameters(
        (cache, "_source_digest", lambda: "edited"),
        (binding, "llvm_version_info", (22, 99, 0)),
        (compiler, "_processor", lambda: "generic"),
        (target, "instructions", lambda: ("other",)),
        (target, "current", lambda: dataclasses.replace(forms.TARGETS[8], threads=5)),
    )
    def test_the_key_covers_the_machine(self, *change):
        with mock.patch.object(*change):
            self.assertTrue(self.is_written())

    def test_the_key_covers_the_call(self):
        operation, arrays, *rest = self.call
        self.assertTrue(self.is_written(self.other_call))
        for changed in (
            [a.update(shape=(3, *a.shape[1:])) for a in arrays],
            [a.update(dtype=np.float16) for a in arrays],
        ):
            self.assertTrue(self.is_written((operation, tuple(changed), *rest)))

    def test_an_operation_from_other_source_is_not_stored(self):
        operation, *rest = self.call
        foreign = dataclasses.make_dataclass("Foreign", [], frozen=True)
        foreign.name, foreign.write = operation.name, staticmethod(operation.write)
        for _ in range(2):
            self.assertTrue(self.is_written((foreign(), *rest)))

    def test_a_patched_planner_neither_reads_nor_stores(self):
        (entry,) = self.entries()
        entry.write_bytes(b"")
        with forms.separable(8, "buffered"):
            launch.prepare(*self.call)
        self.assertEqual([path.read_bytes() for path in self.entries()], [b""])

    def test_a_damaged_entry_is_compiled_again(self):
        (entry,) = self.entries()
        whole = entry.read_bytes()
        self.in_a_new_process(self.other_call)
        (another,) = {*self.entries()} - {entry}
        at = len(whole) // 2
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for damaged in (b"", whole[:at], flipped, bytes(len(whole)), another.read_bytes()):
            entry.write_bytes(damaged)
            self.assertTrue(self.is_written())
            self.assertEqual(self.result, self.expected)
            self.assertEqual(entry.read_bytes(), whole)

    def test_a_folder_that_cannot_be_written_is_no_error(self):
        # Permissions would not stop root.
        self.configure("jax_compilation_cache_dir", str(self.entries()[0] / "below a file"))
        self.assertEqual(self.in_a_new_process(), self.expected)

    def test_nothing_is_read_while_the_cache_is_off(self):
        self.configure("jax_enable_compilation_cache", False)
        self.assertTrue(self.is_written())

    def test_writers_may_race(self):
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = [*pool.map(self.in_a_new_process, [self.other_call] * 16)]
        self.assertEqual(results, results[:1] * 16)
        self.assertLen(self.entries(), 2)

    def test_a_limit_on_the_cache_removes_the_oldest(self):
        self.in_a_new_process(self.other_call)
        sizes = [entry.stat().st_size for entry in self.entries()]
        for entry in self.entries():
            entry.unlink()
        self.configure("jax_compilation_cache_max_size", 10 * (sum(sizes) - 1))
        self.in_a_new_process()
        os.utime(self.entries()[0], (0, 0))
        self.in_a_new_process(self.other_call)
        self.assertFalse(self.is_written(self.other_call))
        self.assertLen(self.entries(), 1)

    def test_equal_ir_is_compiled_once(self):
        self.configure("jax_compilation_cache_dir", None)
        with mock.patch.object(compiler, "object_code", side_effect=AssertionError):
            self.assertTrue(self.is_written())


class SourceTest(absltest.TestCase):
    def test_the_digest_follows_the_files_that_were_imported(self):
        package = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.enter_context(mock.patch.object(cache, "_PACKAGE", package))
        (package / "ops").mkdir()

        def digest(text, imported_after):
            (package / "ops/kernel.py").write_text(text)
            with mock.patch.object(cache, "_IMPORTED_AT", time.time() + imported_after):
                return cache._source_digest.__wrapped__()

        self.assertLen({digest("a = 1", 60), digest("a = 1", 60), digest("a = 2", 60)}, 2)
        self.assertIsNone(digest("a = 3", -60))


@absltest.skipUnless(hasattr(os, "sched_getaffinity"), "Needs Linux.")
class ThreadsTest(parameterized.TestCase):
    @parameterized.parameters(
        (64, {}, "0::/", {"cpu.max": "max 100000"}),
        (3, {"NPROC": "3"}, "", {}),
        (5, {"NPROC": "3", "PJRT_NPROC": "5"}, "", {}),
        (64, {"NPROC": "100"}, "", {}),
        (3, {}, "0::/", {"cpu.max": "250000 100000"}),
        (2, {}, "0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "100000 50000"}),
        (64, {}, "2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}),
        (
            1,
            {},
            "3:memory:/docker/c\n2:cpu,cpuacct:/docker/c",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
        ),
    )
    def test_on_64_cores(self, expected, environment, memberships, files):
        root = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        for name, text in {"memberships": memberships, **files}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text and f"{text}\n")
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch.object(os, "sched_getaffinity", lambda _: range(64)),
            mock.patch.multiple(
                cores,
                _CGROUPS=root,
                _MEMBERSHIPS=root / "memberships",
                _quotas=cores._quotas.__wrapped__,
            ),
        ):
            self.assertEqual(target.current().threads, expected)


if __name__ == "__main__":
    absltest.main()
