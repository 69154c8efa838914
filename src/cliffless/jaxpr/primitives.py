"""Families of primitives, by name: the objects differ between JAX versions."""

from jax.lax import Precision
from jax.sharding import Sharding

from cliffless.compat.jaxprs import Eqn, Jaxpr, aval_of
from cliffless.jaxpr.atoms import is_array

# Each returns its operand.
IDENTITIES = frozenset({"copy", "name", "pvary", "stage", "stop_gradient"})

ARITHMETIC = frozenset(
    {"add", "add_any", "sub", "mul", "fma", "fmuladd", "neg", "abs", "sign", "max", "min", "clamp"}
    | {"square", "one_minus_square", "integer_pow", "floor", "ceil", "round", "is_finite"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "select_n", "and", "or", "xor", "not"}
    | {"shift_left", "shift_right_arithmetic", "shift_right_logical", "population_count", "clz"}
    | {"convert_element_type", "bitcast_convert_type"}
)
MATHS = frozenset(
    {"div", "rem", "pow", "sqrt", "rsqrt", "cbrt", "erf", "erfc", "erf_inv", "lgamma", "digamma"}
    | {"exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "sin", "cos", "tan"}
    | {"asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
)
ELEMENTWISE = IDENTITIES | ARITHMETIC | MATHS

# Each output element is one element of the first operand.
VIEWS = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev"}
    | {"slice", "dynamic_slice", "split", "unstack"}
)

# Primitives that run one jaxpr once, on their operands, with the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


# Pallas's kernels, with the parameter that holds their jaxpr or jaxprs.
PALLAS_KERNELS = {"pallas_call": "jaxpr", "core_map": "jaxpr", "mpmd_map": "jaxprs"}


def kernel_jaxprs(kernel: Eqn) -> tuple[Jaxpr, ...]:
    held = kernel.params[PALLAS_KERNELS[kernel.primitive.name]]
    return held if isinstance(held, tuple) else (held,)


def called_jaxpr(eqn: Eqn) -> Jaxpr | None:
    """The body of a call that could be inlined: one that does not also place its data."""
    if eqn.primitive.name not in CALLS:
        return None
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    if any(isinstance(sharding, Sharding) for sharding in shardings):
        return None
    return eqn.params[CALLS[eqn.primitive.name]]


def has_plain_precision(product: Eqn) -> bool:
    """Otherwise it names an algorithm, which may round the operands."""
    given = product.params["precision"]
    each = given if type(given) is tuple else (given,)
    return all(one is None or isinstance(one, Precision) for one in each)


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
