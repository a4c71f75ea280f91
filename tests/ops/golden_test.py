"""The kernels and the references against stored outputs of PyTorch and torchvision."""

import functools
import inspect
import json
import pathlib

import forms
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_FILES = {
    path.stem: path for path in sorted(pathlib.Path(__file__).parents[1].glob("golden/*.npz"))
}


def _cases():
    for operator, path in _FILES.items():
        with np.load(path) as file:
            entries = dict(file)
        for case in (key.removesuffix("/options") for key in entries if key.endswith("/options")):
            yield f"_{operator}_{case}", operator, _under(f"{case}/", entries)


def _under(prefix, entries):
    return {key.removeprefix(prefix): a for key, a in entries.items() if key.startswith(prefix)}


def _bind(function, case):
    fixed = {"data_format": "channels_first", "precision": "highest"}
    taken = {n: v for n, v in fixed.items() if n in inspect.signature(function).parameters}
    return functools.partial(function, **json.loads(case["options"].item()), **taken)


class GoldenTest(support.TestCase):
    @parameterized.named_parameters(_cases())
    def test_reference(self, operator, case):
        reference = _bind(getattr(jk.reference, operator), case)
        support.assert_close(reference(**_under("input.", case)), case["output"], "float64")

    @parameterized.named_parameters(_cases())
    def test_kernel(self, operator, case):
        # The suites tie every other form to the same reference and the same rules for gradients.
        with forms.portable():
            y, gradients = support.value_and_gradients(
                _bind(getattr(jk, operator), case), _under("input.", case), case["cotangent"]
            )
        support.assert_close(y, case["output"])
        for name, expected in _under("gradient.", case).items():
            support.assert_close(gradients[name], expected, what=f"the gradient of {name}")


if __name__ == "__main__":
    absltest.main()
