"""JAX's rejection samplers, for one sample. Their lowerings run these over whole arrays."""

from typing import Any

from jax._src.lax import special
from jax._src.random import core as random


def one_gamma(key: Any, shape: Any, log_space: bool) -> Any:
    return random._gamma_one(key, shape, log_space)


def one_gamma_gradient(shape: Any, sample: Any) -> Any:
    return vars(special)["random_gamma_grad"](shape, sample)


def one_poisson(key: Any, rate: Any, counter: tuple[Any, Any], dtype: Any) -> Any:
    """`counter` has its position. Only the versions with a `random_poisson` have this."""
    return vars(random)["_poisson_one_key"](key, rate, (), dtype, counter)
