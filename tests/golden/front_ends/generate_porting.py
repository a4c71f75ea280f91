"""Records what the other frameworks give for the cells of docs/porting.md.

    PYTHONPATH=tests/helpers python tests/golden/front_ends/generate_porting.py PyTorch ONNX

The arguments are the columns to record again. The others are kept, so that each framework can have
an environment of its own.
"""

import sys

import numpy as np
import porting_table


def _pytorch():
    import torch
    import torchvision

    return {"F": torch.nn.functional, "ops": torchvision.ops}, torch.tensor


def _paddle():
    import paddle

    return {"F": paddle.nn.functional, "ops": paddle.vision.ops}, paddle.to_tensor


def _flax():
    import flax.linen
    import jax

    return {"nn": flax.linen, "jax": jax}, jax.numpy.asarray


def _onnx():
    import onnx_graphs

    def run_node(op_type, inputs, attributes, num_outputs):
        arrays = [None if array is None else np.asarray(array) for array in inputs]
        # ONNX Runtime has no RoiAlign in opset 22.
        node = onnx_graphs.Node(op_type, arrays, attributes, 21, num_outputs)
        return onnx_graphs.in_runtime(node)

    return porting_table.onnx_names(run_node), np.asarray


_FRAMEWORKS = {"PyTorch": _pytorch, "Paddle": _paddle, "ONNX": _onnx, "Flax, JAX": _flax}


def main(columns):
    frameworks = {column: _FRAMEWORKS[column]() for column in columns}
    old = dict(np.load(porting_table.GOLDEN)) if porting_table.GOLDEN.exists() else {}
    new = {}
    for row in porting_table.rows().values():
        for column, cell in row.items():
            key = porting_table.key(column, cell)
            if column in frameworks:
                new[key] = porting_table.evaluate(column, cell, *frameworks[column])
            elif key in old:
                new[key] = old[key]
    np.savez_compressed(porting_table.GOLDEN, **new)


if __name__ == "__main__":
    main(sys.argv[1:])
