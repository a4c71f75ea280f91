"""`prepare` keeps the arrays that a function holds, in whatever Python object."""

import collections
import dataclasses
import enum
import types

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxkernels as jk

_Part = enum.Enum("_Part", "WEIGHT BIAS")


@dataclasses.dataclass(frozen=True)
class _Layer:
    weight: object

    def __call__(self, x):
        return x * self.weight


def _in_an_object(weight):
    return _Layer(weight)


def _in_a_method(weight):
    return _Layer(weight).__call__


def _in_a_namespace(weight):
    model = types.SimpleNamespace(layers=[_Layer(weight)])
    return lambda x: model.layers[0](x)


def _in_a_cycle(weight):
    model = {"weights": [weight]}
    model["parent"] = model
    return lambda x: x * model["weights"][0]


def _under_unsortable_keys(weight):
    parts = collections.defaultdict(int, {_Part.WEIGHT: weight, _Part.BIAS: 0})
    return lambda x: x * parts[_Part.WEIGHT] + parts["missing"]


def _in_a_keyword_default(weight):
    return lambda x, *, weight=weight: x * weight


class SnapshotTest(parameterized.TestCase):
    @parameterized.parameters(
        _in_an_object,
        _in_a_method,
        _in_a_namespace,
        _in_a_cycle,
        _under_unsortable_keys,
        _in_a_keyword_default,
    )
    def test_a_later_change_reaches_only_the_original(self, holding):
        weight, x = np.float32([2, 3]), jnp.ones(2)
        function = holding(weight)
        run = jk.prepare(function)
        weight[:] = 5
        self.assertEqual((run(x).tolist(), function(x).tolist()), ([2, 3], [5, 5]))

    def test_a_dictionary_of_layers_keeps_its_order(self):
        def horner(layers, x):
            for weight in layers.values():
                x = x * 10 + weight
            return x

        layers = {"layer9": jnp.float32(1), "layer10": np.array(2, np.float32)}
        self.assertEqual(jk.prepare(horner, layers)(0.0), 12)
        self.assertEqual(jk.prepare(lambda x: horner(layers, x))(0.0), 12)


if __name__ == "__main__":
    absltest.main()
