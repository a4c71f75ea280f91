"""Reads the table of docs/preprocessing.md, and evaluates its cells."""

import pathlib
from typing import NamedTuple

import detection_cases
import numpy as np

import jaxkernels as jk

_TESTS = pathlib.Path(__file__).parents[1]
GOLDEN = _TESTS / "golden/detection/preprocessing.npz"
# The stored results are of this picture, at this `(height, width)`.
SMALL = detection_cases.picture((37, 50, 3)), (16, 21)


class Row(NamedTuple):
    theirs: str
    ours: str
    difference: float


def rows():
    page = (_TESTS.parent / "docs/preprocessing.md").read_text(encoding="utf-8")
    lines = [line.split("|")[2:-1] for line in page.splitlines() if line.startswith("|")][2:]
    return [Row(theirs.strip(" `"), ours.strip(" `"), float(most)) for theirs, ours, most in lines]


def evaluate(cell, x, size, **names):
    """The cell's result, channels-last. `names` are those of the other libraries."""
    ours = {"jk": jk, "pillow": jk.compat.pillow, "F": jk.compat.torch}
    arrays = {"x": x, "floats": x.astype(np.float32), "tensor": np.moveaxis(x, -1, 0)}
    y = np.asarray(eval(cell, ours | arrays | dict(zip("hw", size, strict=True)) | names))
    return np.moveaxis(y, 0, -1) if "tensor" in cell else y


def largest_difference(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    return np.abs(a.astype(np.float64) - b).max()
