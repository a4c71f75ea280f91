"""What a run measures, given its platform."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.accelerator import workloads
from jaxkernels.bench._workload import Workload

PLATFORMS = ("gpu", "tpu")
_SAMPLERS = ("grid_sample", "roi_align", "deformable_attention")
_WITH_KERNELS = {
    "gpu": ("deform_conv2d", "max_pool", "avg_pool", *_SAMPLERS),
    "tpu": ("deform_conv2d",),
}


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    rehearse: bool = False

    @property
    def implementation(self) -> str:
        return f"interpret_{self.platform}" if self.rehearse else "pallas"

    @property
    def suite(self) -> Mapping[str, Workload]:
        if self.rehearse:
            return workloads.REHEARSAL
        return workloads.GPU if self.platform == "gpu" else workloads.TPU

    def has_kernel(self, workload: Workload) -> bool:
        return workload.operator in _WITH_KERNELS[self.platform]

    def on_kernels(self, workload: Workload) -> Callable[..., Any]:
        options = {**workload.options, "implementation": self.implementation}
        return dataclasses.replace(workload, options=options).forward()
