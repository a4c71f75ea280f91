"""Every operator on four devices: the single-device result, and no needless communication."""

import dataclasses
import functools
import math
import pathlib
import re

import forms
import jax
import numpy as np
import operator_calls
import support
from absl.testing import absltest, parameterized
from jax.sharding import AxisType
from operator_calls import each_form

import jaxkernels as jk

_DEVICES = 4
_COLLECTIVE = re.compile(
    r"= (.*) (all-gather|all-reduce|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\((.*)"
)


def _collectives(compiled):
    """The kind of each, the shapes that it sends, and the rest of its line."""
    return [
        (kind, [tuple(map(int, re.findall(r"\d+", s))) for s in re.findall(r"\[.*?]", sent)], rest)
        for sent, kind, rest in _COLLECTIVE.findall(compiled.as_text())
    ]


def _one_image_a_device(call):
    def doubled(arrays):
        return {
            name: a if name in call.unbatched else np.concatenate([a, a[::-1]])
            for name, a in arrays.items()
        }

    return dataclasses.replace(call, arrays=doubled(call.arrays), integers=doubled(call.integers))


class _TestCase(operator_calls.TestCase):
    def setUp(self):
        super().setUp()
        self.devices = jax.devices("cpu")[:_DEVICES]
        if len(self.devices) < _DEVICES:
            self.skipTest(f"JAX was started with fewer than {_DEVICES} CPU devices.")


class ShardedBatchTest(_TestCase):
    def check(self, call, form, axis_type, wrap=lambda function, *_: function):
        call = _one_image_a_device(call)
        mesh = jax.sharding.Mesh(self.devices, ("batch",), axis_types=(axis_type,))
        function = wrap(call, mesh, call.specs)
        train = functools.partial(call.train, function=function)
        with forms.use(form), jax.set_mesh(mesh):
            args = jax.device_put((call.all_arrays, call.cotangent), (call.specs, jax.P("batch")))
            compiled = jax.jit(train).lower(*args).compile()
            y, gradients = compiled(*args)
        support.assert_close(y, call.expected)
        support.assert_gradients(gradients, call.reference, call.arrays, call.cotangent)
        # Any box may read any image, unless shard_map says otherwise.
        if call.name.endswith("roi_align") and function is call:
            return
        for array in (y, *(g for name, g in gradients.items() if name not in call.unbatched)):
            self.assertEqual(array.sharding.shard_shape(array.shape)[0], 1)
        sent = []
        for kind, shapes, rest in _collectives(compiled):
            self.assertEqual(kind, "all-reduce")
            self.assertIn("transpose(", rest, "The forward pass communicates.")
            sent += map(math.prod, shapes)
        shared = [array.size for name, array in call.arrays.items() if name in call.unbatched]
        self.assertEqual(sum(sent), sum(shared))

    @each_form()
    def test_automatic_axes(self, call, form):
        self.check(call, form, AxisType.Auto)

    @each_form()
    def test_explicit_axes(self, call, form):
        self.check(call, form, AxisType.Explicit)

    @each_form()
    def test_shard_map(self, call, form):
        def on_each_device(function, mesh, specs):
            return jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=jax.P("batch"))

        self.check(call, form, AxisType.Auto, on_each_device)


class MappedAxisTest(_TestCase):
    @each_form()
    def test_gradients_for_each_example_of_an_explicit_axis(self, call, form):
        """The first array is mapped, and the others are shared, as a model's weights are."""
        mesh = jax.sharding.Mesh(self.devices[:2], ("examples",), axis_types=(AxisType.Explicit,))
        name = next(iter(call.arrays))
        examples = np.stack([call.arrays[name], call.like_arrays(seed=2)[name]])

        def loss(arrays):
            return (call(arrays) * call.cotangent).sum()

        @jax.jit
        def gradients(examples):
            each = jax.vmap(lambda x: jax.grad(loss)(call.arrays | {name: x}))(examples)
            losses = jax.vmap(lambda x: loss(call.arrays | {name: x}))
            return each, jax.grad(lambda xs: losses(xs).sum())(examples)

        with forms.use(form), jax.set_mesh(mesh):
            each, of_sum = gradients(jax.device_put(examples, jax.P("examples")))
        self.assertEqual(of_sum.sharding.shard_shape(examples.shape)[0], 1)
        support.assert_close(of_sum, each[name])
        found = {key: np.asarray(gradient)[1] for key, gradient in each.items()}
        arrays = call.arrays | {name: examples[1]}
        support.assert_gradients(found, call.reference, arrays, call.cotangent)


class ShardedDepthTest(_TestCase):
    @staticmethod
    def layers(x, weight):
        x = jk.conv3d(x, weight, padding=1)
        x = jk.max_pool(x, (3, 3, 3), stride=2, padding=1)
        return jk.avg_pool(x, (3, 3, 3), stride=1, padding=1)

    def train(self, layers, x, weight):
        cotangent = support.random((1, 16, 6, 6, 8))
        step = functools.partial(support.value_and_gradients, layers, cotangent=cotangent)
        arrays = {"x": x, "weight": weight}
        compiled = jax.jit(step).lower(arrays).compile()
        return compiled(arrays), _collectives(compiled)

    @parameterized.parameters(*forms.PLAIN)
    def test_the_recipe_of_the_manual_sends_only_halos(self, form):
        if jax.devices() != self.devices:
            self.skipTest(f"The recipe takes every device, and this test expects {_DEVICES} CPUs.")
        page = (pathlib.Path(__file__).parents[2] / "docs/sharding.md").read_text("utf-8")
        recipe = {}
        with forms.use(form):
            exec(re.search(r"```python\n(.*?)\ny = ", page, re.DOTALL)[1], recipe)
            volume, weight = recipe["volume"], recipe["weight"]
            slabs = jax.device_put(volume, jax.NamedSharding(recipe["mesh"], recipe["by_depth"]))
            actual, collectives = self.train(
                lambda x, weight: recipe["layers"](x, weight), slabs, weight
            )
        with forms.use("portable"):
            expected, _ = self.train(self.layers, volume, weight)
        jax.tree.map(support.assert_close, actual, expected)
        self.assertEqual(
            {(kind, shape) for kind, shapes, _ in collectives for shape in shapes},
            {
                ("collective-permute", (1, 1, 12, 12, 8)),
                ("collective-permute", (1, 1, 6, 6, 8)),
                ("all-reduce", weight.shape),
            },
        )


if __name__ == "__main__":
    absltest.main()
