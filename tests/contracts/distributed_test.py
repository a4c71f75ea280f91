"""A data-parallel training step in two processes gives what one process gives."""

import os
import pathlib
import socket
import subprocess
import sys
import tempfile

import deform_conv_suite
import jax
import numpy as np
import support
from absl.testing import absltest

import jaxkernels as jk

_PROCESSES = 2


def _inputs():
    """The weights, and a batch with one image for each process."""
    batch = deform_conv_suite.inputs((1, 2), size=(4, 5), batch=_PROCESSES)
    weights = {name: batch.pop(name) for name in ("weight", "bias")}
    return weights | {"head": support.random((3, 3, 3, 2))}, batch


@jax.jit
def _step(weights, batch):
    def loss(weights):
        y = jk.deform_conv2d(**batch, weight=weights["weight"], bias=weights["bias"])
        y = jk.max_pool(jk.swish(y), (2, 2), stride=2)
        y = jk.conv2d(jk.interpolate(y, scale=(2, 2), method="linear"), weights["head"], padding=1)
        return (y**2).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    return {"loss": value} | jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradients)


def _work(address, process, output):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        address,
        _PROCESSES,
        int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = jax.sharding.Mesh(jax.devices(), ("batch",))
    weights, batch = _inputs()
    mine = jax.tree.map(lambda array: array[jax.process_index()][None], batch)
    batch = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("batch")), mine)
    np.savez(output, **jax.device_get(_step(weights, batch)))


class DistributedTest(support.TestCase):
    def test_two_processes_match_one(self):
        with socket.create_server(("127.0.0.1", 0)) as unused:
            address = f"127.0.0.1:{unused.getsockname()[1]}"
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        outputs = [folder / f"{i}.npz" for i in range(_PROCESSES)]
        # The workers import the helpers too, and pytest does not set their path.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        workers = [
            self.enter_context(
                subprocess.Popen(
                    [sys.executable, __file__, "work", address, str(i), output], env=env
                )
            )
            for i, output in enumerate(outputs)
        ]
        for worker in workers:
            self.addCleanup(worker.kill)
        with jax.default_device(jax.devices("cpu")[0]):
            expected = _step(*_inputs())
        for worker, output in zip(workers, outputs, strict=True):
            self.assertEqual(worker.wait(timeout=240), 0)
            with np.load(output) as actual:
                jax.tree.map(support.assert_close, dict(actual), expected)


if __name__ == "__main__":
    _work(*sys.argv[2:]) if sys.argv[1:2] == ["work"] else absltest.main()
