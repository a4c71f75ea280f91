"""Set-up for pytest, and its `--part` option."""

import gc

import pytest
import support  # noqa: F401  Before any test module can start JAX with a single CPU device.


def pytest_addoption(parser):
    parser.addoption("--part", default="1/1", help="I/N runs every Nth test, from the Ith.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    # Cases of one test are neighbours, so each part gets some of them.
    part, parts = map(int, config.getoption("part").split("/"))
    items[:] = items[part - 1 :: parts]
    # Tracing makes many objects that live on in JAX's caches, and collecting them finds nothing.
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)
