"""What a run measures, given its platform."""

import dataclasses
from collections.abc import Mapping

from benchmarks.accelerator import workloads
from jaxkernels.bench._workload import Workload

PLATFORMS = ("gpu", "tpu")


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
        pools = ("max_pool", "avg_pool") if self.platform == "gpu" else ()
        return workload.operator in ("deform_conv2d", *pools)
