"""What the user cannot act on is folded away, and advice is for code that they can change."""

import diffrax
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import cliffless


def explained(fn, *shapes):
    return cliffless.explain(fn)(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))


def solved(field):
    controller = diffrax.PIDController(1e-4, 1e-6, jump_ts=jnp.array([0.3, 0.6]))
    term, solver = diffrax.ODETerm(lambda t, y, _: field(y)), diffrax.Heun()
    return lambda y: diffrax.diffeqsolve(term, solver, 0, 1, 0.1, y, stepsize_controller=controller)


def spectral(y):
    return jnp.fft.fft(y).real


def test_a_library_shows_its_main_loop_alone():
    report = explained(solved(jnp.sin), (3,))
    (main,) = (each for each in report.findings if not each.minor)
    assert main.detail == "a while loop's steps run as one CPU kernel"
    assert "select" in {each.kind for each in report.findings}
    assert "select" not in str(report)
    assert f"({len(report.findings) - 1} minor findings " in str(report)
    assert "select declined" in report._repr_html_().partition("<details>")[2]


def test_a_librarys_loop_says_why_it_is_declined_and_gives_no_advice():
    (main,) = (each for each in explained(solved(spectral), (8,)).findings if not each.minor)
    assert (main.cause, main.advice) == ("primitive", "")


@pytest.mark.parametrize(
    ("fn", "shapes", "kind"),
    [
        (lambda x, q: jnp.searchsorted(x, q), [(200,), (500,)], "kernel"),
        (lambda x: jnp.unique(x, size=len(x)), [(100_000,)], "select"),
        (lambda x: lax.associative_scan(jnp.matmul, x), [(4096, 32, 32)], "reroll"),
    ],
)
def test_the_insides_of_jax_are_minor(fn, shapes, kind):
    found = [each for each in explained(fn, *shapes).findings if each.kind == kind]
    assert any(each.minor for each in found)
    assert all(each.minor or each.applied for each in found)
    assert not any(each.advice for each in found)


@pytest.mark.parametrize(
    ("fn", "shape", "has_advice"),
    [
        (lambda x: lax.fori_loop(0, 8, lambda _, h: jnp.tanh(h), x), (8,), False),
        (lambda x: lax.fori_loop(0, 80, lambda _, h: spectral(h), x), (8,), True),
        (lambda x: jnp.sort(x)[:2], (10,), False),
        (lambda x: jnp.sort(x), (100_000,), True),
    ],
)
def test_the_users_own_code_is_never_minor(fn, shape, has_advice):
    findings = explained(fn, shape).findings
    assert findings
    assert not any(each.minor for each in findings)
    assert any(each.advice for each in findings) == has_advice
