"""Taps that the program computes, for an axis whose table would take long to build and embed."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from jaxkernels._src.taps.table import Taps


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """Each output reads `slots` neighbouring inputs, and later outputs read later ones."""

    size: int
    out: int
    slots: int
    # The most inputs from one output's first to the next one's, on average.
    step: float
    only_selects: bool
    # For a column of int32 outputs, the first input of each. All its slots lie inside the axis.
    first: Callable[[jax.Array], jax.Array]
    # `weights(outputs, inputs, dtype)`, where each row of `inputs` includes that output's slots.
    weights: Callable[[jax.Array, jax.Array, Any], jax.Array]
    divisor: None = None
    is_identity: bool = False


Table: TypeAlias = Taps | Formula
