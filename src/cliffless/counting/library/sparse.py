"""cuSPARSE, hipSPARSE and jaxlib's CPU product. A matrix's stored entries are the first operand.

A sparse solve has no rule, because its work depends on where those entries lie.
"""

from cliffless.counting.call import Call, Rule


def _product(call: Call) -> int:
    dense = call.operands[3]
    return 2 * call.operands[0].size * (dense[-1] if dense.ndim > 1 else 1)


_ROUTINES: dict[str, Rule] = {
    "matvec": _product,
    "matmat": _product,
    "todense": lambda call: 0,
    "fromdense": lambda call: call.operands[0].size,
}

RULES: dict[str, Rule] = {
    "cpu_csr_sparse_dense_ffi": _product,
    **{
        f"{vendor}sparse_{form}_{name}_{suffix}": rule
        for vendor in ("cu", "hip")
        for form in ("csr", "coo")
        for name, rule in _ROUTINES.items()
        for suffix in ("ffi", "ffi_v2")
    },
}
