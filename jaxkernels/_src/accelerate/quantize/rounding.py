"""Rounds a layer's weights so that their errors cancel as far as they can."""

import numpy as np

from jaxkernels._src.accelerate.quantize.layers import Numbers

# The share of the mean variance that every input is taken to have by itself, beyond what was seen.
_DAMPING = 0.02
_BLOCK = 32


def nearest(exact: Numbers) -> Numbers:
    return np.asarray(np.round(exact).clip(-127, 127))


def with_sums_kept(exact: Numbers) -> Numbers:
    """Rounds the taps nearest to a tie the other way, until the sum of each filter's is right.

    Neighbouring pixels are alike, so the error of that sum matters more than any one tap's. The
    idea is SQuant's (arXiv 2202.07471).
    """
    codes = np.round(exact)
    if exact.shape[-1] > 1:
        error = exact - codes
        missing = np.round(error.sum(-1, keepdims=True))
        order = np.argsort(error * -np.sign(missing), -1)
        flips = np.sign(missing) * (np.arange(exact.shape[-1]) < np.abs(missing))
        np.put_along_axis(error, order, flips, -1)
        codes += error
    return nearest(codes)


def with_errors_passed_on(exact: Numbers, covariance: Numbers) -> Numbers:
    """Rounds one input's weights at a time, and lets the later inputs like it make up the error.

    This is GPTQ (arXiv 2210.17323).
    """
    size = len(covariance)
    damped = covariance + np.eye(size) * (_DAMPING * np.trace(covariance) / size or 1)
    # The last input is rounded first. Column i has the others' shares of the error of input i.
    lower = np.linalg.cholesky(damped)
    shares = (lower / lower.diagonal()).astype(np.float32)
    wanted = np.ascontiguousarray(exact.reshape(-1, size).T)
    codes, errors = wanted.copy(), np.zeros_like(wanted)
    for end in range(size, 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        codes[start:end] += shares[end:, start:end].T @ errors[end:]
        for i in reversed(range(start, end)):
            codes[i] = nearest(codes[i] + shares[i + 1 : end, i] @ errors[i + 1 : end])
            errors[i] = wanted[i] - codes[i]
    return codes.T.reshape(exact.shape)
