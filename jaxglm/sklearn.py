"""scikit-learn estimators around `jaxglm.fit`."""

from typing import Any, Self

import numpy as np

from jaxglm._elementwise import on_host
from jaxglm._families import Family, NegativeBinomial
from jaxglm._fit import fit
from jaxglm._likelihood import Likelihood
from jaxglm._links import Link
from jaxglm._penalties import ElasticNet

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.multiclass import type_of_target
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError(
        "jaxglm.sklearn needs scikit-learn 1.10 or later: pip install -U scikit-learn"
    ) from error

__all__ = ["GLMClassifier", "GLMRegressor"]


class _Estimator(BaseEstimator):
    link: Any
    alpha: float
    l1_ratio: float
    penalty: Any
    fit_intercept: bool
    solver: Any
    coef_: np.ndarray
    intercept_: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit(self, X: Any, y: np.ndarray, family: str | Family, sample_weight: Any) -> Self:
        net = ElasticNet(self.alpha, self.l1_ratio)
        if self.alpha and self.penalty is not None:
            raise ValueError("Give either `alpha` or `penalty`, not both.")
        self.fit_ = fit(
            X,
            y,
            family,
            link=self.link,
            intercept=self.fit_intercept,
            freq_weights=_weights(sample_weight, len(y)),
            penalty=net if self.alpha else self.penalty,
            solver=self.solver,
        )
        coef = self.fit_.coef
        self.intercept_, self.coef_ = (coef[0], coef[1:]) if self.fit_intercept else (0.0, coef)
        self.n_iter_ = int(self.fit_.n_iter)
        return self

    def _predict(self, X: Any, scale: str) -> np.ndarray:
        check_is_fitted(self, "fit_")
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        return self.fit_.predict(X, scale=scale)


def _weights(sample_weight: Any, n: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, float)
    if weights.shape not in ((), (n,)):
        raise ValueError(f"`sample_weight` must have shape ({n},), not {weights.shape}.")
    if not np.all(np.isfinite(weights) & (weights >= 0)) or not weights.any():
        raise ValueError("`sample_weight` must be finite, not negative, and not all zero weights.")
    return np.broadcast_to(weights, n)


class GLMRegressor(RegressorMixin, _Estimator):
    """A generalized linear model for one response, with no penalty unless one is asked for.

    Args:
        alpha, l1_ratio: those of an `ElasticNet`, which is used if `alpha` is positive.
        penalty: in place of `alpha`, an `ElasticNet` with further options, or `Firth()`.
        fit_intercept: whether to add an intercept.

    `family`, `link` and `solver` are those of `jaxglm.fit`.

    Attributes:
        coef_: `(p,)` The slopes; 0 for an aliased column.
        intercept_: `()` The intercept, or 0.
        fit_: the `Fit`, with standard errors, status and the rest.

    >>> from jaxglm.sklearn import GLMRegressor
    >>> GLMRegressor("poisson").fit(crabs[["width"]], crabs.satellites).coef_.round(3)
    array([0.164])
    """

    def __init__(
        self,
        family: str | Family = "gaussian",
        *,
        link: str | Link | None = None,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        penalty: Any = None,
        fit_intercept: bool = True,
        solver: Any = None,
    ) -> None:
        self.family, self.link = family, link
        self.alpha, self.l1_ratio, self.penalty = alpha, l1_ratio, penalty
        self.fit_intercept, self.solver = fit_intercept, solver

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = Family.named(self.family).means[0] >= 0
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit `(n,)` responses on `(n, p)` columns. `(n,)` weights act as repeats of the rows.

        >>> from jaxglm.sklearn import GLMRegressor
        >>> model = GLMRegressor("poisson").fit([[0], [0], [1]], [1, 5, 8], [3, 1, 1])
        >>> np.exp(model.intercept_).round(6)
        np.float64(2.0)
        """
        X, y = validate_data(self, X, y, accept_sparse="csr", y_numeric=True)
        family = Family.named(self.family)
        # The choice by sample size would depend on the scale of the weights, which is arbitrary.
        if isinstance(family, NegativeBinomial) and family.method == "auto":
            family = family._replace(method="ml")
        return self._fit(X, y, family, sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """`(m,)` The means at `(m, p)` rows.

        >>> from jaxglm.sklearn import GLMRegressor
        >>> GLMRegressor("poisson").fit([[0], [1]], [4, 12]).predict([[2]]).round(6)
        array([36.])
        """
        return self._predict(X, "response")

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the deviance explained on `(m, p)` rows: R squared for the Gaussian family.

        >>> from jaxglm.sklearn import GLMRegressor
        >>> X, y = crabs[["width"]], crabs.satellites
        >>> round(GLMRegressor("poisson").fit(X, y).score(X, y), 3)
        0.103
        """
        mean, y = self.predict(X), column_or_1d(y, dtype=float)
        if y.shape != mean.shape:
            raise ValueError(
                f"`y` must have shape {mean.shape}, like the rows of X, not {y.shape}."
            )
        likelihood = Likelihood.of(self.family, None).at_theta(self.fit_.theta)
        if not np.all(np.isfinite(y) & likelihood.family.supports(y)):
            raise ValueError(f"`y` must be finite, and {likelihood.family.support}.")
        weights = _weights(sample_weight, len(y))
        fitted, null = (
            np.average(on_host(Likelihood.deviance_at_mean, likelihood, y, mu), weights=weights)
            for mu in (mean, np.average(y, weights=weights))
        )
        return float(1 - fitted / null) if null > 0 else np.nan


class GLMClassifier(ClassifierMixin, _Estimator):
    """A binomial model for two classes: logistic regression, unless `link` says otherwise.

    The arguments are those of `GLMRegressor`.

    Attributes:
        classes_: `(2,)` The labels, in order. The model is for the probability of the second.
        coef_: `(1, p)` The slopes; 0 for an aliased column.
        intercept_: `(1,)` The intercept, or 0.
        fit_: the `Fit`, with standard errors, status and the rest.

    >>> from jaxglm.sklearn import GLMClassifier
    >>> GLMClassifier().fit(crabs[["width"]], crabs.has_satellite).coef_.round(3)
    array([[0.497]])
    """

    def __init__(
        self,
        link: str | Link = "logit",
        *,
        alpha: float = 0.0,
        l1_ratio: float = 0.0,
        penalty: Any = None,
        fit_intercept: bool = True,
        solver: Any = None,
    ) -> None:
        self.link = link
        self.alpha, self.l1_ratio, self.penalty = alpha, l1_ratio, penalty
        self.fit_intercept, self.solver = fit_intercept, solver

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit `(n,)` labels on `(n, p)` columns. `(n,)` weights act as repeats of the rows.

        >>> from jaxglm.sklearn import GLMClassifier
        >>> GLMClassifier().fit([[0], [1], [2]], ["no", "yes", "no"]).classes_.tolist()
        ['no', 'yes']
        """
        X, y = validate_data(self, X, y, accept_sparse="csr")
        if (kind := type_of_target(y, "y", raise_unknown=True)) != "binary":
            raise ValueError(
                f"Only binary classification is supported, and `y` is {kind}. Use "
                "OneVsRestClassifier for more classes, or GLMRegressor('binomial') for proportions."
            )
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"`y` needs two classes, but has only one class, {y[0]}.")
        self._fit(X, codes, "binomial", sample_weight)
        self.coef_, self.intercept_ = self.coef_[None], np.array([self.intercept_])
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """`(m, 2)` The probabilities of `classes_` at `(m, p)` rows.

        >>> from jaxglm.sklearn import GLMClassifier
        >>> model = GLMClassifier().fit(crabs[["width"]].to_numpy(), crabs.has_satellite)
        >>> model.predict_proba([[26.5]]).round(3)
        array([[0.305, 0.695]])
        """
        # Under the log and identity links, a new row's mean need not be a probability.
        second = self._predict(X, "response").clip(0, 1)
        return np.column_stack([1 - second, second])

    def decision_function(self, X: Any) -> np.ndarray:
        """`(m,)` The linear predictor less its value at even odds: positive for the second class.

        >>> from jaxglm.sklearn import GLMClassifier
        >>> model = GLMClassifier().fit(crabs[["width"]].to_numpy(), crabs.has_satellite)
        >>> model.decision_function([[22], [28]]).round(2)
        array([-1.41,  1.57])
        """
        eta = self._predict(X, "link")
        even, likely = on_host(Link.__call__, self.fit_.link, np.array([0.5, 0.75]))
        return (eta - even) * np.sign(likely - even)

    def predict(self, X: Any) -> np.ndarray:
        """`(m,)` The more probable class at `(m, p)` rows.

        >>> from jaxglm.sklearn import GLMClassifier
        >>> model = GLMClassifier().fit(crabs[["width"]].to_numpy(), crabs.has_satellite)
        >>> model.predict([[22], [28]])
        array([0, 1])
        """
        second = self.decision_function(X) > 0
        return self.classes_[second.astype(int)]
