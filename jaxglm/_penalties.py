"""Penalties on the coefficients."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxglm._data import Rows
from jaxglm._design import Design
from jaxglm._tree import Record, is_traced, static


class Shrinkage(NamedTuple):
    """A penalty as the solvers see it: on their coefficients, and on the scale of their loss."""

    l2: Array  # (q,)
    l1: Array | None  # (q,), or None if it is known to be zero

    @property
    def penalized(self) -> Array:
        return self.l2 > 0 if self.l1 is None else self.l2 + self.l1 > 0

    def kink(self, coef: Array) -> Array:
        """The part of the penalty that is not smooth."""
        return jnp.zeros((), coef.dtype) if self.l1 is None else (self.l1 * jnp.abs(coef)).sum()

    def rise(self, coef: Array, step: Array) -> Array | int:
        """What a step adds to the `kink`, without the cancellation."""
        if self.l1 is None:
            return 0
        end = coef + step
        change = jnp.where(coef * end > 0, jnp.sign(coef) * step, jnp.abs(end) - jnp.abs(coef))
        return (self.l1 * change).sum()

    def zeroed(self, coef: Array) -> Array:
        """(q,) The coefficients that the L1 part holds at zero."""
        return jnp.zeros(coef.shape, bool) if self.l1 is None else (coef == 0) & (self.l1 > 0)

    def value(self, coef: Array) -> Array:
        return (self.l2 * coef**2).sum() / 2 + self.kink(coef)


class ElasticNet(Record):
    """The lasso, ridge, or a mix. The fit minimizes, over an intercept and slopes b,

        deviance / (2 sum(weights)) + alpha sum(factor (l1_ratio |b| + (1 - l1_ratio) b^2 / 2))

    `alpha` is a number, or `(k,)` for k responses. `factor` is `(p,)`, 1 by default and 0 for a
    column to leave free; in a model it may be a dict by term or column name. With `standardize`,
    each slope is penalized per standard deviation of its column; it is still reported in the
    column's own units. Standard errors and p-values are NaN.

    >>> X, y = [[-1.0], [0.0], [1.0]], [1.0, 2.0, 6.0]
    >>> jaxglm.fit(X, y, "gaussian", penalty=jaxglm.ElasticNet(1.0, l1_ratio=0)).coef.round(6)
    array([3., 1.])
    """

    alpha: Any
    l1_ratio: Any
    standardize: bool = static(default=False)
    factor: Any = None
    has_l1: bool = static(default=True, init=False, repr=False)

    def __post_init__(self) -> None:
        for name, highest in (("alpha", np.inf), ("l1_ratio", 1), ("factor", np.inf)):
            if (value := getattr(self, name)) is not None and not is_traced(value):
                array = np.asarray([*value.values()] if isinstance(value, dict) else value, float)
                if not np.all(np.isfinite(array) & (array >= 0) & (array <= highest)):
                    rule = "between 0 and 1" if highest == 1 else "finite and not negative"
                    raise ValueError(f"`{name}` must be {rule}, not {value}.")
        vars(self)["has_l1"] = is_traced(self.l1_ratio) or bool(np.any(self.l1_ratio))

    def shrinkage(self, design: Design, rows: Rows, scale: Array, intercept: bool) -> Shrinkage:
        """For a design whose columns are those of X divided by `scale`, centred or not."""
        total, unit = rows.weights.sum(), 1 / scale
        if self.standardize:
            variance = design.variances(rows.weights / total)
            unit = jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), unit)
        factor = (
            jnp.ones(len(scale) - intercept, scale.dtype) if self.factor is None else self.factor
        )
        strength = total * self.alpha * jnp.pad(factor, (int(intercept), 0))
        l1 = strength * self.l1_ratio * unit if self.has_l1 else None
        return Shrinkage(strength * (1 - self.l1_ratio) * unit**2, l1)


class Firth(Record):
    """Mean bias reduction, for the binomial and Poisson families under any link.

    Under the logit and log links this is the penalty of Jeffreys's prior, and the estimates are
    finite even if the data are separated. Standard errors come from the ordinary information, and
    the deviance carries no penalty.

    >>> X, y = [[0.0], [1.0]], [0, 10]
    >>> fit = jaxglm.fit(X, y, "binomial", trials=10, penalty=jaxglm.Firth())
    >>> np.exp(fit.coef).round(4)
    array([4.76e-02, 4.41e+02])
    """
