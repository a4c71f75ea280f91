"""What may be passed as an array: any number of batch axes, another float type, a wrapper."""

import dataclasses
import functools
import math

import jax
import numpy as np
import operator_calls
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

# No argument of these declares the rank.
_ONE_BATCH_AXIS = ("grid_sample", "roi_align", "multiscale_roi_align", "deformable_attention")


def _declaring_rank(call):
    extra = {"rank": 2} if call.name.startswith("global_") else {}
    return dataclasses.replace(call, options=call.options | extra)


def _each(calls):
    return parameterized.named_parameters((f"_{call.name}", call) for call in calls)


def _with_batch(array, batch):
    """The examples of `array`, repeated or cut off to fill `batch`."""
    return array[np.arange(math.prod(batch)).reshape(batch) % len(array)]


_RANKED = [
    _declaring_rank(call)
    for call in operator_calls.CALLS
    if call.name not in _ONE_BATCH_AXIS
    and ("conv" in call.name or call.options or "pool" in call.name)
]


class BatchAxesTest(operator_calls.TestCase):
    @_each(_RANKED)
    def test_none_or_several(self, call):
        batches = [(), (3, 2)]
        inputs = [
            {
                n: a if n in call.unbatched else _with_batch(a, batch)
                for n, a in call.all_arrays.items()
            }
            for batch in batches
        ]
        results = jax.jit(lambda inputs: list(map(call, inputs)))(inputs)
        for batch, arrays, y in zip(batches, inputs, results, strict=True):
            support.assert_close(y, _with_batch(call.expected, batch))
            support.assert_close(call.reference(**arrays), _with_batch(call.expected, batch))

    def test_channels_first(self):
        x, weight = support.random((2, 3, 4, 5, 6)), support.random((2, 4, 3, 3))

        def model(library, x):
            first = {"data_format": "channels_first"}
            y = library.conv2d(x, weight, padding=1, **first)
            y = library.interpolate(y, scale=(2, 1.5), method="linear", **first)
            y = library.max_pool(y, (2, 3), stride=2, **first)
            return y, library.global_avg_pool(y, rank=2, keepdims=False, **first)

        expected = model(jk.reference, x.reshape(6, 4, 5, 6))
        for results in (jax.jit(functools.partial(model, jk))(x), model(jk.reference, x)):
            for y, flat in zip(results, expected, strict=True):
                support.assert_close(y, flat.reshape(2, 3, *flat.shape[1:]), "float32")

    @parameterized.parameters(jk, jk.reference)
    def test_an_undeclared_rank_is_refused_with_the_call_to_write(self, library):
        resize = functools.partial(library.interpolate, scale=2, method="linear")
        pools = [library.global_avg_pool, library.global_max_pool]
        for shape, what in (((4, 5, 3), "one image"), ((2, 4, 5, 3), "a batch of images")):
            x = support.random(shape)
            self.assert_refused(TypeError, rf"scale=\(2, 2\) for {what}", [resize], x)
            self.assert_refused(TypeError, f"rank=2 for {what}", pools, x)


class WeightTypeTest(operator_calls.TestCase):
    @parameterized.parameters(
        ("conv2d", "bfloat16", "float32"),
        ("conv_transpose1d", "float32", "float16"),
        ("deform_conv2d", "float16", "bfloat16"),
    )
    def test_is_cast_and_its_gradient_is_not(self, name, x_type, weight_type):
        call = next(call for call in operator_calls.CALLS if call.name == name)
        x, weight = call.arrays["x"].astype(x_type), call.arrays["weight"].astype(weight_type)
        arrays = call.arrays | {"x": x, "weight": weight}
        cast = arrays | {"weight": weight.astype(x_type)}
        train = functools.partial(call.train, cotangent=call.cotangent.astype(x_type))
        (y, gradients), (_, expected) = jax.jit(lambda *both: [*map(train, both)])(arrays, cast)
        self.assertEqual((y.dtype, gradients["weight"].dtype), (x.dtype, weight.dtype))
        support.assert_close(y, call.reference(**cast))
        np.testing.assert_array_equal(call.reference(**arrays), call.reference(**cast))
        support.assert_close(gradients["weight"], expected["weight"])


class WrapperTest(operator_calls.TestCase):
    @_each(operator_calls.CALLS)
    def test_stands_for_its_array(self, call):
        def wrapped(arrays):
            return {name: support.Wrapper(array) for name, array in arrays.items()}

        trace = jax.make_jaxpr(lambda arrays: call(wrapped(arrays)))(call.all_arrays)
        self.assertEqual(str(trace), str(jax.make_jaxpr(lambda a: call(a))(call.all_arrays)))
        np.testing.assert_array_equal(call.reference(**wrapped(call.all_arrays)), call.expected)


if __name__ == "__main__":
    absltest.main()
