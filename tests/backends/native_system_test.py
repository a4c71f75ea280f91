"""What kernels ask of the operating system: huge pages, a turn for another thread, and Mach-O."""

import ctypes
import pathlib
from unittest import mock

import native_process
from absl.testing import absltest, parameterized

from jaxkernels._src.native import compiler, ir, runtime, system, values

_HUGE_PAGES = pathlib.Path("/sys/kernel/mm/transparent_hugepage/enabled")
_ADVISED = """
    import re, resource
    HUGE = 2 << 20
    def advised():
        '''The huge pages that this process has asked for, in whole or in part.'''
        text = pathlib.Path("/proc/self/smaps").read_text()
        maps = re.findall(r"^(\\w+)-(\\w+) .*?^VmFlags:(.*?)$", text, re.M | re.S)
        spans = [(int(start, 16), int(end, 16)) for start, end, flags in maps if " hg" in flags]
        return {page for start, end in spans for page in range(start // HUGE, -(-end // HUGE))}
    def resize(x, side):
        return jk.interpolate(x, (side, side), method="linear", implementation="native")
    x = jax.device_put(x[:1, ..., :16])
"""


@absltest.skipUnless(
    _HUGE_PAGES.exists() and "[madvise]" in _HUGE_PAGES.read_text() and not system.IS_ARM,
    "Needs Linux on x86-64, with huge pages only on request.",
)
class HugePagesTest(native_process.TestCase):
    def test_only_those_inside_a_result_are_asked_for(self):
        script = """
            for side in (100, 330):  # 625 KiB, and 6.6 MiB.
                resize(x, side).block_until_ready()
                before = advised()
                kept = jax.block_until_ready([resize(x, side) for _ in range(20)])
                spans = [(y.unsafe_buffer_pointer(), y.nbytes) for y in kept]
                inside = {p for at, n in spans for p in range(-(-at // HUGE), (at + n) // HUGE)}
                assert advised() - before == inside - before, (side, advised() - before, inside)
                print(len(inside))
        """
        small, large = map(int, self.run_script(_ADVISED, script))
        self.assertEqual(small, 0)
        self.assertGreaterEqual(large, 40)

    def test_a_programs_temporaries_are_mostly_not_faulted_in_small_pages(self):
        script = """
            def many_small(x):  # Each takes 1.4 MiB, and all are kept until the last is made.
                images = [resize(x + i, 150) for i in range(40)]
                return [resize(image * images[-1 - i], 8) for i, image in enumerate(images)]
            program = jax.jit(many_small).lower(x).compile()
            def faults():
                before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                jax.block_until_ready(program(x))
                return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
            pages = program.memory_analysis().temp_size_in_bytes // resource.getpagesize()
            print(min(faults() for _ in range(5)), pages)
        """
        faults, pages = map(int, self.run_script(_ADVISED, script))
        self.assertLess(faults, pages / 4)


class WaitingTest(parameterized.TestCase):
    @parameterized.parameters((0, 0), (runtime._SPINS, 0), (runtime._SPINS + 3, 3))
    def test_a_thread_spins_before_it_yields(self, checks, yields):
        counter, calls = ctypes.c_int64(), []

        def step(kind):
            calls.append(kind)
            counter.value += 1
            return 0

        # The wait ends once it has paused or yielded so often.
        kinds = "counted_pause", "counted_yield"
        functions = {k: ctypes.CFUNCTYPE(ctypes.c_int32)(lambda k=k: step(k)) for k in kinds}
        module, pause = ir.Module(), runtime._pause
        with (
            mock.patch.object(
                runtime, "_pause", lambda: (pause(), values.call("counted_pause", ir.I32))
            ),
            mock.patch.object(system, "YIELD_THREAD", "counted_yield"),
            module.define("wait", ir.VOID, [ir.POINTER], exported=True) as (name,),
        ):
            runtime.wait_for(values.Value(name, ir.POINTER), checks)
            ir.current().append("ret void")
        compiler.provide(**functions)
        library = compiler.Library(compiler.object_code(str(module)))
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("wait"))(ctypes.byref(counter))
        self.assertEqual(calls, ["counted_pause"] * (checks - yields) + ["counted_yield"] * yields)


@absltest.skipUnless(system.MACHINE == "aarch64", "Needs Linux on AArch64.")
class MachOTest(native_process.TestCase):
    def test_apples_code_runs_by_default(self):
        as_on_a_mac = """
            import ctypes, platform
            from llvmlite import binding
            binding.get_default_triple = lambda: "arm64-apple-darwin24"
            # On macOS, LLVM itself drops the underscore that Mach-O puts before a name.
            add = binding.add_symbol
            binding.add_symbol = lambda name, address: add(f"_{name}", address)
            ctypes.CDLL.sys_icache_invalidate = mock.Mock()
            platform.machine = lambda: "arm64"
            with mock.patch("sys.platform", "darwin"):
                from jaxkernels._src.native import system
            for name in (*system.MEMORY_FUNCTIONS, *system.THREAD_FUNCTIONS):
                function = ctypes.CDLL(None)[name.replace("thread_switch", "sched_yield")]
                add(f"_{name}", ctypes.cast(function, ctypes.c_void_p).value)
        """
        script = """
            from jaxkernels._src.native import loader
            assert ctypes.CDLL.sys_icache_invalidate.called
            fused = jax.jit(jk.accelerate(lambda x: jax.nn.silu(layer(weight, x))))
            expected = jk.reference.swish(jk.reference.conv2d(x, weight, padding=1))
            np.testing.assert_allclose(fused(x), expected, atol=1e-2)
            objects = [loader.unpack(code) for code in loader._recent.values()]
            assert any(b"_thread_switch" in code for code in objects)
            print(*{code[:4].hex() for code in objects})
        """
        self.assertEqual(self.run_script(script, before_import=as_on_a_mac), ["cffaedfe"])


if __name__ == "__main__":
    absltest.main()
