"""The rivals of each network race. Each is imported only when it is wanted."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from benchmarks.contestant import Contestant
from benchmarks.networks import workloads

_PYTORCH = {"pytorch": ("torch first", "torch last"), "torch_compile": ("torch.compile",)}
_ENGINES = {
    "float32": ("onnxruntime", "openvino", "mnn"),
    "bfloat16": ("openvino",),
    "int8": ("onnxruntime", "openvino"),
}
NAMES = (*_PYTORCH, *_ENGINES["float32"])


def packages(chosen: Collection[str]) -> list[str]:
    """Every engine runs a model that PyTorch has exported."""
    engines = [name for name in chosen if name not in _PYTORCH]
    return [*engines, "torch", "torchvision"] if chosen else []


class Rivals:
    """Those of one network in one mode. Its module and its exports are made once, on first use."""

    def __init__(self, name: str, chosen: Collection[str], *, train: bool):
        self._name, self._chosen, self._train = name, chosen, train
        self._module: Any = None
        self._exports: dict[tuple[int, bool], bytes] = {}

    def makers(
        self, workload: workloads.Workload, precision: str
    ) -> dict[str, Callable[[], Contestant]]:
        """For each contestant's name, the call that makes it."""
        variants = [v for rival in self._chosen for v in _PYTORCH.get(rival, ())]
        engines = [engine for engine in _ENGINES[precision] if engine in self._chosen]
        ways = dict.fromkeys([] if precision == "int8" else variants, self._pytorch)
        ways |= dict.fromkeys([] if self._train else engines, self._engine)
        return {n: functools.partial(make, n, workload, precision) for n, make in ways.items()}

    def _built(self, workload: workloads.Workload) -> Any:
        from benchmarks.networks import pytorch

        if self._module is None:
            self._module = pytorch.build(self._name, workload, train=self._train)
        return self._module

    def _pytorch(self, variant: str, workload: workloads.Workload, precision: str) -> Contestant:
        from benchmarks.networks import pytorch

        enter = pytorch.training if self._train else pytorch.inference
        return enter(self._built(workload), workload, variant, precision)

    def _exported(self, workload: workloads.Workload, *, quantized: bool) -> bytes:
        from benchmarks.networks import pytorch
        from benchmarks.rivals import onnx_engines

        key = len(workload.x), quantized
        if key not in self._exports and quantized:
            samples = [{"x": pytorch.channels_first(x)} for x in workloads.samples(workload)]
            exact = self._exported(workload, quantized=False)
            self._exports[key] = onnx_engines.quantized(exact, samples)
        elif key not in self._exports:
            x = pytorch.channels_first(workload.x)
            self._exports[key] = pytorch.to_onnx(self._built(workload), x)
        return self._exports[key]

    def _engine(self, engine: str, workload: workloads.Workload, precision: str) -> Contestant:
        from benchmarks.networks import pytorch
        from benchmarks.rivals import onnx_engines

        model = self._exported(workload, quantized=precision == "int8")
        inputs = {"x": pytorch.channels_first(workload.x)}
        if engine == "mnn":
            from benchmarks.rivals import mnn

            run = mnn.load(model, inputs)
        elif engine == "openvino":
            run = onnx_engines.on_openvino(model, inputs, precision)
        else:
            run = onnx_engines.on_onnxruntime(model, inputs)
        return Contestant(engine, run, pytorch.inference_results)
