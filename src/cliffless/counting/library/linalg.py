"""LAPACK, cuSOLVER, hipSOLVER and the TPU's blocks, with operands as JAX and XLA pass them."""

from cliffless.counting.call import Call, Rule
from cliffless.jaxpr import formulas


def _is(call: Call, attribute: str, letter: str) -> bool:
    """LAPACK takes its options as letters."""
    return call.config.get(attribute) == ord(letter)


def _svd(call: Call) -> float:
    vectors = call.config.get("compute_uv", not _is(call, "mode", "N"))
    full = call.config.get("full_matrices", _is(call, "mode", "A"))
    return formulas.svd(call.operands[0], vectors=vectors, full=full)


def _eig(call: Call) -> float:
    asked = (_is(call, name, "V") for name in ("compute_left", "compute_right", "mode"))
    vectors = any(asked) or call.config.get("left") or call.config.get("right")
    return formulas.eig(call.operands[0], vectors=bool(vectors))


def _eigh(call: Call) -> float:
    return formulas.eigh(call.operands[0], vectors=not _is(call, "mode", "N"))


def _triangular_solve(call: Call) -> float:
    return formulas.triangular_solve(call.operands[0], call.results[0])


def _tridiagonal_solve(call: Call) -> float:
    return formulas.tridiagonal_solve(call.operands[3])


def _cholesky(call: Call) -> float:
    return formulas.cholesky(call.operands[0])


def _lu(call: Call) -> float:
    return formulas.lu(call.operands[0])


def _qr(call: Call) -> float:
    return formulas.qr(call.operands[0])


def _reflectors_to_matrix(call: Call) -> float:
    return formulas.reflectors_to_matrix(call.operands[0], call.operands[1])


_ROUTINES: dict[str, Rule] = {
    "potrf": _cholesky,
    "getrf": _lu,
    "trsm": _triangular_solve,
    "syrk": lambda call: call.operands[0].size * call.results[0][-1],
    "gehrd": lambda call: formulas.hessenberg(call.operands[0]),
    **dict.fromkeys(["geqrf", "geqp3"], _qr),
    **dict.fromkeys(["orgqr", "ungqr"], _reflectors_to_matrix),
    **dict.fromkeys(["ormqr", "unmqr"], lambda call: formulas.apply_reflectors(*call.operands[:3])),
    **dict.fromkeys(["syevd", "heevd"], _eigh),
    **dict.fromkeys(["geev", "gees"], _eig),
    **dict.fromkeys(["gesdd", "gesvd", "gesvdj", "gesvdp"], _svd),
    **dict.fromkeys(["sytrd", "hetrd"], lambda call: formulas.tridiagonalise(call.operands[0])),
    **dict.fromkeys(["gtsv", "gtsv2"], _tridiagonal_solve),
}
# These follow the vendor's name, and have no common suffix.
_OF_A_VENDOR: dict[str, Rule] = {
    "hybrid_geqp3": _qr,
    "hybrid_eig_real": _eig,
    "hybrid_eig_comp": _eig,
    "_cholesky_update_ffi": lambda call: formulas.cholesky_update(call.operands[0]),
    "_tridiagonal_solve_perturbed": _tridiagonal_solve,
    "_lu_pivots_to_permutation": lambda call: 0,
}
_VENDORS = ("cu", "hip")
_LIBRARIES = [f"lapack_{dtype}" for dtype in "sdcz"] + [
    vendor + library for vendor in _VENDORS for library in ("solver_", "sparse_")
]

RULES: dict[str, Rule] = {
    **{f"{prefix}{name}_ffi": rule for prefix in _LIBRARIES for name, rule in _ROUTINES.items()},
    **{vendor + name: rule for vendor in _VENDORS for name, rule in _OF_A_VENDOR.items()},
    "tridiagonal_solve_perturbed_ffi": _tridiagonal_solve,
    "__cublas$triangularSolve": _triangular_solve,
    "__cusolver$cholesky": _cholesky,
    # XLA's names before it expands them, and the blocks that it expands them into for a TPU.
    **dict.fromkeys(["Cholesky", "CompactWyHelper"], _cholesky),
    **{f"InvertDiagBlocks{half}Triangular": _cholesky for half in ("Lower", "Upper")},
    **dict.fromkeys(["LuDecomposition", "LuDecompositionBlock", "LuRealDecompositionBlock"], _lu),
    **dict.fromkeys(["Qr", "QrDecompositionBlock"], _qr),
    "ProductOfElementaryHouseholderReflectors": _reflectors_to_matrix,
    "Eigh": _eigh,
    "EighTpu": lambda call: 8 * _eigh(call),  # its operands are the matrix's quarters
}
