"""`deformable_attention`. `golden_test` ties it to PyTorch."""

import functools

import forms
import jax
import numpy as np
import sampling_support
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_BOTH = (jk.deformable_attention, jk.reference.deformable_attention)
_LEVELS = ((3, 5), (2, 1))


def _inputs(levels=_LEVELS, points=2, dtypes=("float32", "float32"), batch=2, queries=7):
    shape = (batch, queries, 2, len(levels), points)
    # Odd multiples of 1/128 miss the kinks, where a central difference is no derivative.
    locations = (np.floor(support.random((*shape, 2), scale=24)) + 32.5) / 64
    return {
        "value": support.random((batch, np.prod(levels, axis=1).sum(), 2, 3), dtypes[0]),
        "locations": locations.astype(jax.numpy.dtype(dtypes[1])),
        "weights": support.random(shape, dtypes[1]),
    }


class DeformableAttentionTest(sampling_support.TestCase):
    @support.sampled(
        6,
        # 4, 16, 20 and 36 taps: one pass, a full one, and several.
        geometry=[(((4, 3),), 1), (_LEVELS, 2), (((1, 1),), 5), ((*_LEVELS, (1, 2)), 3)],
        dtypes=sampling_support.TYPES,
        form=forms.BLOCKED,
    )
    def test_values_and_gradients(self, geometry, dtypes, form):
        self.enable(*dtypes)
        self.check(_BOTH, _inputs(*geometry, dtypes), form, spatial_shapes=geometry[0])

    def test_far_locations_sample_zero_and_get_no_gradient(self):
        arrays = _inputs(queries=len(sampling_support.FAR))
        for axis in (0, 1):
            arrays["locations"][axis, ..., axis] = np.reshape(sampling_support.FAR, (-1, 1, 1, 1))
        attend = functools.partial(jk.deformable_attention, spatial_shapes=_LEVELS)
        results = support.value_and_gradients(attend, arrays, np.ones((2, 6, 6), np.float32))
        for array in jax.tree.leaves(results):
            np.testing.assert_array_equal(array, 0)

    def test_a_sample_reads_only_its_own_image_level_and_head(self):
        arrays = _inputs()
        value = np.full_like(arrays["value"], np.nan)
        value[1, :, 0] = arrays["value"][1, :, 0]
        value[1, 15:, 0], arrays["locations"][:, :, :, 1] = np.nan, -1
        y = jk.deformable_attention(**arrays | {"value": value}, spatial_shapes=_LEVELS)
        expected = jk.reference.deformable_attention(**arrays, spatial_shapes=_LEVELS)
        support.assert_close(y[1, :, :3], expected[1, :, :3])

    @parameterized.parameters({"batch": 0}, {"queries": 0}, {"points": 0})
    def test_empty(self, **sizes):
        self.check(_BOTH, _inputs(**sizes), spatial_shapes=_LEVELS)

    def test_memory_with_one_query_a_pixel(self):
        levels = ((100, 134), (50, 67), (25, 34), (13, 17))
        start = (2, int(np.prod(levels, axis=1).sum()), 8)
        self.assert_bounded_memory(
            lambda value, *fields: jk.deformable_attention(value, levels, *fields),
            *(jax.ShapeDtypeStruct((*start, *end), "float32") for end in ([32], [4, 4, 2], [4, 4])),
        )

    def test_spellings_share_a_trace(self):
        self.assert_traced_once(
            functools.partial(jk.deformable_attention, **_inputs()),
            *({"spatial_shapes": s} for s in (_LEVELS, np.array(_LEVELS), [[3, 5], [2, 1]])),
        )

    def test_refusals(self):
        arrays = _inputs() | {"spatial_shapes": _LEVELS}
        for error, pattern, name, value in (
            (TypeError, r"sequence of \(H, W\)", "spatial_shapes", (17, 1)),
            (ValueError, "at least one level", "spatial_shapes", ()),
            (
                ValueError,
                r"spatial_shapes\[1\] must be at least 1",
                "spatial_shapes",
                [[17, 1], [0, 1]],
            ),
            (
                ValueError,
                r"value has shape.*\(N, 18, heads, D\)",
                "spatial_shapes",
                [[4, 4], [2, 1]],
            ),
            (ValueError, r"locations has shape.*\(2, Q, 2, 1, ", "spatial_shapes", [[17, 1]]),
            (ValueError, "value has shape", "value", np.zeros((2, 17, 6))),
            (ValueError, "locations has shape", "locations", arrays["locations"][:1]),
            (ValueError, "weights has shape", "weights", np.zeros((2, 7, 2, 4))),
            (TypeError, "weights has type int32", "weights", arrays["weights"].astype(np.int32)),
        ):
            self.assert_refused(error, pattern, _BOTH, **arrays | {name: value})

    def test_refuses_traced_shapes(self):
        with self.assertRaisesRegex(TypeError, "spatial_shapes is a traced value"):
            jax.jit(jk.deformable_attention)(**_inputs(), spatial_shapes=np.array(_LEVELS))


if __name__ == "__main__":
    absltest.main()
