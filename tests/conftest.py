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
    parser.addoption("--part", help="I/N runs every Nth of all tests, from the Ith.")


def _is_quick(config):
    """Naming files or tests runs all of those."""
    return not any(map(config.getoption, ("all", "part", "lf", "file_or_dir", "keyword")))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if _is_quick(config):
        items[:] = quick_check.select(items)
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
    if _is_quick(config):
        terminalreporter.write_line(quick_check.LEFT_OUT)
