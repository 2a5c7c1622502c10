"""The result of a fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxglm._arrays import matrix, numeric, per_row
from jaxglm._elementwise import on_host
from jaxglm._labels import check_rows, in_order
from jaxglm._links import Link
from jaxglm._precision import dot, standard_promotion
from jaxglm._status import Status
from jaxglm._tree import Record, is_traced, static
from jaxglm._wald import log_pvalue


def check_scale(scale: str) -> None:
    if scale not in ("response", "link"):
        raise ValueError(f'`scale` must be "response" or "link", not {scale!r}.')


class Fit(Record):
    """The result of `fit`: a frozen pytree that holds no copy of the data.

    The shapes below are those of one fit with q coefficients, the intercept first. A batch of k
    fits adds a leading axis of length k to each.

    Attributes:
        coef: `(q,)` estimates; 0 where `aliased`.
        se: `(q,)` standard errors, from the expected information; NaN where they do not apply.
        root: `(q, q)` a matrix R with R R' the inverse information at dispersion 1. For badly
            conditioned X, variances computed from it keep twice the digits of those from `cov`.
        deviance: `()` residual deviance, not divided by the dispersion.
        dispersion: `()` Pearson's estimate, or 1 for binomial, Poisson and negative binomial.
        theta: `()` of a negative binomial, given or estimated; None for other families.
        df_resid: `()` observations minus coefficients that are not aliased.
        n_iter: `()` scoring steps taken.
        status: `()` a `Status`.
        aliased: `(q,)` marks columns that depend on earlier ones, and were left out.
        diverged: `(q,)` marks coefficients that have no finite estimate.
        rays: `(2, q)` two directions in which a separated fit's likelihood keeps rising; else
            zero. `L @ coef` has a finite estimate if `rays @ L` is zero.
        df_test: `()` degrees of freedom of the t tests; None or infinite for z tests.
        link: the `Link` that was used.
        columns: the names of the columns of X, if it was a table; else None.

    >>> fit = jaxglm.fit([[0.0], [0.0], [1.0], [1.0]], [1, 3, 5, 7], "poisson")
    >>> np.exp(fit.coef).round(6), fit.se.round(4)
    (array([2., 3.]), array([0.5   , 0.5774]))
    """

    coef: Any
    se: Any
    root: Any
    deviance: Any
    dispersion: Any
    theta: Any
    df_resid: Any
    n_iter: Any
    status: Any
    aliased: Any
    diverged: Any
    rays: Any
    df_test: Any
    link: Link
    intercept: bool = static()
    has_offset: bool = static()
    columns: tuple[Any, ...] | None = static(default=None)

    @property
    def converged(self) -> Any:
        """`()` Whether the status is `CONVERGED` or `BOUNDARY`.

        >>> jaxglm.fit([[1.0], [2.0], [3.0]], [[2, 1], [3, 1], [7, 2]], "poisson").converged
        array([ True,  True])
        """
        return self.status <= np.int32(Status.BOUNDARY)

    @property
    def cov(self) -> Any:
        """`(q, q)` The covariance of the estimates; NaN in the rows and columns where `se` is.

        >>> jaxglm.fit([[0.0], [1.0]], [4, 12], "poisson").cov.round(3)
        array([[ 0.25 , -0.25 ],
               [-0.25 ,  0.333]])
        """
        if self.root is None:
            raise ValueError(
                "This fit has no covariance. Ask for it with Descent(covariance=True)."
            )
        xp, product = (jnp, dot) if isinstance(self.root, jax.Array) else (np, np.matmul)
        known = ~xp.isnan(self.se)
        known = known[..., :, None] & known[..., None, :]
        cov = product(self.root, self.root.mT) * self.dispersion[..., None, None]
        return xp.where(known, cov, np.nan)

    @property
    def statistic(self) -> Any:
        """`(q,)` Wald statistics, `coef / se`.

        >>> jaxglm.fit([[0.0], [1.0]], [4, 12], "poisson").statistic.round(3)
        array([2.773, 1.903])
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.coef / self.se

    @property
    def log_pvalue(self) -> Any:
        """`(q,)` The natural logarithm of `pvalue`, which does not underflow.

        >>> jaxglm.fit([[0.0], [1.0]], [4000, 12000], "poisson").log_pvalue.round()
        array([-137589.,   -1815.])
        """
        with standard_promotion():
            df = None if self.df_test is None else self.df_test[..., None]
            return log_pvalue(self.statistic, df)

    @property
    def pvalue(self) -> Any:
        """`(q,)` Two-sided p-values: from t if the dispersion is estimated, else normal.

        >>> jaxglm.fit([[0.0], [1.0]], [4, 12], "poisson").pvalue.round(4)
        array([0.0056, 0.0571])
        """
        log = self.log_pvalue
        return jnp.exp(log) if isinstance(log, jax.Array) else np.exp(log)

    def predict(
        self, X: ArrayLike, offset: ArrayLike | None = None, scale: str = "response"
    ) -> Any:
        """Means, or with `scale="link"` linear predictors, at the rows of `X`, which is `(m, p)`.

        The result is `(m,)`, or `(m, k)` for a batch. `offset` is `(m,)` or `(m, k)`, and is
        required if the fit had one. Binomial means are probabilities. If the fit's X had named
        columns, those of a table are matched to them by name.

        >>> jaxglm.fit([[0.0], [1.0]], [4, 12], "poisson").predict([[2.0]]).round(6)
        array([36.])
        """
        check_scale(scale)
        if offset is None and self.has_offset:
            raise ValueError(
                "This fit had an offset, so `predict` needs one. Pass offset=0 for none."
            )
        check_rows(X=X, offset=offset)
        X, (*batch, q) = matrix("X", in_order(X, self.columns)), self.coef.shape
        if X.ndim != 2 or X.shape[1] != q - self.intercept:
            raise ValueError(f"`X` must have shape (m, {q - self.intercept}), not {X.shape}.")
        offset = per_row("offset", 0 if offset is None else offset, X.shape[0])
        if offset.shape[1:] not in ((), tuple(batch)):
            raise ValueError(
                f"`offset` must have shape {(len(offset), *batch)}, not {offset.shape}."
            )
        offset = offset.reshape(offset.shape + (1,) * (1 + len(batch) - offset.ndim))
        in_jax = is_traced((self, X, offset)) or any(
            isinstance(x, jax.Array) and x.dtype.kind not in "biu" for x in (self.coef, X, offset)
        )
        # A failed fit's NaN must not reach the gradient of an X that others share.
        xp, coef = jnp if in_jax else np, self.coef.reshape(-1, q).T
        failed, coef = xp.isnan(coef).any(axis=0).reshape(batch), xp.where(xp.isnan(coef), 0, coef)
        with standard_promotion():
            slopes = coef[int(self.intercept) :]
            eta = dot(numeric("X", X), slopes) if in_jax else (X @ slopes).astype(coef.dtype)
            eta = (eta + coef[0] if self.intercept else eta).reshape(len(offset), *batch)
            eta = eta + offset.astype(eta.dtype)
            if scale == "response":
                eta = xp.where(failed, 1, eta)
                eta = self.link.inverse(eta) if in_jax else on_host(Link.inverse, self.link, eta)
            return xp.where(failed, np.nan, eta)
