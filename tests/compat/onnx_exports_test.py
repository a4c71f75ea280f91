"""Models that PyTorch exported, at five opsets, give what PyTorch gave."""

import pathlib

import numpy as np
import onnx
import onnx_graphs
import support
from absl.testing import absltest, parameterized

with np.load(pathlib.Path(__file__).parents[1] / "golden/front_ends/onnx_exports.npz") as _file:
    _GOLDEN = dict(_file)


def _under(prefix):
    return {key.removeprefix(prefix): a for key, a in _GOLDEN.items() if key.startswith(prefix)}


class ExportsTest(support.TestCase):
    @parameterized.parameters(sorted({key.split("/")[0] for key in _GOLDEN}))
    def test_export(self, name):
        self.compile_quickly()
        models = _under(f"{name}/model/")
        self.assertNotEmpty(models)
        for opset, data in models.items():
            model = onnx.load_from_string(data.tobytes())
            outputs, nodes = onnx_graphs.run_model(model, _under(f"{name}/input/"))
            self.assertNotEmpty(nodes, f"run_node had nothing to run at opset {opset}")
            for y, expected in zip(outputs, _under(f"{name}/result/").values(), strict=True):
                support.assert_close(y, expected, what=f"{nodes}")


if __name__ == "__main__":
    absltest.main()
