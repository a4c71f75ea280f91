"""Set-up for pytest: the quick check, the `--all` option, and a summary of what did not run."""

import collections
import gc
import os

import pytest
import quick_check
import support  # noqa: F401  Before any test module can start JAX with a single CPU device.

# Keras reads this when it is imported.
os.environ["KERAS_BACKEND"] = "jax"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run every test, not the quick check.")
    parser.addoption("--check", choices=quick_check.CHECKS, help="Run this part of the suite.")
    parser.addoption("--part", help="I/N runs every Nth of all tests, from the Ith.")


def _check(config):
    """The part of the suite to run, or `None` for all. Naming files or tests runs all of those."""
    is_named = any(map(config.getoption, ("all", "part", "lf", "file_or_dir", "keyword")))
    return quick_check.CHECKS.get(config.getoption("check") or (None if is_named else "quick"))


def pytest_ignore_collect(collection_path, config):
    """Importing every test takes minutes in an emulator."""
    if (cases := _check(config)) and collection_path.name.endswith("_test.py"):
        name = f"{collection_path.parent.name}/{collection_path.name}"
        return not any(name.startswith(start.partition("::")[0]) for start in cases) or None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if cases := _check(config):
        items[:] = quick_check.select(items, cases)
    part, parts = map(int, (config.getoption("part") or "1/1").split("/"))
    items[:] = items[part - 1 :: parts]
    # On a GPU, every kernel's test fails if these do, and only these say why.
    items.sort(key=lambda item: item.path.name != "gpu_access_test.py")
    # Tracing makes many objects that live on in JAX's caches, and collecting them finds nothing.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)


def pytest_terminal_summary(terminalreporter, config):
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = collections.Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in skipped
    )
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"Skipped {count}: {reason}")
    if _check(config) is quick_check.QUICK:
        terminalreporter.write_line(quick_check.LEFT_OUT)
