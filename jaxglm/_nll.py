"""`nll`: the negative log-likelihood of each row, as a loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxglm._arrays import enforce, numeric
from jaxglm._data import Data
from jaxglm._elementwise import on_host
from jaxglm._families import Family
from jaxglm._inputs import check_trials
from jaxglm._likelihood import Likelihood
from jaxglm._links import Link, Mean
from jaxglm._precision import standard_promotion
from jaxglm._tree import is_traced


def nll(
    eta: Any,
    y: Any,
    family: str | Family,
    *,
    link: str | Link | None = None,
    dispersion: Any = 1.0,
    weights: Any = None,
    freq_weights: Any = None,
    offset: Any = None,
    trials: Any = None,
) -> Any:
    """The negative log-likelihood of each response `y` at its linear predictor `eta`.

    `eta` and the result have any one shape, such as `(n,)` or `(n, k)`; the other arrays broadcast
    to it, and mean what they do in `fit`. For Tweedie and the quasi families, which have no density
    in closed form, it is half the deviance over the dispersion. A row with zero weight gives 0.
    Under a JAX transformation, an invalid response gives NaN.

    >>> jaxglm.nll(np.array([0.0, -200.0]), np.array([1, 1]), "binomial").round(4)
    array([  0.6931, 200.    ])
    """
    likelihood, data = Likelihood.of(family, link), Data(y, weights, freq_weights, offset, trials)
    if likelihood.estimates_theta:
        raise ValueError("nll needs a given theta: pass NegativeBinomial(theta).")
    check_trials(data, likelihood)
    data = Data(*(x if x is None else numeric(name, x) for name, x in data._asdict().items()))
    arguments = likelihood, numeric("eta", eta), data, numeric("dispersion", dispersion)
    shape = arguments[1].shape
    for name, x in (data._asdict() | {"dispersion": arguments[3]}).items():
        # (n, 1) against (n,) would silently give n by n losses.
        fits = np.ndim(x) <= len(shape) and all(
            a in (1, b) for a, b in zip(np.shape(x)[::-1], shape[::-1], strict=False)
        )
        if not fits:
            raise ValueError(f"`{name}` has shape {x.shape}, which does not match `eta`, {shape}.")
    leaves = jax.tree.leaves(arguments)
    if is_traced(leaves) or any(
        isinstance(x, jax.Array) and x.dtype.kind not in "biu" for x in leaves
    ):
        return _compiled(*arguments)
    flat = jax.tree.map(
        lambda x: np.broadcast_to(x, shape).astype(float).ravel(), (likelihood, data)
    )
    for rule in flat[1].rules(flat[0].family):
        values = getattr(flat[1], rule.argument)
        enforce(
            f"`{rule.argument}` {rule.text}",
            rule.holds | ~flat[1].present,
            values,
            range(values.size),
        )
    return on_host(row_losses, *jax.tree.map(lambda x: np.asarray(x, float), arguments))


@standard_promotion()
def row_losses(likelihood: Likelihood, eta: Array, data: Data, dispersion: Array) -> Array:
    dtype = jnp.result_type(*jax.tree.leaves((eta, data)), jnp.float32)
    eta, data = jax.tree.map(lambda x: jnp.broadcast_to(x, eta.shape).astype(dtype), (eta, data))
    likelihood, dispersion = jax.tree.map(lambda x: jnp.asarray(x, dtype), (likelihood, dispersion))
    family, present = likelihood.family, data.present
    valid = data.valid(family)
    inside = jnp.array(likelihood.some_mean, dtype)
    data = jax.tree.map(lambda x: jnp.where(present, x, 1), data)._replace(
        y=jnp.where(present, data.y, inside)
    )
    rows = data.rows()
    eta = jnp.where(present, eta + rows.offset, lax.stop_gradient(likelihood.link(inside)))

    # Derivatives come from the loss, which is safe in the tails. Where the deviance has not
    # overflowed, it gives the same value with less cancellation.
    y, (lowest, highest) = rows.y, family.means
    near = Mean.of(lax.stop_gradient(jnp.where((lowest < y) & (y < highest), y, inside)))
    half = likelihood.loss(y, eta) + (family.half_deviance(y, near) - family.loss(y, near))
    exact = lax.stop_gradient(likelihood.half_deviance(y, eta))
    usable = jnp.isfinite(exact + half)
    half = jnp.where(usable, exact + (half - lax.stop_gradient(half)), half)
    size = density_weight(family, data)
    saturated = family.saturated(y, dispersion / size)
    losses = rows.weights * (half / dispersion - (0 if saturated is None else saturated / size))
    return jnp.where(present, jnp.where(valid, losses, jnp.nan), 0)


def density_weight(family: Family, data: Data) -> Any:
    """As in R, binomial trials and Gaussian weights are part of the density; others multiply it."""
    if data.trials is not None:
        return data.trials
    inside = family.takes_trials or family.name == "gaussian"
    return data.weights if inside and data.weights is not None else 1.0


_compiled = jax.jit(row_losses)
