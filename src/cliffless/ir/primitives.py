"""Families of primitives, by name: the objects differ between JAX versions."""

from jax.sharding import Sharding

from cliffless.compat.jaxprs import Eqn, Jaxpr, aval_of
from cliffless.ir.atoms import is_array

# Each returns its operand.
IDENTITIES = frozenset({"copy", "name", "pvary", "stage", "stop_gradient"})

ARITHMETIC = frozenset(
    """abs add add_any and ceil clamp convert_element_type eq floor fma ge gt integer_pow is_finite
    le lt max min mul ne neg not one_minus_square or round select_n shift_left
    shift_right_arithmetic shift_right_logical sign square sub xor bitcast_convert_type
    population_count clz""".split()
)
MATHS = frozenset(
    """acos acosh asin asinh atan atan2 atanh cbrt cos cosh digamma div erf erf_inv erfc exp exp2
    expm1 lgamma log log1p log2 logistic pow rem rsqrt sin sinh sqrt tan tanh""".split()
)
ELEMENTWISE = IDENTITIES | ARITHMETIC | MATHS

# Each output element is one element of the first operand.
VIEWS = frozenset(
    "broadcast_in_dim dynamic_slice reshape rev slice split squeeze transpose unstack".split()
)

# Primitives that run one jaxpr once, on their operands, with the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def called_jaxpr(eqn: Eqn) -> Jaxpr | None:
    """The body of a call that could be inlined: one that does not also place its data."""
    if eqn.primitive.name not in CALLS:
        return None
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    if any(isinstance(sharding, Sharding) for sharding in shardings):
        return None
    return eqn.params[CALLS[eqn.primitive.name]]


def only_reshapes(eqn: Eqn) -> bool:
    """Whether the one output holds the one operand's elements, in the same order."""
    if len(eqn.invars) != 1 or len(eqn.outvars) != 1 or eqn.effects:
        return False
    (operand,), (result,), name = eqn.invars, eqn.outvars, eqn.primitive.name
    if not (is_array(operand) and is_array(result)):
        return False
    if (called := called_jaxpr(eqn)) is not None:
        chain = [called.invars[0], *(inner.outvars[0] for inner in called.eqns if inner.outvars)]
        return (
            all(map(only_reshapes, called.eqns))
            and [inner.invars[0] for inner in called.eqns] == chain[:-1]
            and called.outvars[0] is chain[-1]
        )
    if name == "broadcast_in_dim":
        order = list(eqn.params["broadcast_dimensions"])
        return aval_of(operand).size == aval_of(result).size and order == sorted(order)
    if name == "convert_element_type":
        return aval_of(operand).dtype == aval_of(result).dtype
    return name == "squeeze" or (name == "reshape" and eqn.params["dimensions"] is None)
