"""Proves the kernels on a GPU: `python -m benchmarks.accelerator`."""
