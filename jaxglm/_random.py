"""Random draws for resampling."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxglm._families import Family
from jaxglm._links import Mean


def key_words(key: Any) -> Array:
    """(2,) The words of a Threefry key, from an int or from a JAX key of any kind."""
    if not isinstance(key, int | np.integer | jax.Array | np.ndarray):
        raise TypeError(f"`key` must be an int or a JAX key, not {type(key).__name__}.")
    if isinstance(key, int) or (key.ndim == 0 and jnp.issubdtype(key.dtype, jnp.integer)):
        if isinstance(key, jax.Array):  # two shifts, since one of 32 is too far for some dtypes
            return jnp.stack([key >> 16 >> 16, key]).astype(jnp.uint32)
        return jnp.array(divmod(int(key) % 2**64, 2**32), jnp.uint32)
    words = jax.random.key_data(key)
    if words.ndim != 1:
        raise ValueError(f"`key` must be a single key, not an array of {words.shape[:-1]}.")
    return words if len(words) == 2 else jax.random.bits(key, (2,), jnp.uint32)


def random_words(key: Array, n: int) -> tuple[Array, Array]:
    """Two `(n,)` arrays of random 32-bit words, which begin alike whatever n is.

    This is Threefry-2x32, JAX's own generator. JAX runs its twenty rounds as a loop on a CPU,
    several times more slowly than this single expression.
    """
    k0, k1 = jax.random.key_data(key)
    keys = (k0, k1, k0 ^ k1 ^ np.uint32(0x1BD11BDA))
    a, b = jnp.full(n, k0), jnp.arange(n, dtype=jnp.uint32) + k1
    for group in range(5):
        for turn in ((13, 15, 26, 6), (17, 29, 16, 24))[group % 2]:
            a = a + b
            b = a ^ ((b << turn) | (b >> (32 - turn)))
        a, b = a + keys[(group + 1) % 3], b + keys[(group + 2) % 3] + (group + 1)
    return a, b


def _high_product(a: Array, b: Array) -> Array:
    """The upper word of a product of 32-bit words, which needs no 64-bit integers."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + ((a_low * b_low) >> 16)
    return a_high * b_high + (middle >> 16) + ((a_low * b_high + (middle & 0xFFFF)) >> 16)


def integers_below(key: Array, limits: Array) -> Array:
    """One uniform integer below each limit. A 64-bit fraction leaves no visible bias."""
    high, low = random_words(key, len(limits))
    limits = limits.astype(jnp.uint32)
    carry = high * limits > ~_high_product(low, limits)
    return (_high_product(high, limits) + carry).astype(jnp.int32)


def uniform(key: Array, like: Array) -> Array:
    """Uniform on (0, 1], with the length and dtype of `like`."""
    high, _ = random_words(key, len(like))
    return ((high >> 1).astype(jnp.int32).astype(like.dtype) + 0.5) * 2.0**-31


def exponential(key: Array, like: Array) -> Array:
    return jnp.maximum(-jnp.log(uniform(key, like)), 2.0**-32)


def binomial(key: Array, trials: Array, probability: Array) -> Array:
    return jax.random.binomial(key, trials, probability.clip(0, 1), dtype=probability.dtype)


def multinomial(key: Array, sizes: Array, remaining: Array, begins: Array) -> Array:
    """Resample the individuals in cells of these sizes, at a cost that does not depend on them.

    A stratum is a run of cells, whose first is marked in `begins`. `remaining` is the number of
    individuals in each cell and the later ones of its stratum.
    """

    def cell(left: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        key, size, remaining, begins = inputs
        left = jnp.where(begins, remaining, left)
        drawn = binomial(key, left, size / jnp.maximum(remaining, 1))
        drawn = jnp.where(size == remaining, left, jnp.where(size > 0, drawn, 0))
        return left - drawn, drawn

    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(sizes)))
    return lax.scan(cell, sizes[0], (keys, sizes, remaining, begins))[1]


def _poisson(key: Array, rate: Array) -> Array:
    # JAX's sampler works in float32. At large rates a skewed normal is closer to the truth.
    z = jax.random.normal(key, rate.shape, rate.dtype)
    large = jnp.round(rate + jnp.sqrt(rate) * z + (z**2 - 1) / 6)
    return jnp.where(rate > 1e4, large, jax.random.poisson(key, jnp.minimum(rate, 1e4)))


def responses(key: Array, family: Family, mean: Mean, dispersion: Array) -> Array:
    """Draws with these means and variance dispersion * V(mu). Binomial ones are proportions."""
    mu, (first, second) = mean.value, jax.random.split(key)

    def gamma(key: Array, shape: Array) -> Array:
        draw = jax.random.gamma(key, shape, dtype=mu.dtype)
        return jnp.where(shape > 0, jnp.maximum(draw, math.sqrt(jnp.finfo(mu.dtype).tiny)), 0)

    match family.name:
        case "gaussian":
            return mu + jnp.sqrt(dispersion) * jax.random.normal(first, mu.shape, mu.dtype)
        case "binomial":
            trials = jnp.round(1 / dispersion)
            successes = binomial(first, trials, mu)
            return jnp.where(successes == trials, 1, successes / trials)
        case "poisson":
            return _poisson(first, mu / dispersion) * dispersion
        case "gamma":
            return gamma(first, 1 / dispersion) * mu * dispersion
        case "inverse_gaussian":
            # Michael, Schucany and Haas (1976), with the root that does not cancel.
            v = mu * dispersion * jax.random.normal(first, mu.shape, mu.dtype) ** 2 / 2
            ratio = 1 + v + jnp.sqrt(v * (2 + v))
            return jnp.where(uniform(second, mu) * (1 + ratio) <= ratio, mu / ratio, mu * ratio)
        case "negative_binomial":
            shape = jnp.minimum(vars(family)["theta"] / dispersion, 1e12)
            return _poisson(second, gamma(first, shape) / shape * mu / dispersion) * dispersion
        case "tweedie":
            power = vars(family)["power"]
            claims = _poisson(first, mu ** (2 - power) / (dispersion * (2 - power)))
            amount = gamma(second, claims * (2 - power) / (power - 1))
            return amount * dispersion * (power - 1) * mu ** (power - 1)
    raise ValueError(
        f'The {family.name} family has no distribution to draw from. Use kind="pairs" instead.'
    )
