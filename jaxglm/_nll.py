"""`nll`: the negative log-likelihood of each row, as a loss."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxglm._arrays import numeric
from jaxglm._data import Data, Rule
from jaxglm._elementwise import on_host
from jaxglm._families import Family
from jaxglm._inputs import check_trials, numeric_leaves
from jaxglm._labels import check_columns, check_rows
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
    to it, and mean what they do in `fit`, so that `(n,)` weights, offsets and trials also go with
    an `(n, k)` predictor. For Tweedie and the quasi families, which have no density in closed form,
    it is half the deviance over the dispersion. A row with zero weight gives 0. Under a JAX
    transformation, an invalid response or dispersion gives NaN.

    >>> jaxglm.nll(np.array([0.0, -200.0]), np.array([1, 1]), "binomial").round(4)
    array([  0.6931, 200.    ])
    """
    likelihood, data = Likelihood.of(family, link), Data(y, weights, freq_weights, offset, trials)
    if likelihood.estimates_theta:
        raise ValueError("nll needs a given theta: pass NegativeBinomial(theta).")
    check_rows(eta=eta, **data._asdict(), dispersion=dispersion)
    check_columns("eta", eta, y=y)
    check_trials(data, likelihood)
    likelihood = numeric_leaves("family", likelihood)
    eta, dispersion = numeric("eta", eta), numeric("dispersion", dispersion)
    given = {name: numeric(name, x) for name, x in data._asdict().items() if x is not None}
    for name in given.keys() - {"y"}:
        given[name] = _by_row(name, given[name], eta.shape)
    parameters = {name: getattr(likelihood.family, name, 1) for name in ("theta", "power")}
    for name, x in (given | parameters | {"dispersion": dispersion}).items():
        # (n, 1) against (n,) would silently give n by n losses.
        sizes = zip(np.shape(x)[::-1], eta.shape[::-1], strict=False)
        if np.ndim(x) > eta.ndim or any(a not in (1, b) for a, b in sizes):
            raise ValueError(
                f"`{name}` has shape {np.shape(x)}, which does not match `eta`, {eta.shape}."
            )
    arguments = likelihood, eta, data._replace(**given), dispersion
    leaves = jax.tree.leaves(arguments)
    if is_traced(leaves) or any(
        isinstance(x, jax.Array) and x.dtype.kind not in "biu" for x in leaves
    ):
        return _compiled(*arguments)
    arguments = jax.tree.map(lambda x: np.asarray(x, float), arguments)
    _check_values(*arguments)
    return on_host(row_losses, *arguments)


def _by_row(name: str, values: Any, shape: tuple[int, ...]) -> Any:
    """An `(n,)` argument as a column, to go with an `(n, k)` predictor as it does in `fit`."""
    if len(shape) != 2 or values.shape != shape[:1]:
        return values
    if shape[0] == shape[1] > 1:
        warnings.warn(
            f"`{name}` could be for the rows or for the columns of a square `eta`. It is taken for "
            f"the rows, as in `fit`. Give it the shape ({len(values)}, 1) or (1, {len(values)}).",
            stacklevel=3,
        )
    return values[:, None]


def _check_values(likelihood: Likelihood, eta: Any, data: Data, dispersion: Any) -> None:
    family, data, dispersion = jax.tree.map(
        lambda x: np.broadcast_to(x, eta.shape or 1), (likelihood.family, data, dispersion)
    )
    named = data._asdict() | {"dispersion": dispersion}
    for rule in (*data.rules(family), Rule("dispersion", dispersion > 0, "must be positive")):
        if (broken := ~rule.holds & data.present).any():
            at = np.unravel_index(broken.argmax(), broken.shape)
            place = f"{at[0]}, column {at[1]}" if len(at) == 2 else ", ".join(map(str, at))
            raise ValueError(
                f"`{rule.argument}` {rule.text}, but row {place} is {named[rule.argument][at]}."
            )


@standard_promotion()
def row_losses(likelihood: Likelihood, eta: Array, data: Data, dispersion: Array) -> Array:
    dtype = jnp.result_type(*jax.tree.leaves((eta, data)), jnp.float32)
    eta, data = jax.tree.map(lambda x: jnp.broadcast_to(x, eta.shape).astype(dtype), (eta, data))
    likelihood, dispersion = jax.tree.map(lambda x: jnp.asarray(x, dtype), (likelihood, dispersion))
    family, present = likelihood.family, data.present
    valid = data.valid(family) & (dispersion > 0)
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
