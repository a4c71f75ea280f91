"""Writes the integer program."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.accelerate.quantize import channels, nans, replay
from jaxkernels._src.accelerate.quantize.calibration import Grid, Plan, Rounded
from jaxkernels._src.accelerate.quantize.channels import Channels
from jaxkernels._src.accelerate.quantize.layers import LinearLayer, Numbers
from jaxkernels._src.accelerate.quantize.networks import Network
from jaxkernels._src.graph import editing
from jaxkernels._src.graph.equations import Atom, kind, type_of

_KEEP_VALUES = "pad", "reshape", "transpose", "squeeze", "convert_element_type"


def run(network: Network, plan: Plan, *args: Any) -> list[Any]:
    args = tuple(_underivable(x) if nans.is_float(jax.typeof(x)) else x for x in args)
    return nans.restored(network, args, _Writing(network, plan).run(*args))


@jax.custom_jvp
def _underivable(x: Any) -> Any:
    return x


@_underivable.defjvp
def _refuse(*_: Any) -> Any:
    raise TypeError(
        "a quantized function cannot be differentiated, since it rounds its values. "
        "Differentiate the function that was given to `quantize`"
    )


def nearest_code(x: Any, dtype: Any) -> Any:
    """Still in floating point."""
    limits = np.iinfo(dtype)
    rounded = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return lax.min(lax.max(rounded, np.float32(limits.min)), np.float32(limits.max))


def _as_code(x: Any, grid: Grid) -> Any:
    return lax.convert_element_type(nearest_code(x, grid.dtype), grid.dtype)


def multiply_add(x: Any, factor: Numbers, term: Numbers) -> Any:
    x = lax.convert_element_type(x, np.float32) * factor.astype(np.float32)
    return x + term.astype(np.float32) if term.any() else x


def _rounded_to(grid: Grid, own: Channels, x: Any) -> Any:
    return _as_code(multiply_add(x, 1 / grid.step[own], grid.zero[own]), grid)


class _Writing(replay.Replay):
    """Writes every array in floating point too. Those that nothing reads are dropped later."""

    setting: Plan

    def __init__(self, network: Network, setting: Plan) -> None:
        super().__init__(network, setting)
        self._graph = network.graph
        self._rounded = {
            layer: rounded
            for layer in network.layers
            if isinstance(rounded := setting.get(layer.key), Rounded)
        }
        self._codes: dict[Hashable, Any] = {}
        # For the result of a layer, its sums, and the factor and the term that they need.
        self._sums: dict[Atom, tuple[Any, Numbers, Numbers]] = {}
        self._residuals = {
            array: (rounded.grid, own)
            for layer, rounded in self._rounded.items()
            if rounded.grid.suits_residuals and kind(layer.eqn) != "dot_general"
            for array, own in self._with_the_same_values(layer)
        }
        self._narrow = self._only_read_as_codes()

    def _with_the_same_values(self, layer: LinearLayer) -> Iterator[tuple[Any, Channels]]:
        """The arrays that the range of the layer's input holds. A pool's input reaches lower."""
        for array, own in self.network.path(layer):
            if type_of(array).size == type_of(layer.x).size:
                yield array, own
            if not self._graph.producer(array, *_KEEP_VALUES):
                return

    def _is_residual(self, eqn: JaxprEqn, atom: Atom) -> bool:
        """Whether `eqn` is a sum of two images that reads `atom` from its codes."""
        if kind(eqn) != "add" or len({type_of(own).shape for own in eqn.invars}) != 1:
            return False
        is_varying = (isinstance(own, Var) and own in self.network.varying for own in eqn.invars)
        return all(is_varying) and atom in self._residuals

    def _only_read_as_codes(self) -> set[Var]:
        """The arrays that need never exist in floating point."""
        found: set[Var] = set()
        wanted = {layer.x: (rounded.grid, layer.inputs) for layer, rounded in self._rounded.items()}
        readers = {id(layer.eqn) for layer in self._rounded}
        for eqn in reversed(self._graph.eqns):
            result = eqn.outvars[0] if len(eqn.outvars) == 1 else None
            if result is None or result not in wanted or result in self._graph.results:
                continue
            users = self._graph.users(result)
            if all(id(user) in readers or self._is_residual(user, result) for user in users):
                found.add(result)
                grid, own = wanted[result]
                for atom, earlier in zip(eqn.invars, self._passed(eqn, grid, own), strict=False):
                    readers.add(id(eqn))
                    wanted |= dict.fromkeys(editing.variables([atom]), (grid, earlier))
        return found

    def _passed(self, eqn: JaxprEqn, grid: Grid, own: Channels) -> list[Channels]:
        """The channels of the arguments of `eqn`, if it can work on their codes."""
        if kind(eqn) == "pad" and grid.zero.any():
            return []
        return channels.of_arguments(self._graph, eqn, own)

    def _code(self, atom: Atom, grid: Grid, own: Channels) -> Any:
        if not isinstance(atom, Var):
            return _rounded_to(grid, own, self.read(atom))
        if (key := (atom, grid, own.shape, own.tobytes())) not in self._codes:
            self._codes[key] = self._new_code(atom, grid, own)
        return self._codes[key]

    def _new_code(self, array: Var, grid: Grid, own: Channels) -> Any:
        eqn, is_private = self._graph.producer(array), array in self._narrow
        rounds_earlier = eqn and (is_private or channels.is_move(eqn)) and array not in self._sums
        if eqn and rounds_earlier and (earlier := self._passed(eqn, grid, own)):
            args = [self._code(a, grid, c) for a, c in zip(eqn.invars, earlier, strict=False)]
            if kind(eqn) == "pad":
                return lax.pad(args[0], grid.dtype(0), eqn.params["padding_config"])
            return _moved(eqn, *args, *map(self.read, eqn.invars[len(args) :]))
        factor, term = 1 / grid.step[own], grid.zero[own]
        floor = np.iinfo(grid.dtype).min
        return _as_code(self._scaled(array, factor, term, is_private, floor), grid)

    def _has_sums(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self._sums

    def _scaled(
        self, atom: Atom, factor: Numbers, term: Numbers, is_private: bool, floor: float = -np.inf
    ) -> Any:
        """`atom * factor + term`, with both folded into the steps that only `atom` needs.

        What lies under `floor` is going to be clipped.
        """
        if self._has_sums(atom):
            sums, gain, bias = self._sums[atom]
            return multiply_add(sums, gain * factor, bias * factor + term)
        eqn = self._graph.producer(atom) if is_private else None
        if eqn is None:
            return multiply_add(self.read(atom), factor, term)

        def of(operand: Atom, term: Numbers, floor: float = -np.inf) -> Any:
            if self._is_residual(eqn, operand):
                return self._residual(operand, factor, term)
            return self._scaled(operand, factor, term, bool(self._graph.only_user(operand)), floor)

        if kind(eqn) in ("max", "min"):
            for x, other in (eqn.invars, eqn.invars[::-1]):
                limit = self._graph.constant(other)
                if limit is not None and type_of(x).shape == type_of(atom).shape:
                    bound = (limit * factor + term).astype(np.float32)
                    if kind(eqn) == "min":
                        return jnp.minimum(of(x, term, floor), bound)
                    inner = of(x, term, floor)
                    return inner if (bound <= floor).all() else jnp.maximum(inner, bound)
        if kind(eqn) == "add" and any(map(self._has_sums, eqn.invars)):
            first, second = eqn.invars if self._has_sums(eqn.invars[0]) else eqn.invars[::-1]
            if type_of(first).shape == type_of(second).shape:
                if self._is_residual(eqn, second):
                    # One term does for both.
                    grid, own = self._residuals[second]
                    shift = grid.zero[own] * grid.step[own] * factor
                    return of(first, term - shift) + of(second, shift)
                return of(first, term) + of(second, np.zeros(()))
        return multiply_add(self.read(atom), factor, term)

    def _residual(self, atom: Atom, factor: Numbers, term: Numbers) -> Any:
        grid, own = self._residuals[atom]
        shift = grid.zero[own] * grid.step[own] * factor
        return multiply_add(self._code(atom, grid, own), grid.step[own] * factor, term - shift)

    def equation(self, eqn: JaxprEqn) -> Sequence[Any]:
        if isinstance(product := self.network.products.get(id(eqn)), str):
            with jax.named_scope(f"float: {product}"):
                return super().equation(eqn)
        if product:
            return [self.layer(product)]
        if eqn.outvars and self._has_sums(eqn.outvars[0]):
            return [self._folded(eqn.outvars[0])]
        if any(is_coded := [self._is_residual(eqn, atom) for atom in eqn.invars]):
            dtype = type_of(eqn.outvars[0]).dtype
            terms = (
                self._residual(atom, np.ones(()), np.zeros(())) if coded else self.read(atom)
                for atom, coded in zip(eqn.invars, is_coded, strict=True)
            )
            return [lax.add(*(lax.convert_element_type(term, dtype) for term in terms))]
        return super().equation(eqn)

    def _folded(self, result: Var) -> Any:
        return lax.convert_element_type(multiply_add(*self._sums[result]), type_of(result).dtype)

    def _padded_code(self, layer: LinearLayer, grid: Grid) -> Any:
        """The convolution itself would pad with the code 0, which on this `grid` is not zero."""
        x, params = self.read(layer.x), layer.eqn.params
        sides = dict(zip(params["dimension_numbers"].lhs_spec[2:], params["padding"], strict=True))
        padding: Any = [(*sides.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
        return _rounded_to(grid, layer.inputs, lax.pad(x, x.dtype.type(0), padding))

    def layer(self, layer: LinearLayer) -> Any:
        if (rounded := self._rounded.get(layer)) is None:
            reason = layer.refusal or self.setting.get(layer.key, "the samples did not reach it")
            with jax.named_scope(f"float: {reason}"):
                sums = layer.apply(self.read(layer.x), self.read(layer.eqn.invars[layer.side]))
            if layer.refusal and self._rounded and sums.dtype == np.float32:
                self._keep_sums(layer, sums, np.ones(()), np.zeros(()))
            return sums
        changed: dict[str, Any] = {"preferred_element_type": np.dtype(np.int32), "precision": None}
        if layer.reads_zeros and rounded.grid.zero.any():
            codes = self._padded_code(layer, rounded.grid)
            changed["padding"] = ((0, 0),) * (codes.ndim - 2)
        else:
            codes = self._code(layer.x, rounded.grid, layer.inputs)
        with jax.named_scope("int8"):
            # `lax` wants equal types.
            common = np.int8 if rounded.grid.dtype is np.int8 else np.int16
            x, weight = (jnp.asarray(operand).astype(common) for operand in (codes, rounded.weight))
            sums = layer.apply(x, weight, **changed)
        self._keep_sums(layer, sums, rounded.step, rounded.offset)
        unfolded = multiply_add(sums, rounded.step[layer.outputs], rounded.offset[layer.outputs])
        return lax.convert_element_type(unfolded, type_of(layer.eqn.outvars[0]).dtype)

    def _keep_sums(self, layer: LinearLayer, sums: Any, step: Numbers, offset: Numbers) -> None:
        own = layer.result_channels
        self._sums[layer.result] = (
            functools.reduce(lambda y, eqn: _moved(eqn, y), layer.moves, sums),
            (step * layer.gain)[own],
            (offset * layer.gain + layer.bias)[own],
        )


def _moved(eqn: JaxprEqn, *args: Any) -> Any:
    """`eqn` on integers."""
    return args[0] if channels.is_cast(eqn) else replay.bind(eqn, *args)[0]
