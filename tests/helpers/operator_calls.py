"""One small call of every operator, for tests that hold all of them to the same rule."""

import dataclasses
import functools
import inspect

import deform_conv_suite
import forms
import jax
import numpy as np
import support
from absl.testing import parameterized
from jax.sharding import PartitionSpec as P

import jaxkernels as jk

_WITHOUT_BATCH = ("weight", "bias", "threshold", "negative_slope", "beta")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Call:
    """One small call of an operator, as a function of a dict of its float arrays."""

    name: str
    arrays: dict
    options: dict = dataclasses.field(default_factory=dict)
    integers: dict = dataclasses.field(default_factory=dict)
    unbatched: tuple = _WITHOUT_BATCH

    def _run(self, function, arrays):
        options = dict(self.options)
        if "precision" in inspect.signature(function).parameters:
            options["precision"] = "highest"
        arrays = self.integers | arrays
        if "fine" in arrays:
            arrays["features"] = [arrays.pop("fine"), arrays.pop("coarse")]
        result = function(**arrays, **options)
        return result[0] if isinstance(result, tuple) else result

    def __call__(self, arrays):
        return self._run(getattr(jk, self.name), arrays)

    def train(self, arrays, cotangent, function=None):
        """The result and the float arrays' gradients. `function` stands in for this call."""
        floats = {name: arrays[name] for name in self.arrays}
        y, pull = jax.vjp(lambda floats: (function or self)(arrays | floats), floats)
        return y, pull(cotangent)[0]

    def reference(self, **arrays):
        return self._run(getattr(jk.reference, self.name), arrays)

    @functools.cached_property
    def expected(self):
        return self.reference(**self.arrays)

    @property
    def cotangent(self):
        return support.random(self.expected.shape, seed=1)

    @property
    def all_arrays(self):
        return self.arrays | self.integers

    @property
    def specs(self):
        return {n: P() if n in self.unbatched else P("batch") for n in self.all_arrays}

    def like_arrays(self, seed):
        if self.name == "box_iou":
            return {name: _boxes(a.shape[1], seed) for name, a in self.arrays.items()}
        return {name: support.random(a.shape, seed=seed) for name, a in self.arrays.items()}


def _arrays(**shapes):
    return {name: support.random(shape) for name, shape in shapes.items()}


def _boxes(count, seed=0):
    return support.random((2, count, 4), seed=seed, scale=0.5) + np.float32([1, 1, 3, 3])


_HOMOGRAPHIES = support.random((2, 3, 3), scale=0.2) + np.eye(3, dtype=np.float32)
_X = _arrays(x=(2, 4, 5, 8))
_VOLUME = _arrays(x=(2, 2, 4, 4, 2), weight=(1, 2, 2, 2, 2), bias=(2,))
_SCALAR = np.array(0.7, np.float32)
_POOL = {"window": (2, 2), "stride": (1, 2), "padding": ((1, 0), 0)}
_BLOCKED = ("portable", "tiny_blocks")
# Each call, followed by the XLA forms to force. Without any, it takes the one that it chooses.
_TABLE = [
    (Call("conv3d", _VOLUME), *forms.PLAIN),
    (Call("conv3d", _VOLUME | _arrays(weight=(1, 2, 2, 1, 2)), {"groups": 2}), "tiny_blocks"),
    (Call("deform_conv2d", deform_conv_suite.inputs((1, 2), size=(3, 4))), *_BLOCKED),
    (Call("max_pool", _X, _POOL), *forms.PLAIN),
    (Call("avg_pool", _X, _POOL), *forms.PLAIN),
    (Call("adaptive_max_pool", _X, {"size": (2, 3)}), "cpu", "tpu"),
    (Call("adaptive_avg_pool", _X, {"size": (2, 3)}), "cpu", "tpu"),
    (Call("interpolate", _X, {"size": (7, 3), "method": "linear"}), "cpu", "tpu"),
    (Call("global_max_pool", _X, {"rank": 2}),),
    (Call("global_avg_pool", _X, {"rank": 2}),),
    *((Call(name, _X),) for name in ("relu", "sigmoid", "tanh", "exp")),
    (Call("relu6", _X | {"threshold": _SCALAR}),),
    (Call("leaky_relu", _X | {"negative_slope": _SCALAR}),),
    (Call("swish", _X | {"beta": _SCALAR}),),
    (Call("conv1d", _arrays(x=(2, 5, 2), weight=(2, 2, 3))),),
    (Call("conv_transpose1d", _arrays(x=(2, 3, 2), weight=(2, 3, 2)), {"stride": 2}),),
    (Call("conv2d", _X | _arrays(weight=(2, 2, 8, 3))),),
    (
        Call("conv_transpose2d", _X | _arrays(weight=(2, 2, 3, 8)), {"stride": 2}),
        "automatic",
        "portable",
    ),
    (Call("conv_transpose3d", _VOLUME),),
    (
        Call(
            "deform_conv3d",
            _arrays(x=(2, 2, 2, 3, 2), offset=(2, 2, 2, 3, 3), weight=(1, 1, 1, 2, 2)),
        ),
    ),
    (Call("max_pool_with_indices", _X, _POOL),),
    (
        Call(
            "max_unpool",
            _arrays(x=(2, 2, 1)),
            {"size": (4,)},
            {"indices": np.int32([[[1], [2]], [[0], [3]]])},
        ),
    ),
    (Call("grid_sample", _X | _arrays(grid=(2, 3, 2, 2))), "cpu"),
    (Call("affine_grid", _arrays(theta=(2, 2, 3)), {"size": (3, 4)}),),
    (Call("perspective_grid", {"matrix": _HOMOGRAPHIES}, {"size": (3, 4)}),),
    (Call("box_iou", {"a": _boxes(3), "b": _boxes(2)}, {"kind": "giou"}),),
    (
        Call(
            "paste_masks", _arrays(masks=(2, 2, 3)) | {"boxes": _boxes(1)[:, 0]}, {"size": (4, 5)}
        ),
        "portable",
    ),
    (
        Call(
            "multiscale_roi_align",
            _arrays(fine=(2, 4, 5, 2), coarse=(2, 2, 3, 2)) | {"boxes": _boxes(1)[:, 0]},
            {"size": (2, 2), "spatial_scales": (1, 0.5), "sampling_ratio": 1},
            {"batch_indices": np.int32([1, 0]), "levels": np.int32([0, 1])},
            unbatched=("fine", "coarse"),
        ),
    ),
    # Its result has a row for each box, so the boxes are what is sharded.
    (
        Call(
            "roi_align",
            _X | {"boxes": np.float32([[0.3, 0.6, 4.4, 3.1], [1.2, 0.1, 2.9, 3.8]])},
            {"size": (2, 2)},
            {"batch_indices": np.int32([1, 0])},
            unbatched=("x",),
        ),
    ),
    (
        Call(
            "deformable_attention",
            _arrays(value=(2, 10, 2, 2), locations=(2, 3, 2, 2, 2, 2), weights=(2, 3, 2, 2, 2)),
            {"spatial_shapes": ((2, 3), (2, 2))},
        ),
    ),
]
# Its indices have no derivative, so tests/ops/nms_test.py transforms it.
WITHOUT_CALL = ("nms",)
CALLS = list({call.name: call for call, *_ in _TABLE}.values())
FORMS = [(call, form) for call, *names in _TABLE for form in names or ["automatic"]]
# An operator with a choice of implementation has a native kernel, which gets its first call.
FORMS += [
    (next(call for call, *_ in _TABLE if call.name == name), "native")
    for name in (call.name for call in CALLS)
    if "implementation" in inspect.signature(getattr(jk, name)).parameters
]


def each_form(only=None, operators=None):
    return parameterized.named_parameters(
        (f"_{call.name}_{form}", call, form)
        for call, form in FORMS
        if (only is None or form in only) and (operators is None or call.name in operators)
    )


class TestCase(support.TestCase):
    def setUp(self):
        super().setUp()
        # These tests are about tracing, and the families' own tests check the optimised code.
        self.compile_quickly()
