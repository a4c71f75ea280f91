"""On macOS, a child process tries generated code first. These tests do the same on any system."""

import sys
from unittest import mock

import native_process
from absl.testing import absltest, parameterized

from jaxkernels._src.native import entry, system

_ON = """
    from jaxkernels._src.native import system
    system.NEEDS_TRIAL = True
"""
_RIGHT = """
    expected = jk.reference.conv2d(x, weight, padding=1)
    np.testing.assert_allclose(layer(weight, x), expected, atol=1e-2)
"""


class TrialTest(native_process.TestCase):
    def test_kernels_run_once_it_has_passed_and_the_cache_remembers_that(self):
        on = {"JAX_COMPILATION_CACHE_DIR": str(self.folder)}
        script = """
            system.failure_in_child = mock.Mock(wraps=system.failure_in_child)
            print(is_native(layer, weight, x), system.failure_in_child.call_count)
        """
        self.assertEqual(self.run_script(_ON, script, _RIGHT, **on), ["True", "1"])
        self.assertEqual(self.run_script(_ON, script, _RIGHT, **on), ["True", "0"])

    @parameterized.named_parameters(
        ("a_crash", "compiler.Library = lambda _: ctypes.string_at(8)", "ended with status"),
        ("a_wrong_result", "values._intrinsic = lambda _, first, *others: first", "is wrong"),
    )
    def test_xla_runs_after(self, fault, reason):
        # Python imports this module as it starts, and only the child finds it.
        imports = "import ctypes; from jaxkernels._src.native import compiler, values"
        start = f"{imports}\n{fault}\n"
        (self.folder / "sitecustomize.py").write_text(start)
        script = f"""
            sys.path.insert(0, str(folder))
            with warnings.catch_warnings(record=True) as caught:
                assert not is_native(layer, weight, x)
            assert "{reason}" in str(caught[0].message)
            assert "{reason}" in jk.explain(layer, weight, x)
            try:
                jk.conv2d(x, weight, implementation="native")
            except NotImplementedError as error:
                print("{reason}" in str(error))
        """
        self.assertEqual(self.run_script(_ON, script, _RIGHT), ["True"])


class ImportTest(parameterized.TestCase):
    def test_the_jump_passes_its_trial(self):
        self.assertIsNone(system.failure_in_child("-P", "-S", system.__file__))

    def test_a_jump_that_failed_is_never_made(self):
        with (
            mock.patch.multiple(system, NEEDS_TRIAL=True, PASSED="what no child prints"),
            mock.patch.object(system, "jump_through", side_effect=AssertionError),
        ):
            self.assertIn("ended with status", entry._register_jump())

    @parameterized.parameters({"frozen": True}, {"executable": "/Applications/Editor"})
    def test_an_application_is_not_started_again(self, **attributes):
        with (
            mock.patch.multiple(sys, create=True, **attributes),
            mock.patch.object(system.subprocess, "run", side_effect=AssertionError),
        ):
            self.assertIn("no Python executable", system.failure_in_child("-V"))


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
            for name in ("calloc", "free", "memcpy", "memmove", "memset", "sched_yield"):
                add(f"_{name}", ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value)
            ctypes.CDLL.sys_icache_invalidate = mock.Mock()
            platform.machine = lambda: "arm64"
            with mock.patch("sys.platform", "darwin"):
                import jaxkernels
        """
        script = """
            from jaxkernels._src.native import loader, system
            assert system.NEEDS_TRIAL and ctypes.CDLL.sys_icache_invalidate.called
            fused = jax.jit(jk.accelerate(lambda x: jax.nn.silu(layer(weight, x))))
            expected = jk.reference.swish(jk.reference.conv2d(x, weight, padding=1))
            np.testing.assert_allclose(fused(x), expected, atol=1e-2)
            print(*{loader.unpack(code)[:4].hex() for code in loader._recent.values()})
        """
        self.assertEqual(self.run_script(script, before_import=as_on_a_mac), ["cffaedfe"])


if __name__ == "__main__":
    absltest.main()
