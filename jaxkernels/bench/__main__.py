"""Times jaxkernels' operators, and checks them against the reference.

Usage: python -m jaxkernels.bench [OPERATOR] [flags]

With no operator, runs one realistic workload of each family.
"""

import json
import pathlib
import sys
from collections.abc import Sequence

import jax
from absl import app, flags, logging

from jaxkernels.bench import _binding, _flags, _measure, _table
from jaxkernels.bench._flags import FLAGS

flags.adopt_module_key_flags(_flags)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _profile(programs: Sequence[_measure.Program], directory: str) -> None:
    """Makes calls of its own, since the profiler would slow the timed ones."""
    with jax.profiler.trace(directory, create_perfetto_trace=True):
        for program in programs:
            for _ in range(3):
                with jax.profiler.TraceAnnotation(program.workload.operator):
                    program()
    _note(f"Wrote a trace under {directory}")


def _run(operators: Sequence[str]) -> int:
    workloads = _flags.workloads(operators)
    for directory in filter(None, (FLAGS.profile, FLAGS.dump_hlo)):
        pathlib.Path(directory).mkdir(parents=True, exist_ok=True)
    cores = _binding.bind(FLAGS.threads, FLAGS.power_mode)
    if FLAGS.dtype == "float64":
        jax.config.update("jax_enable_x64", True)
    device = jax.devices()[0].device_kind
    setting = f"{FLAGS.dtype}, {FLAGS.data_format}, forward" + " and backward" * FLAGS.backward
    _note(f"JAX {jax.__version__} on {device}{f', cores {cores}' if cores else ''}: {setting}")

    programs, results = [], []
    for number, workload in enumerate(workloads, start=1):
        _note(f"[{number}/{len(workloads)}] {workload.operator}")
        program = _measure.build(workload, backward=FLAGS.backward)
        if FLAGS.dump_hlo:
            path = pathlib.Path(FLAGS.dump_hlo, f"{workload.operator}.hlo.txt")
            path.write_text(program.compiled.as_text() or "")
        programs.append(program)
        results.append(
            _measure.measure(
                program, warmup=FLAGS.warmup, repeats=FLAGS.repeats, check=FLAGS.check_result
            )
        )
        for kernel in results[-1]["kernels"]:
            _note(f"  {kernel}")
    if FLAGS.profile:
        _profile(programs, FLAGS.profile)

    if FLAGS.json:
        report = {"jax": jax.__version__, "device": device, "cores": cores, "results": results}
        print(json.dumps(report, indent=2))
    else:
        print(_table.markdown([_table.cells(result) for result in results]))
    failed = [result["operator"] for result in results if result["passed"] is False]
    if failed:
        _note(f"error: not within tolerance of the reference: {', '.join(failed)}")
    return int(bool(failed))


def main(argv: Sequence[str]) -> int:
    if not FLAGS["verbosity"].present:
        logging.set_verbosity(logging.WARNING)
    try:
        return _run(argv[1:])
    except (ValueError, TypeError, NotImplementedError, OSError, MemoryError) as error:
        _note(f"error: {error}")
        return 2


def parse_flags(argv: list[str]) -> list[str]:
    """absl's own parser exits with 1, which here means a failed check."""
    try:
        return FLAGS(argv)
    except flags.Error as error:
        _note(f"error: {error}; --help lists the flags")
        sys.exit(2)


if __name__ == "__main__":
    app.run(main, flags_parser=parse_flags)
