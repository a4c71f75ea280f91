"""Holds each row of the porting table to what the other frameworks gave for it."""

import functools

import jax
import numpy as np
import porting_table
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels.compat import onnx, torch

_ROWS = porting_table.rows()
_OUR_NAMES = {
    "jaxkernels": {"jk": jk},
    "PyTorch": {"F": torch, "ops": torch},
    "ONNX": porting_table.onnx_names(functools.partial(onnx.run_node, opset=21)),
}


class PortingTest(support.TestCase):
    def test_the_table_was_found(self):
        self.assertGreaterEqual(len(_ROWS), 19)

    @parameterized.parameters(*_ROWS)
    def test_row(self, name):
        row = _ROWS[name]
        self.assertContainsSubset(["PyTorch", "jaxkernels"], row)
        with np.load(porting_table.GOLDEN) as golden:
            theirs = {c: golden[porting_table.key(c, row[c])] for c in row.keys() - {"jaxkernels"}}
        for column in row.keys() & _OUR_NAMES.keys():
            with jax.default_matmul_precision("highest"):
                ours = porting_table.evaluate(column, row[column], _OUR_NAMES[column])
            for framework, expected in theirs.items():
                support.assert_close(ours, expected, what=f"{row[column]} against {framework}")


if __name__ == "__main__":
    absltest.main()
