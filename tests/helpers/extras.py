"""Skips tests whose optional packages are missing, except where CI has installed them."""

import importlib.util
import os
import unittest


def unavailable(reason):
    required = os.environ.get("JAXKERNELS_REQUIRE_EXAMPLES") == "1"
    return AssertionError(reason) if required else unittest.SkipTest(reason)


def require(*packages):
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise unavailable(f"{missing} are missing: pip install '.[examples]'")
