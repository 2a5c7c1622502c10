"""The result of `path`, and its plots."""

from typing import Any

import jax
import numpy as np

from jaxglm._continuation import Point
from jaxglm._plotting import axes, literal
from jaxglm._precision import libraries
from jaxglm._problem import Job
from jaxglm._status import Status
from jaxglm._tree import Record, static

_LABELLED = 10  # coefficients in a legend


class Path(Record):
    """The result of `path`: a frozen pytree, for m alphas and q coefficients.

    Attributes:
        alphas: `(m,)` the penalties.
        coef: `(m, q)` the fit at each, with the intercept first.
        deviance: `(m,)` on the data that were fitted, each at its own theta.
        theta: `(m,)` of a negative binomial that estimates it; else None.
        status: `(m,)` each fit's `Status`.
        cv_deviance: `(m,)` the deviance of the held-out rows, per unit of their weight. It is NaN
            where the fit to some fold has failed, and None without `folds`. If theta is estimated,
            it includes the terms of the log-likelihood that let different thetas be compared.
        cv_se: `(m,)` its standard error, from the differences between folds.

    >>> result = jaxglm.path([[-1.0], [0.0], [1.0]], [1.0, 2.0, 6.0], "gaussian", alphas=[2, 1])
    >>> result.coef.round(6)
    array([[3., 0.],
           [3., 1.]])
    """

    alphas: Any
    coef: Any
    deviance: Any
    theta: Any
    status: Any
    cv_deviance: Any
    cv_se: Any
    intercept: bool = static()

    @staticmethod
    def of(alphas: Any, points: Point, tested: tuple[Any, Any], job: Job) -> Path:
        """From the fits to all the rows and then to each fold, and their held-out deviances."""
        coef, deviance, theta, status, _ = jax.tree.map(lambda x: x[0], points)
        deviances, weights = tested[0][1:], tested[1][1:, None]
        mean = se = None
        if len(weights):
            mean = deviances.sum(axis=0) / weights.sum()
            with np.errstate(invalid="ignore"):
                squares = (weights * (deviances / weights - mean) ** 2).sum(axis=0)
            se = (squares / weights.sum() / (len(weights) - 1)) ** 0.5
        return Path(alphas, coef, deviance, theta, status, mean, se, job.intercept)

    def _best(self) -> tuple[Any, Any]:
        """The array module, and where the curve is least; among ties, at the largest alpha."""
        if self.cv_deviance is None:
            raise ValueError("This path was not cross-validated. Pass `folds` to `path`.")
        xp = libraries(self.alphas)[0]
        return xp, xp.lexsort((-self.alphas, self.cv_deviance))[0]

    @property
    def best_alpha(self) -> Any:
        """`()` The alpha with the least `cv_deviance`.

        >>> X, y = crabs[["width", "weight"]].to_numpy(), crabs.has_satellite.to_numpy()
        >>> float(jaxglm.path(X, y, "binomial", alphas=[1, 0.01], folds=5).best_alpha)
        0.01
        """
        xp, best = self._best()
        return xp.where(xp.isfinite(self.cv_deviance[best]), self.alphas[best], np.nan)[()]

    @property
    def one_se_alpha(self) -> Any:
        """`()` The largest alpha whose `cv_deviance` is within a standard error of the least.

        >>> X, y = crabs[["width", "weight"]].to_numpy(), crabs.has_satellite.to_numpy()
        >>> float(jaxglm.path(X, y, "binomial", alphas=[1, 0.05, 0.01], folds=5).one_se_alpha)
        0.05
        """
        xp, best = self._best()
        close = self.cv_deviance <= self.cv_deviance[best] + self.cv_se[best]
        return xp.where(close, self.alphas, self.best_alpha).max()

    def plot(self, names: Any = None, ax: Any = None) -> Any:
        """Draw each slope against alpha, naming the first to enter, and return the axes.

        >>> X, y = crabs[["width", "weight"]], crabs.has_satellite
        >>> ax = jaxglm.path(X, y, "binomial", standardize=True).plot(names=X.columns)
        """
        order = np.argsort(self.alphas)
        slopes = np.asarray(self.coef)[order, int(self.intercept) :]
        names = [f"column {j}" for j in range(slopes.shape[1])] if names is None else list(names)
        if len(names) != slopes.shape[1]:
            raise ValueError(f"`names` must have one entry for each of {slopes.shape[1]} columns.")
        ranked = np.lexsort((-np.abs(slopes[0]), -(slopes != 0).sum(axis=0)))
        ranked = ranked[slopes[:, ranked].any(axis=0)]
        ax, alphas = self._axes(ax, "Coefficient"), np.asarray(self.alphas)[order]
        ax.plot(alphas, slopes[:, ranked[_LABELLED:]], color="0.8", linewidth=0.7)
        if lines := ax.plot(alphas, slopes[:, ranked[:_LABELLED]]):
            labels = [literal(names[j]) for j in ranked[:_LABELLED]]
            ax.legend(lines, labels, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
        return ax

    def plot_cv(self, ax: Any = None) -> Any:
        """Draw `cv_deviance` with its standard error and the two chosen alphas; return the axes.

        >>> X, y = crabs[["width", "weight"]], crabs.has_satellite
        >>> ax = jaxglm.path(X, y, "binomial", standardize=True, folds=5).plot_cv()
        """
        chosen = {"best": (self.best_alpha, "--"), "one standard error": (self.one_se_alpha, ":")}
        ax = self._axes(ax, "Held-out deviance per observation")
        ax.errorbar(self.alphas, self.cv_deviance, self.cv_se, fmt=".", ecolor="0.8")
        for label, (alpha, style) in chosen.items():
            ax.axvline(alpha, color="0.3", linestyle=style, label=label)
        ax.legend()
        return ax

    @staticmethod
    def _axes(ax: Any, label: str) -> Any:
        ax = axes(ax)
        ax.set(xscale="log", xlabel="alpha", ylabel=label)
        return ax


def describe_path(result: Path) -> list[str]:
    """A sentence for each kind of trouble along a concrete path."""
    status, alphas, trouble = np.asarray(result.status), np.asarray(result.alphas), []
    for code in np.unique(status[status != Status.CONVERGED]):
        at = alphas[status == code]
        trouble.append(
            f"{len(at)} of {len(alphas)} fits are {Status(code).name}, at alphas from "
            f"{at.min():.3g} to {at.max():.3g}. Fit one of these alone to learn why."
        )
    if result.cv_deviance is not None and (lost := ~np.isfinite(result.cv_deviance)).any():
        trouble.append(
            f"At {lost.sum()} of {len(alphas)} alphas the fit to some fold failed, or gave a "
            "held-out row an impossible mean, as when a fold holds every event. These alphas "
            "cannot be chosen; labels in `folds` can spread the events over the folds."
        )
    return trouble
