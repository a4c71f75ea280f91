"""Reads the table of docs/porting.md, and evaluates its cells."""

import functools
import pathlib

import numpy as np
import onnx
import support

_TESTS = pathlib.Path(__file__).parents[1]
GOLDEN = _TESTS / "golden" / "front_ends" / "porting.npz"
_CHANNELS_LAST = ("Flax, JAX", "jaxkernels")


def rows():
    """For each row's name, the source of each cell that is not empty, by column."""
    page = (_TESTS.parent / "docs" / "porting.md").read_text(encoding="utf-8")
    section = page.split("## The porting table")[1].split("\n## ")[0]
    lines = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
    (_, *columns), _, *body = ([cell.strip(" `") for cell in line] for line in lines)
    return {
        name: {column: cell for column, cell in zip(columns, cells, strict=True) if cell}
        for name, *cells in body
    }


def key(column, cell):
    """A golden output is filed under its cell's text, so editing the cell needs a new one."""
    return f"{column}: {cell}"


def _values(*shape):
    return np.sin(np.arange(1, np.prod(shape) + 1) ** 2.0).reshape(shape).astype(np.float32)


def evaluate(column, cell, names, convert=np.asarray):
    """The channels-first result of a cell, whose functions are in `names`."""
    layout = "channels_last" if column in _CHANNELS_LAST else "channels_first"
    images = {"x": (6, 8, 4), "v": (2, 3, 3, 4), "offset": (4, 6, 18), "mask": (4, 6, 9)}
    arrays = {
        **{name: support.image_in(layout, _values(1, *shape)) for name, shape in images.items()},
        "w": support.weight_in(layout, _values(3, 3, 4, 4)),
        "w3": support.weight_in(layout, _values(2, 2, 2, 4, 4)),
        "b": _values(4),
        "grid": _values(1, 3, 5, 2),
        "theta": _values(1, 2, 3),
        "boxes": np.float32([[0.5, 1, 6, 4.5], [2, 0, 3.5, 5]]),
        "boxes_num": np.int32([2]),
        "batch_indices": np.int64([0, 0]),
    }
    arrays = {name: convert(np.ascontiguousarray(array)) for name, array in arrays.items()}
    for suffix in ("", "3"):
        arrays["params" + suffix] = {
            "params": {"kernel": arrays["w" + suffix], "bias": arrays["b"]}
        }
    y = np.asarray(eval(cell, names | arrays))
    return support.image_in("channels_first", y) if column in _CHANNELS_LAST else y


def onnx_names(run_node):
    """Every ONNX operator as a function."""

    def call(op_type, *inputs, num_outputs=1, **attributes):
        outputs = run_node(op_type, inputs, attributes, num_outputs=num_outputs)
        return outputs if num_outputs > 1 else outputs[0]

    return {s.name: functools.partial(call, s.name) for s in onnx.defs.get_all_schemas()}
