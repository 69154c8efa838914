"""Fit the approximations in `cliffless.codegen.llvm.maths`.

    python tools/fit_coefficients.py > src/cliffless/codegen/llvm/coefficients.py

Each fit is a weighted least-squares problem on Chebyshev nodes, reweighted until the error is
nearly level (Lawson's algorithm). A rational fit is linearised around its last denominator.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp

mp.mp.dps = 60
NODES, ROUNDS = 120, 16

Function = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """`target` on [low, high], where an error e costs the result a relative `weight` * e."""

    name: str
    formula: str
    target: Function
    weight: Function
    low: float
    high: float
    degrees: dict[int, tuple[int, int]]  # float bits -> numerator and denominator degree


def horner(coefficients: list[mp.mpf], x: mp.mpf) -> mp.mpf:
    return mp.fsum(c * x**power for power, c in enumerate(coefficients))


def solve(fit: Fit, bits: int) -> tuple[list[mp.mpf], list[mp.mpf], mp.mpf]:
    """Return the numerator, the denominator and the largest weighted error on the nodes."""
    above, below = fit.degrees[bits]
    middle, radius = mp.mpf(fit.high + fit.low) / 2, mp.mpf(fit.high - fit.low) / 2
    nodes = [middle + radius * mp.cos(mp.pi * (i + 0.5) / NODES) for i in range(NODES)]
    points = [(x, fit.target(x), abs(fit.weight(x))) for x in nodes]
    emphasis, denominator = [mp.mpf(1)] * NODES, [mp.mpf(1)]
    for round_ in range(ROUNDS):
        rows, values = [], []
        for (x, y, weight), extra in zip(points, emphasis, strict=True):
            scale = weight * mp.sqrt(extra) / horner(denominator, x)
            powers = [scale * x**power for power in range(max(above, below) + 1)]
            rows.append(powers[: above + 1] + [-y * power for power in powers[1 : below + 1]])
            values.append(scale * y)
        solution = list(mp.qr_solve(mp.matrix(rows), mp.matrix(values))[0])
        numerator, denominator = solution[: above + 1], [mp.mpf(1), *solution[above + 1 :]]
        errors = [w * abs(horner(numerator, x) / horner(denominator, x) - y) for x, y, w in points]
        if round_ >= 3:  # the denominator has settled
            emphasis = [a * e / max(errors) + 1e-9 for a, e in zip(emphasis, errors, strict=True)]
    return numerator, denominator, max(errors)


def of_root(function: Function) -> Function:
    """Restate a function of x as one of z = x²."""
    return lambda z: function(mp.sqrt(z))


FITS = [
    Fit(
        "EXP",
        "exp(r) = 1 + r + r² P(r) for |r| <= ln(2) / 2",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        -0.3466,
        0.3466,
        {32: (4, 0), 64: (10, 0)},
    ),
    Fit(
        "LOG1P",
        "log(1 + f) = f - f² / 2 + f³ P(f) for √½ <= 1 + f <= √2",
        lambda f: (mp.log1p(f) - f + f**2 / 2) / f**3,
        lambda f: f**3 / mp.log1p(f),
        -0.2929,
        0.4143,
        {32: (8, 0)},
    ),
    Fit(
        "LOG",
        "log((1 + s) / (1 - s)) = 2s + s³ P(s²) for |s| <= 3 - 2√2",
        of_root(lambda s: (2 * mp.atanh(s) - 2 * s) / s**3),
        lambda z: z / 2,
        0,
        0.02944,
        {64: (6, 0)},
    ),
    Fit(
        "SIN",
        "sin(r) = r + r³ P(r²) for |r| <= 0.81, a little over π / 4",
        of_root(lambda r: (mp.sin(r) - r) / r**3),
        of_root(lambda r: r**3 / mp.sin(r)),
        0,
        0.81**2,
        {32: (2, 0), 64: (5, 0)},
    ),
    Fit(
        "COS",
        "cos(r) = 1 - r² / 2 + r⁴ P(r²) for |r| <= 0.81",
        of_root(lambda r: (mp.cos(r) - 1 + r**2 / 2) / r**4),
        of_root(lambda r: r**4 / mp.cos(r)),
        0,
        0.81**2,
        {32: (2, 0), 64: (5, 0)},
    ),
    Fit(
        "TANH",
        "tanh(x) = x P(x²) / Q(x²) for |x| <= 9.02",
        of_root(lambda x: mp.tanh(x) / x),
        of_root(lambda x: x / mp.tanh(x)),
        0,
        9.02**2,
        {32: (4, 4)},
    ),
    Fit(
        "ERF_NEAR",
        "erf(x) = x + x P(x²) for |x| <= 1",
        of_root(lambda x: mp.erf(x) / x - 1),
        of_root(lambda x: x / mp.erf(x)),
        0,
        1,
        {64: (11, 0)},
    ),
    Fit(
        "ERF_FAR",
        "erf(x) = 1 - exp(-x²) P(x) / Q(x) for 1 <= x <= 6",
        lambda x: mp.erfc(x) * mp.exp(x * x),
        lambda x: mp.exp(-x * x),
        1,
        6,
        {64: (5, 6)},
    ),
    Fit(
        "ERF",
        "erf(x) = x P(x²) / Q(x²) for |x| <= 3.92",
        of_root(lambda x: mp.erf(x) / x),
        of_root(lambda x: x / mp.erf(x)),
        0,
        3.92**2,
        {32: (5, 5)},
    ),
]


def main() -> None:
    print('"""Written by tools/fit_coefficients.py. Keys are float bits; lowest power first."""')
    for fit in FITS:
        solutions = {bits: solve(fit, bits) for bits in fit.degrees}
        errors = " and ".join(mp.nstr(error, 2) for _, _, error in solutions.values())
        print(f"\n# {fit.formula}; relative error {errors}.")
        rational = any(below for _, below in fit.degrees.values())
        for part, suffix in enumerate(("_P", "_Q") if rational else ("",)):
            print(f"{fit.name}{suffix} = {{")
            for bits, solution in solutions.items():
                print(f"    {bits}: (")
                for coefficient in solution[part]:
                    print(f"        {float(coefficient)!r},")
                print("    ),")
            print("}")


if __name__ == "__main__":
    main()
