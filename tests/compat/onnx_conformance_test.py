"""Runs ONNX's own node cases, as the installed `onnx` package generates them."""

import importlib
import warnings

import jax
import numpy as np
import onnx
import support
from absl.testing import absltest, parameterized
from onnx.backend.test.case import node as node_cases
from torch_calls import quick_jit

from jaxkernels.compat import onnx as front_end
from jaxkernels.compat.onnx._versions import OPERATORS

_CASES_IN_ONNX_1_24 = 157
_STATIC_INPUTS = {"roi", "scales", "sizes", "size", "output_shape"}


def _load():
    # Importing a module registers its cases. The public `collect_testcases` imports them all.
    for operator in OPERATORS:
        # ONNX's cases set an array's shape in place, which NumPy 2.5 deprecates.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            importlib.import_module(f"{node_cases.__name__}.{operator.lower()}")
    return [case for case in node_cases._NodeTestCases if "_expanded" not in case.name]


_CASES = _load()


class ConformanceTest(support.TestCase):
    def test_every_operator_has_its_cases(self):
        self.assertGreaterEqual(len(_CASES), _CASES_IN_ONNX_1_24)
        self.assertCountEqual({case.model.graph.node[0].op_type for case in _CASES}, OPERATORS)

    @parameterized.named_parameters((case.name.removeprefix("test"), case) for case in _CASES)
    def test_case(self, case):
        (node,) = case.model.graph.node
        (opset,) = (entry.version for entry in case.model.opset_import)
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        roles = dict(
            zip(node.input, onnx.defs.get_schema(node.op_type, opset).inputs, strict=False)
        )
        ((inputs, expected),) = case.data_sets
        given = dict(zip(filter(None, node.input), inputs, strict=True))

        @quick_jit
        def run(traced):
            arrays = [(given | traced).get(name) for name in node.input]
            return front_end.run_node(
                node.op_type, arrays, attributes, num_outputs=len(expected), opset=opset
            )

        with jax.default_matmul_precision("highest"):
            actual = run({n: a for n, a in given.items() if roles[n].name not in _STATIC_INPUTS})
        for y, wanted in zip(actual, expected, strict=True):
            self.assertEqual(y.dtype, jax.dtypes.canonicalize_dtype(wanted.dtype))
            self.assertEqual(y.shape, wanted.shape)
            np.testing.assert_allclose(y, wanted, rtol=case.rtol, atol=case.atol)


if __name__ == "__main__":
    absltest.main()
