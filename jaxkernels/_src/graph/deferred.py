"""Puts off the rewriting of a program until it is compiled.

Only then is it known whether native kernels can run at all. Until then the program is the one that
its author wrote, inside a primitive that hands every transformation on to it. So derivatives are
JAX's own, custom rules hold, and on any other platform nothing has changed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, new_jaxpr_eqn
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxkernels._src.graph import checks, editing, flattening, identity, recomputing
from jaxkernels._src.graph.editing import Rewrite
from jaxkernels._src.graph.equations import types_of
from jaxkernels._src.native import choice, primitive

_config: Any = jax.config  # Its options have no annotations.
_deferred_p = Primitive("deferred")
_deferred_p.multiple_results = True


def call(rewrite: Rewrite, function: Callable[[], Any]) -> Any:
    """`function()`. Where native kernels can run, its program is compiled as `rewrite` makes it."""
    is_debugging = _config.jax_debug_nans or _config.jax_debug_infs
    if is_debugging and not isinstance(jax.lax.iota(np.int32, 1), partial_eval.DynamicJaxprTracer):
        # Outside `jit`, JAX finds the fault by running one operation at a time.
        return function()
    jaxpr, constants, rebuild = editing.trace_results(function)
    return rebuild(editing.evaluate(_enclosed(rewrite, jaxpr), *constants))


def _stays_outside(rewrite: Rewrite, eqn: JaxprEqn) -> bool:
    """Effects and changes of device have to be seen by the transformations around the program."""
    name = eqn.primitive.name
    if name == "deferred":
        # An option holds for the accelerated functions inside, too.
        return rewrite not in flattening.KEPT_APART or eqn.params["rewrite"] == rewrite
    moves = name == "device_put" and any(device is not None for device in eqn.params["devices"])
    has_only_arrays = all(isinstance(own, jax.core.ShapedArray) for own in types_of(eqn))
    return bool(eqn.effects) or moves or name == "shard_map" or not has_only_arrays


def _enclosed(rewrite: Rewrite, jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, with one equation for each stretch of pure ones that holds a layer."""
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in editing.variables(eqn.invars)}
    results = editing.variables(jaxpr.outvars)
    last_use |= {v: len(jaxpr.eqns) + i for i, v in reversed(list(enumerate(results)))}
    enclose = functools.partial(_enclosed, rewrite)
    eqns: list[JaxprEqn] = []
    end = 0
    for is_outside, group in itertools.groupby(jaxpr.eqns, lambda e: _stays_outside(rewrite, e)):
        stretch = list(group)
        end += len(stretch)
        if is_outside:
            for eqn in stretch:
                eqns.append(editing.with_bodies(eqn, enclose) if flattening.is_layer(eqn) else eqn)
        elif any(map(flattening.is_layer, stretch)):
            defined = {v: None for eqn in stretch for v in eqn.outvars}
            read = {v: None for eqn in stretch for v in editing.variables(eqn.invars)}
            inputs = [v for v in read if v not in defined]
            # In order, since a function's own results come ahead of its residuals.
            used_later = (v for v in defined if last_use.get(v, -1) >= end)
            outputs = sorted(used_later, key=last_use.__getitem__)
            params = {"jaxpr": editing.build(jaxpr, inputs, stretch, outputs), "rewrite": rewrite}
            source = source_info_util.new_source_info()
            eqns.append(new_jaxpr_eqn(inputs, outputs, _deferred_p, params, frozenset(), source))
        else:
            eqns += stretch
    return editing.with_equations(jaxpr, eqns)


def _lower(ctx: Any, *operands: Any, jaxpr: Jaxpr, rewrite: Rewrite) -> Any:
    program = jaxpr if choice.program_refusal(ctx) else rewrite(jaxpr)
    primitive.compile_ahead(program)
    return mlir.lower_fun(functools.partial(editing.evaluate, program))(ctx, *operands)


@dataclasses.dataclass(frozen=True)
class _Eager:
    """Outside `jit` a function is traced anew for each call, but need not be compiled anew."""

    key: identity.Identity
    rewrite: Rewrite
    jaxpr: Jaxpr = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _compiled(program: _Eager) -> Any:
    def accelerated(*args: Any) -> Any:
        return _deferred_p.bind(*args, jaxpr=program.jaxpr, rewrite=program.rewrite)

    return jax.jit(accelerated)


def _evaluate(*args: Any, jaxpr: Jaxpr, rewrite: Rewrite) -> Any:
    if _config.jax_disable_jit:
        return editing.evaluate(jaxpr, *args)
    return _compiled(_Eager(identity.of(editing.expanded(jaxpr)), rewrite, jaxpr))(*args)


def _with(args: Sequence[Any], changed: dict[int, Any]) -> list[Any]:
    return [changed.get(i, arg) for i, arg in enumerate(args)]


def _depend_on(jaxpr: Jaxpr, inputs: Iterable[Var]) -> list[bool]:
    """For each result, whether it is computed from one of these `inputs`."""
    found = editing.depending_on(jaxpr, inputs)
    return [isinstance(v, Var) and v in found for v in jaxpr.outvars]


def _jvp(primals: Any, tangents: Any, *, jaxpr: Jaxpr, rewrite: Rewrite) -> Any:
    """Two programs, of which the second is linear, so that reverse mode need not split either."""
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_moving(values: dict[int, Any]) -> list[Any]:
        return editing.evaluate(jaxpr, *_with(primals, values))

    values = {i: primals[i] for i in moving}
    function = recomputing.without_scores(of_moving, jaxpr)
    results, push = call(rewrite, lambda: jax.linearize(function, values))
    linear, residuals = editing.trace(push, moving)
    is_changing = _depend_on(linear, linear.invars[len(residuals) :])
    changing = [*itertools.compress(linear.outvars, is_changing)]
    linear = _enclosed(rewrite, editing.pruned(linear.replace(outvars=changing)))
    changes = iter(editing.evaluate(linear, *residuals, *jax.tree.leaves(moving)))
    return results, [
        next(changes) if changes_too else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, changes_too in zip(results, is_changing, strict=True)
    ]


def _transpose(cotangents: Any, *args: Any, jaxpr: Jaxpr, rewrite: Rewrite) -> Any:
    linear = {i: arg.aval for i, arg in enumerate(args) if ad.is_undefined_primal(arg)}
    given = {i: g for i, g in enumerate(cotangents) if not isinstance(g, ad.Zero)}

    def of_linear(values: dict[int, Any]) -> dict[int, Any]:
        results = editing.evaluate(jaxpr, *_with(args, values))
        return {i: results[i] for i in given}

    (gradients,) = call(rewrite, lambda: jax.linear_transpose(of_linear, linear)(given))
    return [gradients.get(i) for i in range(len(args))]


def _split(trace: Any, *tracers: Any, jaxpr: Jaxpr, rewrite: Rewrite) -> Any:
    """Where only some arguments are known, the results that need no others are known too."""
    is_unknown = [not tracer.is_known() for tracer in tracers]
    waits = _depend_on(jaxpr, itertools.compress(jaxpr.invars, is_unknown))
    if all(waits) or not any(is_unknown):
        params = {"jaxpr": jaxpr, "rewrite": rewrite}
        return trace.default_process_primitive(_deferred_p, tracers, params)

    def part(wanted: list[bool]) -> Any:
        own, needed = partial_eval.dce_jaxpr(jaxpr, wanted)
        params = {"jaxpr": own, "rewrite": rewrite}
        arguments = [*itertools.compress(tracers, needed)]
        return iter(trace.default_process_primitive(_deferred_p, arguments, params))

    known, later = part([not flag for flag in waits]), part(waits)
    return [next(later if flag else known) for flag in waits]


def _are_mapped(arrays: Sequence[Any]) -> list[bool]:
    """Under `vmap`, which of `arrays` differ between the examples."""
    found = [False] * len(arrays)

    def note(size: int, is_mapped: list[bool], *arrays: Any) -> tuple[Any, bool]:
        found[:] = is_mapped
        return np.int32(0), False

    probe = jax.custom_batching.custom_vmap(lambda *arrays: np.int32(0))
    probe.def_vmap(note)
    probe(*arrays)
    return found


def _batch(axis: Any, args: Any, dims: Any, *, jaxpr: Jaxpr, rewrite: Rewrite) -> Any:
    if all(dim is None for dim in dims):
        return _deferred_p.bind(*args, jaxpr=jaxpr, rewrite=rewrite), [None] * len(jaxpr.outvars)

    def of_example(*args: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        results = editing.evaluate(jaxpr, *args)
        mapped = dict(itertools.compress(enumerate(results), _are_mapped(results)))
        return mapped, {i: result for i, result in enumerate(results) if i not in mapped}

    over_axis = jax.vmap(of_example, (*dims,), (0, None), axis.name, spmd_axis_name=axis.spmd_name)
    mapped, shared = call(rewrite, lambda: over_axis(*args))
    results, places = mapped | shared, range(len(jaxpr.outvars))
    return [results[i] for i in places], [0 if i in mapped else None for i in places]


def _drop_unused(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    # JAX 0.12 passes which references are alive ahead of the equation, and ours has none.
    eqn = others[-1]
    if not any(used):
        return [False] * len(eqn.invars), None
    jaxpr, needed = partial_eval.dce_jaxpr(eqn.params["jaxpr"], used)
    return needed, eqn.replace(
        invars=[*itertools.compress(eqn.invars, needed)],
        outvars=[*itertools.compress(eqn.outvars, used)],
        params=eqn.params | {"jaxpr": jaxpr},
    )


_deferred_p.def_impl(_evaluate)
_deferred_p.def_abstract_eval(lambda *_, jaxpr, rewrite: [atom.aval for atom in jaxpr.outvars])
mlir.register_lowering(_deferred_p, _lower)
ad.primitive_jvps[_deferred_p] = _jvp
ad.primitive_transposes[_deferred_p] = _transpose
batching.fancy_primitive_batchers[_deferred_p] = _batch
partial_eval.dce_rules[_deferred_p] = _drop_unused
partial_eval.custom_partial_eval_rules[_deferred_p] = _split
checks.check_program(_deferred_p)
