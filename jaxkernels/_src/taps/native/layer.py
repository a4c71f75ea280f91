"""Tap tables as the core of a layer, so that the elementwise work after them joins the kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxkernels._src.expr.expression import Expression
from jaxkernels._src.expr.input import Input
from jaxkernels._src.expr.layer import Layer
from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import primitive, refs, target
from jaxkernels._src.native.ir import I32
from jaxkernels._src.native.primitive import Description
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value
from jaxkernels._src.taps.native import kernels, limits, reductions
from jaxkernels._src.taps.table import Taps


class _Table(NamedTuple):
    """`Taps` without a divisor, as plain data."""

    size: int
    out: int
    cells: bytes
    weights: bytes

    @classmethod
    def of(cls, taps: Taps) -> Self:
        return cls(taps.size, taps.out, taps.index.tobytes(), taps.weight.tobytes())

    @property
    def taps(self) -> Taps:
        index, weight = np.frombuffer(self.cells, np.int32), np.frombuffer(self.weights, np.float64)
        return Taps(self.size, index.reshape(self.out, -1), weight.reshape(self.out, -1))


@dataclasses.dataclass(frozen=True)
class Resampling:
    """Sums or maxima of the taps of an image, `(batch, *spatial, channels)`."""

    batch: int
    tables: tuple[_Table, ...] = dataclasses.field(repr=False)
    channels: int
    adds: bool
    # That of the result.
    dtype: str
    # Whether the channels are too few for a vector, which then runs along a whole row.
    is_flat: bool

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, last = (table.out for table in self.tables)
        row = [last * self.channels] if self.is_flat else [last, self.channels]
        return self.batch, *leading, *row

    @property
    def channel_axis(self) -> int:
        return len(self.shape) - 1

    def input_rows(self, prologue: Expression) -> None:
        return None

    def describe(self) -> Description:
        sides = [table.size for table in self.tables], [table.out for table in self.tables]
        shapes = ("x".join(map(str, (self.batch, *side, self.channels))) for side in sides)
        slots = "x".join(str(table.taps.slots) for table in self.tables)
        return Description(" -> ".join(shapes), f"{slots} taps")

    def write(self, x: Input, others: Sequence[Ref], output: Output) -> None:
        dtype, tables = x.array.dtype, [table.taps for table in self.tables]
        is_bytes = dtype in limits.BYTES
        only_selects = not self.adds or all(taps.only_selects for taps in tables)
        reduction: reductions.Reduction = reductions.Sum() if self.adds else reductions.Maximum()
        if is_bytes and only_selects and not self.is_flat:
            reduction = reductions.ByteMaximum(is_signed=dtype.kind == "i")

        def finish(value: Value, place: Ref, column: Index, channel: Index) -> None:
            if is_bytes and value.is_float:
                value = refs.rounded(value.to_int(), np.dtype(self.dtype))
            elif is_bytes:
                value = value.cast("sext" if dtype.kind == "i" else "zext", I32)
            output.store(value, place, column if self.is_flat else channel)

        image = x.array.reshape(self.batch, *(taps.size for taps in tables), self.channels)
        kernels.apply(reduction, tables, self.channels == 1, [image], [output.places], finish)


def run(name: str, tables: Sequence[Taps], dtype: Any, x: jax.Array, *, adds: bool) -> jax.Array:
    """A layer for `x`, which is `(batch, *spatial, channels)`. Sums of integers wrap around."""
    batch, *_, channels = x.shape
    is_flat = channels < target.current().lanes
    core = Resampling(batch, (*map(_Table.of, tables),), channels, adds, str(dtype), is_flat)
    (y,) = primitive.run(Layer(name, core, Expression.storing(dtype)), x)
    return y.reshape(batch, *(taps.out for taps in tables), channels)
