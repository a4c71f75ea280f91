"""What a run measures, given its platform."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.accelerator import workloads
from jaxkernels.bench._workload import Workload

PLATFORMS = ("gpu", "tpu")
SAMPLERS = ("grid_sample", "roi_align", "deformable_attention")
_WITH_KERNELS = {
    "gpu": ("deform_conv2d", "max_pool", "avg_pool", *SAMPLERS),
    "tpu": ("deform_conv2d",),
}


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    rehearse: bool = False
    # Those to measure, or none for all.
    operators: tuple[str, ...] = ()

    @property
    def implementation(self) -> str:
        return f"interpret_{self.platform}" if self.rehearse else "pallas"

    @property
    def suite(self) -> Mapping[str, Workload]:
        real = workloads.GPU if self.platform == "gpu" else workloads.TPU
        return {
            name: workload
            for name, workload in (workloads.REHEARSAL if self.rehearse else real).items()
            if not self.operators or workload.operator in self.operators
        }

    def has_kernel(self, workload: Workload) -> bool:
        return workload.operator in _WITH_KERNELS[self.platform]

    def on_kernels(self, workload: Workload) -> Callable[..., Any]:
        options = {**workload.options, "implementation": self.implementation}
        return dataclasses.replace(workload, options=options).forward()
