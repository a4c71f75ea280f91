"""Native kernels never take their process down: on import, when stored, over time, or at exit."""

import json
import pathlib
import platform
import re
import sys
from unittest import mock

import jax
import native_process
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax.experimental import serialize_executable

import jaxkernels as jk
from jaxkernels._src.native import abi, system

_HEADER = "xla/ffi/api/c_api.h"

_XLA_AND_ONE_WARNING = """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not is_native(layer, weight, x) and not is_native(layer, weight, x[:3])
    (warning,) = caught
    print(warning.message)
    try:
        jax.jit(lambda x: jk.conv2d(x, weight, implementation="native")).lower(x)
    except NotImplementedError as error:
        print(error)
"""
_RUNS = """
    expected = jax.lax.conv_general_dilated(
        x, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    np.testing.assert_allclose(layer(weight, x), expected, atol=1e-2)
"""


class ImportTest(native_process.TestCase):
    def assert_gives_way(self, reason, before_import, then=_RUNS):
        output = " ".join(self.run_script(_XLA_AND_ONE_WARNING, then, before_import=before_import))
        self.assertRegex(output, f"XLA's slower forms.*{reason}.*'native'.*{reason}")

    def test_kernels_run_without_memfd_create(self):
        remove = "vars(os).pop('memfd_create', None)"
        self.run_script("assert is_native(layer, weight, x)", _RUNS, before_import=remove)

    @absltest.skipUnless(sys.platform == "linux", "Needs Linux 6.3 or later.")
    def test_executable_memory_is_denied(self):
        # Linux's PR_SET_MDWE, as systemd's MemoryDenyWriteExecute sets it. XLA cannot run on the
        # CPU there either, so the program is only lowered.
        deny = """
            import ctypes
            failed = ctypes.CDLL(None).prctl(65, *map(ctypes.c_long, (1, 0, 0, 0)))
        """
        if self.run_script("print(failed)", before_import=deny) != ["0"]:
            self.skipTest("Needs Linux 6.3 or later.")
        self.assert_gives_way("executable", deny, then="")

    def test_an_unknown_jaxlib(self):
        script = f"""
            text = pathlib.Path(jax.ffi.include_dir(), "{_HEADER}").read_text("utf-8")
            (folder / "{_HEADER}").parent.mkdir(parents=True)
            (folder / "{_HEADER}").write_text(text.replace("API_MAJOR 0", "API_MAJOR 1"))
            jax.ffi.include_dir = lambda: str(folder)
            jax.ffi.register_ffi_target = mock.Mock(side_effect=AssertionError("registered"))
        """
        self.assert_gives_way("this jaxlib", script)

    @parameterized.parameters(
        ("LLVM 99", "import llvmlite.binding; llvmlite.binding.llvm_version_info = (99, 0, 0)"),
        ("ModulePassManager", "import llvmlite.binding; del llvmlite.binding.ModulePassManager"),
        ("llvmlite", "sys.modules['llvmlite'] = None"),
    )
    def test_an_unknown_llvmlite(self, reason, change):
        self.assert_gives_way(reason, change)

    def test_the_environment_changes_what_none_prefers(self):
        script = "print(is_native(layer, weight, x), is_native(layer, weight, x[:1, :2, :2]))"
        for name, expected in (("xla", "False"), ("native", "True")):
            found = self.run_script(script, JAXKERNELS_IMPLEMENTATION=name)
            self.assertEqual(found, [expected] * 2)

    def test_no_module_that_writes_kernels_imports_llvm(self):
        self.run_script("""
            from jaxkernels._src.native import copies, kernel, launch
            assert "llvmlite" not in sys.modules
        """)


_SECOND_IMPORTS = {
    "reloaded": """
        import importlib
        # Python lists a module after those that it imports.
        for name in [name for name in sys.modules if name.startswith("jaxkernels")]:
            importlib.reload(sys.modules[name])
    """,
    "forgotten": """
        import gc
        for name in [name for name in sys.modules if name.startswith("jaxkernels")]:
            del sys.modules[name]
        import jaxkernels as jk
        gc.collect()
    """,
}


class SecondImportTest(native_process.TestCase):
    @parameterized.parameters(*_SECOND_IMPORTS)
    def test_before_and_after_the_backend_and_the_first_kernel(self, way):
        again = _SECOND_IMPORTS[way]
        first_kernel = "before = store(layer, weight, x)"
        new_kernels = """
            fused = jax.jit(jk.accelerate(lambda x: jax.nn.relu(layer(weight[..., :24], x))))
            assert is_native(fused, x)
            np.testing.assert_allclose(fused(x), expected[..., :24].clip(0), atol=1e-2)
            for program in (before, load()):
                np.testing.assert_allclose(program(weight, x), expected, atol=1e-2)
        """
        start = "warnings.simplefilter('error'); jax.devices()"
        self.run_script(again, start, again, first_kernel, again, _RUNS, new_kernels)


class HeaderTest(parameterized.TestCase):
    def version(self, pattern, replacement):
        text = pathlib.Path(jax.ffi.include_dir(), _HEADER).read_text("utf-8")
        text, count = re.subn(pattern, replacement, text)
        self.assertGreater(count, 0)
        with mock.patch.object(pathlib.Path, "read_text", return_value=text):
            return abi.version.__wrapped__()

    def test_the_handler_claims_the_version_of_a_later_jaxlib(self):
        self.assertEqual(self.version(r"API_MINOR \d+", "API_MINOR 40"), (0, 40))

    @parameterized.parameters(
        (r"(int64_t\* dims;)", r"\1 int64_t* strides;"),
        ("XLA_FFI_Stream_Get", "XLA_FFI_Queue_Get"),
    )
    def test_a_change_that_moves_nothing_is_accepted(self, *change):
        self.assertIsNotNone(self.version(*change))

    @parameterized.parameters(
        (r"(void\* data;)", r"int64_t offset; \1"),
        (r"(int64_t\* num_threads;)", r"\1 int64_t pool;"),
        (r"(void\*\* args;)", r"\1 void** more;"),
        (r"int64_t size;", "int32_t size;"),
        (r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_Stream_Get\);", ""),
        (r"EXECUTE = 3", "EXECUTE = 4"),
        (r"struct XLA_FFI_CallFrame", "struct XLA_FFI_Frame"),
    )
    def test_any_other_is_not(self, *change):
        self.assertIsNone(self.version(*change))


class StoredProgramTest(native_process.TestCase):
    def test_it_runs_in_another_process_on_any_number_of_threads(self):
        prologue = """
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            step = jax.jit(jax.grad(lambda weight, x: (layer(weight, x) ** 2).sum()))
        """
        (expected,) = self.run_script(prologue, "show(store(step, weight, x)(weight, x))")
        load = """
            assert "llvmlite" not in sys.modules
            show(load()(weight, x))
        """
        # XLA sizes its pool by this variable.
        for threads in ("1", "13"):
            self.assertEqual(self.run_script(load, NPROC=threads), [expected])
        from_the_cache = """
            events = []
            jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
            show(step(weight, x))
            assert "/jax/compilation_cache/cache_hits" in events
        """
        self.assertEqual(self.run_script(prologue, from_the_cache), [expected])

    @absltest.skipIf(system.IS_ARM, "Needs x86-64.")
    def test_it_needs_only_the_instructions_that_it_may_use(self):
        expected = self.run_script("show(store(layer, weight, x)(weight, x))")
        without = """
            from llvmlite import binding
            features = binding.get_host_cpu_features()
            features.update(dict.fromkeys(os.environ["MISSING"].split(), False))
            binding.get_host_cpu_features = lambda: features
        """
        script = """
            try:
                show(load()(weight, x))
            except jax.errors.JaxRuntimeError as error:
                print(error)
        """
        self.assertEqual(
            self.run_script(script, before_import=without, MISSING="sse4a aes sha"), expected
        )
        output = " ".join(self.run_script(script, before_import=without, MISSING="fma"))
        self.assertIn("compiled for a processor with fma, which this one lacks", output)

    @parameterized.parameters(
        ("stored_call.json", "jaxkernels_native", (2, 9, 9, 8)),
        ("stored_call_with_claims.json", "jaxkernels_native_v2", (4, 48, 48, 8)),
    )
    @absltest.skipUnless(system.MACHINE == "x86_64", "Needs Linux on x86-64.")
    def test_a_call_that_a_release_stored_still_runs(self, file, name, shape):
        stored = json.loads((pathlib.Path(__file__).parents[1] / "golden" / file).read_text())
        attributes = {
            name: np.int64(value) if isinstance(value, int) else value
            for name, value in stored["attributes"].items()
        }
        x, weight = support.random(shape), support.random((3, 3, 8, 8), seed=1)
        results = [x, *(np.empty(size, np.uint8) for size in stored["scratch"])]
        call = jax.ffi.ffi_call(name, results)
        cpu = jax.devices("cpu")[0]
        with jax.default_device(cpu):
            compiled = jax.jit(lambda *xs: call(*xs, **attributes)[0]).lower(x, weight).compile()
            loaded = serialize_executable.deserialize_and_load(
                *serialize_executable.serialize(compiled), backend="cpu", execution_devices=[cpu]
            )
            support.assert_close(loaded(x, weight), jk.reference.conv2d(x, weight, padding=1))


class ExitTest(native_process.TestCase):
    @parameterized.parameters(range(2))
    def test_with_kernels_in_flight(self, _):
        compiling = """
            step = store(jax.jit(lambda weight, x: x + jax.nn.silu(layer(weight, x))), weight, x)
        """
        loading = "step = load()"
        work = """
            for _ in range(20):
                x = step(weight, x)
        """
        large = "x = np.resize(x, (8, 112, 112, 32))"
        for start in (compiling, loading):
            self.run_script(large, start, work)

    def test_a_thread_compiles_a_network_after_the_main_one_has_ended(self):
        script = """
            import threading
            def network(x):
                return [layer(weight[..., :width], x) for width in (8, 16, 24, 32)]
            def serve():
                threading.main_thread().join()
                print(len(jax.block_until_ready(jax.jit(jk.accelerate(network))(x))))
            threading.Thread(target=serve).start()
        """
        self.assertEqual(self.run_script(script), ["4"])

    def test_ctrl_c_while_a_kernel_is_loaded_fails_only_that_compilation(self):
        script = """
            from jaxkernels._src.native import entry
            jax.devices()
            with mock.patch.object(entry, "_handle", side_effect=KeyboardInterrupt):
                try:
                    layer(weight, x)
                except jax.errors.JaxRuntimeError as error:
                    print(error)
        """
        self.assertIn("interrupted", self.run_script(script, _RUNS))

    def test_running_a_loaded_program_calls_no_python(self):
        self.run_script("store(layer, weight, x)")
        self.run_script(
            """
            from jaxkernels._src.native import abi
            layer = load()
            abi.CallFrame.from_address = lambda _: os._exit(1)
            """,
            _RUNS,
        )


_POOLS = """
    import gc
    def code_maps():
        '''The sizes of the maps that hold code which belongs to no file.'''
        maps = (line.split() for line in pathlib.Path("/proc/self/maps").read_text().splitlines())
        ends = (m[0].split("-") for m in maps if len(m) == 5 and "x" in m[1])
        return [int(end, 16) - int(start, 16) for start, end in ends]
    def pools(sizes):
        '''Compiles a program with a kernel for each size. The result runs and checks it.'''
        xs = [np.full((1, 2 * size, 4), size, np.float32) for size in sizes]
        pool = lambda x: jk.global_max_pool(x, rank=1, implementation="native")
        program = jax.jit(lambda xs: [pool(x) for x in xs]).lower(xs).compile()
        return lambda: np.testing.assert_array_equal([y.max() for y in program(xs)], sizes)
"""


@absltest.skipUnless(sys.platform == "linux", "Reads Linux's list of memory maps.")
class MemoryTest(native_process.TestCase):
    def test_code_is_freed_with_the_last_program_that_calls_it(self):
        script = """
            kept = pools(range(1, 11))
            before = sum(code_maps())
            for first in range(11, 251, 20):
                pools(range(first, first + 20))()
                gc.collect()
                print(sum(code_maps()) - before)
            kept()
        """
        grown = list(map(int, self.run_script(_POOLS, script)))
        self.assertLess(min(grown[6:]), 4 * grown[0])

    @absltest.skipUnless(platform.libc_ver()[0] == "glibc", "Asks glibc what is allocated.")
    def test_a_thread_has_one_scratch_until_it_ends(self):
        script = """
            import ctypes, functools, threading, time
            class Usage(ctypes.Structure):
                _fields_ = [("counts", ctypes.c_int * 10)]
            mallinfo = ctypes.CDLL(None).mallinfo
            mallinfo.restype = Usage
            def blocks():
                counts = mallinfo().counts
                return (counts[4] + counts[7]) / (2 << 20)  # Mapped, and in the heap.
            def compiled(size):
                pool = lambda x: jk.global_max_pool(x, rank=2, implementation="native")
                return functools.partial(jax.jit(pool).lower(x[:1, :size]).compile(), x[:1, :size])
            programs = [compiled(2)]
        """
        threads = """
            programs.append(compiled(3))
            barrier = threading.Barrier(41, timeout=60)
            def serve():
                # Such small programs run on the calling thread.
                jax.block_until_ready([program() for program in programs])
                barrier.wait(), barrier.wait()
            before, threads = blocks(), [threading.Thread(target=serve) for _ in range(40)]
            [thread.start() for thread in threads]
            barrier.wait(), print(blocks() - before), barrier.wait()
            # A thread frees its scratch a little after `join` would return.
            deadline = time.monotonic() + 10
            while blocks() - before > 4 and time.monotonic() < deadline:
                time.sleep(0.01)
            print(blocks() - before)
        """
        output = self.run_script(script, _SECOND_IMPORTS["forgotten"], threads)
        during, after = map(float, output)
        self.assertBetween(during, 36, 44)
        self.assertLess(after, 4)

    def test_kernels_share_memory_maps(self):
        script = """
            pools([1])()
            before = len(code_maps())
            kept = pools(range(500, 560))
            kept()
            print(len(code_maps()) - before)
        """
        (new_maps,) = self.run_script(_POOLS, script)
        self.assertLess(int(new_maps), 30)


if __name__ == "__main__":
    absltest.main()
