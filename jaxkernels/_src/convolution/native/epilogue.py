"""Bias and activation, applied to sums that are still in registers."""

import dataclasses
from collections.abc import Iterable, Sequence

from jaxkernels._src.convolution.native.tiles import Tile
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, where


@dataclasses.dataclass(frozen=True)
class Epilogue:
    bias: Ref | None = None
    activation: str | None = None
    negative_slope: Ref | None = None

    def __call__(self, sums: Value, channel: Index, *, channels: int | None = None) -> Value:
        """The lanes are the channels from `channel` on, or with `channels=1` all that one."""
        y = sums if self.bias is None else sums + self.bias[channel].load(channels or sums.width)
        if self.negative_slope is not None:
            return where(y >= 0.0, y, y * self.negative_slope.load())
        if self.activation in ("relu", "relu6"):
            y = where(y < 0.0, 0.0, y)
        return where(y > 6.0, 6.0, y) if self.activation == "relu6" else y

    def store(
        self, tile: Tile, rows: Sequence[Sequence[Value]], pixels: Iterable[Ref], channel: Index
    ) -> None:
        """Finishes a register tile whose panel starts at `channel`, and stores it in `pixels`."""
        # All at once, so that the bias is loaded once: LLVM cannot tell that no store changes it.
        results = [
            [self(v, channel + s) for v, s in zip(row, tile.starts, strict=True)] for row in rows
        ]
        for pixel, row in zip(pixels, results, strict=True):
            for start, vector in zip(tile.starts, row, strict=True):
                pixel.shift(channel).shift(start).store(vector)
