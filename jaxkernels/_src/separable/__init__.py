"""Sums over positions that are known when tracing: resizing and adaptive pooling."""

from jaxkernels._src.separable.formula import Formula, Table
from jaxkernels._src.separable.sums import Tables, apply

__all__ = ["Formula", "Table", "Tables", "apply"]
