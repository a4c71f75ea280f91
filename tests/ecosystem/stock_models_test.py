"""Stock Flax models keep their outputs and gradients when they take our convolution."""

import extras
import jax
import jax.numpy as jnp
import native_support
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels._src.native import target

extras.require("flax", "huggingface_hub", "matplotlib", "optax", "PIL", "safetensors")

from flax import nnx  # noqa: E402

from benchmarks.models import plain_flax, workloads  # noqa: E402
from docs.examples import resnet, unet3d  # noqa: E402


def _stock(build, x):
    """The model with weights from NumPy, since Flax's initializers compile for each shape."""
    graph, parameters, statistics = nnx.split(nnx.eval_shape(build), nnx.Param, ...)
    rng = np.random.default_rng(0)

    def draw(array):
        fan_in = array.size / max(array.shape)
        return jnp.asarray(rng.standard_normal(array.shape, np.float32) / np.float32(fan_in**0.5))

    ones = jax.tree.map(lambda array: jnp.asarray(np.ones(array.shape, array.dtype)), statistics)
    model = nnx.merge(graph, jax.tree.map(draw, parameters), ones)
    model, workload = plain_flax.stock(workloads.Workload(model, x, None))
    model.eval()
    return model, workload.x


def _lowered_step(model, x):
    graph, parameters, statistics = nnx.split(model, nnx.Param, ...)

    def step(parameters, x):
        y, pull = jax.vjp(lambda p, x: nnx.merge(graph, p, statistics, copy=True)(x), parameters, x)
        return y, pull(support.random(y.shape))

    return jax.jit(step).lower(parameters, x), parameters


class StockModelTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("_resnet18", lambda: resnet.ResNet18(nnx.Rngs(0)), (1, 3, 32, 32)),
        ("_unet3d", lambda: unet3d.UNet((16, 32), "transposed", nnx.Rngs(0)), (1, 8, 8, 8, 1)),
    )
    def test_the_keyword_keeps_outputs_and_gradients(self, build, shape):
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))
        model, x = _stock(build, support.random(shape))
        stock, parameters = _lowered_step(model, x)
        model.set_attributes(conv_general_dilated=jk.conv_general_dilated)
        ours, _ = _lowered_step(model, x)
        self.assertEmpty(native_support.kernels(stock))
        self.assertEqual(bool(native_support.kernels(ours)), target.is_tested())
        jax.tree.map(support.assert_close, *(s.compile()(parameters, x) for s in (ours, stock)))


if __name__ == "__main__":
    absltest.main()
