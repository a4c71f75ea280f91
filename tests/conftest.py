"""Imports `support` before any test module can start JAX with a single CPU device."""

import support  # noqa: F401
