"""What an equation means, as far as we know it.

JAX adds and renames parameters from release to release. Whoever interprets an equation asks for its
`kind`, and so leaves to XLA one whose parameters might change its meaning.
"""

from typing import Any, TypeAlias

from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

Atom: TypeAlias = Var | Literal

_WINDOW = "padding window_dimensions window_strides"
# The parameters that a primitive must have. One that is not listed has none.
_REQUIRED = {
    name: frozenset(parameters.split())
    for names, parameters in {
        "bitcast_convert_type": "new_dtype",
        "broadcast_in_dim": "broadcast_dimensions shape",
        "closed_call eval_jaxpr": "call_jaxpr",
        "concatenate": "dimension",
        "cond": "branches",
        "conv_general_dilated": "batch_group_count dimension_numbers feature_group_count "
        "lhs_dilation padding precision preferred_element_type rhs_dilation window_strides",
        "convert_element_type": "new_dtype weak_type",
        "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
        "custom_vjp_call": "bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros",
        "deferred": "jaxpr rewrite",
        "dot_general": "dimension_numbers precision preferred_element_type",
        "gather": "dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices",
        "integer_pow": "y",
        "iota": "dimension dtype shape",
        "jit": "compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline jaxpr "
        "keep_unused name out_layouts out_shardings",
        "multiply_add": "result",
        "name": "name",
        "pad": "padding_config",
        "reduce_max reduce_min reduce_sum": "axes",
        "reduce_window_max reduce_window_sum": f"{_WINDOW} base_dilation window_dilation",
        "remat2": "differentiated jaxpr policy prevent_cse",
        "reshape": "dimensions new_sizes",
        "rev squeeze": "dimensions",
        "round": "rounding_method",
        "scan": "jaxpr length reverse unroll",
        "scatter-add": "dimension_numbers indices_are_sorted mode unique_indices update_consts "
        "update_jaxpr",
        "select_and_scatter_add": f"{_WINDOW} select_prim",
        "slice": "limit_indices start_indices strides",
        "split": "axis sizes",
        "tile": "reps",
        "transpose": "permutation",
        "stack": "axis",
        "unstack": "axis",
        "while": "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
    }.items()
    for name in names.split()
}
# Those that a primitive may have besides, in some releases or calls.
_OPTIONAL = {
    "cond": {"branches_platforms"},
    "custom_jvp_call": {"name"},
    "scan": {"ft_in", "ft_out", "num_carry", "num_consts"},
}
# A result's type shows its sharding, too.
_SHARDINGS = "sharding", "out_sharding"


def kind(eqn: JaxprEqn | None) -> str:
    """The name of the primitive, or `""` if its parameters are not those that we know."""
    if eqn is None:
        return ""
    name: str = eqn.primitive.name
    required = _REQUIRED.get(name, frozenset())
    others = (item for item in eqn.params.items() if item[0] not in required)
    is_known = required <= eqn.params.keys() and all(_is_harmless(name, *item) for item in others)
    return name if is_known else ""


def _is_harmless(name: str, parameter: str, value: Any) -> bool:
    if parameter == "accuracy":
        # Our exponential is within one unit in the last place.
        return value is None or (name == "exp" and value is lax.AccuracyMode.HIGHEST)
    if parameter == "out_dtype":
        return value is None
    return parameter in _SHARDINGS or parameter in _OPTIONAL.get(name, ())


def type_of(atom: Atom) -> Any:
    return atom.aval


def types_of(eqn: JaxprEqn) -> list[Any]:
    """Those of its arguments, and then of its results."""
    return [atom.aval for atom in (*eqn.invars, *eqn.outvars)]


def size_of(atom: Atom) -> int:
    """It is 0 for what is no array, such as a token."""
    return getattr(atom.aval, "size", 0)
