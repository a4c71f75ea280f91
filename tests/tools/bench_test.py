"""The bench command, as a user runs it."""

import contextlib
import gzip
import io
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from unittest import mock

import jax
from absl import flags
from absl.testing import absltest, flagsaver, parameterized

import jaxkernels as jk
from jaxkernels.bench import __main__ as command
from jaxkernels.bench import _binding, _flags

SMALL = ("--batch=2", "--in_channel=4", "--in_height=9", "--in_width=8", "--repeats=2")


@contextlib.contextmanager
def parsed(*arguments):
    with flagsaver.flagsaver():
        yield flags.FLAGS(["bench", *arguments])


def run(*arguments):
    """The exit status, standard output and standard error."""
    out, err = io.StringIO(), io.StringIO()
    with (
        parsed(*arguments) as argv,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        return command.main(argv), out.getvalue(), err.getvalue()


def workloads(*arguments):
    with parsed(*arguments) as argv:
        return _flags.workloads(argv[1:])


class FlagsTest(parameterized.TestCase):
    def test_no_operator_means_one_of_each_family(self):
        operators = [workload.operator for workload in workloads()]
        self.assertEqual(operators, ["deform_conv2d", "conv3d", "max_pool", "interpolate", "swish"])

    def test_every_public_operator_has_a_workload(self):
        for name in jk.reference.__all__:
            (workload,) = workloads(name)
            self.assertEqual(workload.operator, name)
            result = jax.eval_shape(workload.forward(), workload.types())
            self.assertGreater(jax.tree.leaves(result)[0].size, 0)

    def test_paddle_lite_defaults_and_operation_count(self):
        (workload,) = workloads("deform_conv2d")
        expected = {
            "x": (1, 112, 112, 32),
            "weight": (3, 3, 32, 32),
            "bias": (32,),
            "offset": (1, 112, 112, 18),
            "mask": (1, 112, 112, 9),
        }
        self.assertEqual(workload.shapes, expected)
        self.assertEqual(workload.operations(112 * 112 * 32), 231_211_008)

    def test_paddle_lite_flags(self):
        line = (
            "deform_conv2d --batch=3 --in_channel=4 --in_height=9 --in_width=12 --out_channel=6 "
            "--group=2 --kernel_h=1 --kernel_w=2 --pad_h=0 --pad_w=2 --stride_h=2 --stride_w=1 "
            "--dila_h=1 --dila_w=3 --flag_act=4 --flag_bias=false --leakey_relu_alpha=0.5"
        )
        (workload,) = workloads(*line.split())
        shapes = {"x": (3, 9, 12, 4), "weight": (1, 2, 2, 6)}
        self.assertEqual(workload.shapes, shapes | {"offset": (3, 5, 13, 8), "mask": (3, 5, 13, 4)})
        self.assertEqual(workload.options["activation"], "leaky_relu")
        self.assertEqual(workload.options["negative_slope"], 0.5)

    @parameterized.parameters(
        ("conv4d", "one operator of"),
        ("--batch=2", "--batch needs an operator"),
        ("relu --kernel_h=2", "--kernel_h has no effect"),
        ("deform_conv2d --in_depth=2", "--in_depth has no effect"),
        ("interpolate --out_height=4 --scale=2", "--scale has no effect"),
        ("conv3d --flag_act=3", "--flag_act must be"),
        ("conv3d --group=5", "must divide"),
        ("conv3d --implementation=pallas", "has no such backend"),
        ("max_pool --kernel_h=200", "would be empty"),
        ("interpolate --method=spline", "method must be"),
        ("relu --dtype=uint8", "uint8 is for interpolate"),
        ("conv2d --in_height=40000 --in_width=40000", "2**31"),
    )
    def test_bad_flags_are_named(self, arguments, message):
        status, out, err = run(*arguments.split())
        self.assertEqual((status, out), (2, ""))
        self.assertIn(message, err)

    @parameterized.parameters("--bogus=1", "--batch=0", "--dtype=int8", "--repeats=many")
    def test_an_unreadable_flag_has_the_status_of_a_bad_one(self, flag):
        err = io.StringIO()
        with (
            flagsaver.flagsaver(),
            contextlib.redirect_stderr(err),
            self.assertRaises(SystemExit) as stop,
        ):
            command.parse_flags(["bench", "conv2d", flag])
        self.assertEqual(stop.exception.code, 2)
        self.assertIn(flag[2:].split("=")[0], err.getvalue())


class RunTest(parameterized.TestCase):
    @parameterized.parameters(
        "deform_conv2d --backward --flag_act=2 --dtype=bfloat16",
        "conv3d --in_depth=3 --backward --data_format=channels_first --implementation=xla",
        "max_pool --in_depth=4 --backward --dtype=float16 --implementation=XLA",
        "avg_pool --divisor=3 --ceil_mode",
        "interpolate --out_width=5 --method=cubic --antialias --data_format=channels_first",
        "swish --beta=0.5",
        "conv_transpose2d --out_channel=3",
        "max_pool_with_indices --backward",
        "max_unpool --backward --data_format=channels_first",
        "grid_sample --boundary=border --data_format=channels_first",
        "grid_sample --dtype=uint8 --fill=114",
        "interpolate --dtype=uint8 --method=lanczos",
        "roi_align --boxes=3 --sampling_ratio=2",
        "multiscale_roi_align --boxes=3 --implementation=xla",
    )
    def test_json_report(self, arguments):
        status, out, _ = run(*arguments.split(), *SMALL, "--json")
        (result,) = json.loads(out)["results"]
        self.assertEqual((status, result["passed"]), (0, True))
        self.assertEqual(result["backend"], f"{jax.default_backend()}/xla")
        self.assertBetween(result["min_ms"], 0, result["mean_ms"])
        self.assertEqual(result["gradient_error"] is not None, "--backward" in arguments)
        self.assertEqual(result["gops"] is not None, "conv" in arguments)

    @absltest.skipUnless(jax.default_backend() == "cpu", "Native kernels need a CPU.")
    @parameterized.parameters("deform_conv2d", "max_pool")
    def test_the_backend_column_names_a_native_kernel(self, operator):
        status, out, _ = run(operator, "--implementation=native", *SMALL, "--json")
        self.assertEqual((status, json.loads(out)["results"][0]["backend"]), (0, "cpu/native"))
        self.assertRegex(json.loads(out)["results"][0]["kernels"][0], f"^native_.*: {operator}")

    @parameterized.named_parameters(
        ("value", lambda x: jax.nn.relu(x) + 1e-3),
        ("nan", lambda x: x * float("nan")),
        ("gradient", lambda x: jax.lax.stop_gradient(jax.nn.relu(x) - x) + x),
    )
    def test_a_wrong_kernel_fails(self, kernel):
        with mock.patch.object(jk, "relu", kernel):
            status, out, _ = run("relu", "--backward", *SMALL)
            self.assertEqual(status, 1)
            self.assertIn("FAILED", out)
            self.assertEqual(run("relu", "--check_result=false", *SMALL)[0], 0)

    @absltest.skipUnless(sys.platform == "linux", "Only Linux can bind a process.")
    def test_a_process_of_its_own_binds_profiles_and_dumps(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        arguments = ["avg_pool", *SMALL, "--threads=1", "--json"]
        arguments += [f"--profile={folder}/trace", f"--dump_hlo={folder}/hlo"]
        script = (
            "import atexit, os, runpy, sys\n"
            "threads = lambda: map(int, os.listdir('/proc/self/task'))\n"
            "masks = lambda: {len(os.sched_getaffinity(t)) for t in threads()}\n"
            "atexit.register(lambda: print('cores a thread:', masks(), file=sys.stderr))\n"
            "runpy.run_module('jaxkernels.bench', run_name='__main__')"
        )
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments],
            capture_output=True,
            text=True,
            check=True,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )
        self.assertLen(json.loads(done.stdout)["cores"], 1)
        self.assertIn("cores a thread: {1}", done.stderr)
        self.assertIn("HloModule jit_avg_pool", (folder / "hlo/avg_pool.hlo.txt").read_text())
        self.assertNotEmpty(list(folder.rglob("*.xplane.pb")))
        (trace,) = folder.rglob("perfetto_trace.json.gz")
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        self.assertIn("avg_pool", {event.get("name") for event in events})


class BindingTest(parameterized.TestCase):
    @parameterized.parameters(
        (None, 0, [3, 2]),
        (None, 1, [0, 1]),
        (None, 2, [3, 2, 0, 1]),
        (1, 1, [0]),
        (3, 3, [3, 2, 0]),
    )
    def test_power_mode_picks_cores_by_speed(self, threads, power_mode, cores):
        self.assertEqual(_binding.choose({0: 10, 1: 10, 2: 20, 3: 30}, threads, power_mode), cores)

    def test_equal_cores_are_all_fast(self):
        self.assertEqual(_binding.choose({0: 5, 1: 5}, None, 0), [0, 1])
        with self.assertRaisesRegex(ValueError, "one speed"):
            _binding.choose({0: 5, 1: 5}, None, 1)
        with self.assertRaisesRegex(ValueError, "--threads=3.*only 2 cores"):
            _binding.choose({0: 5, 1: 5}, 3, 2)


if __name__ == "__main__":
    absltest.main()
