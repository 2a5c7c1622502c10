"""A model's bootstrap, with labels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxglm import _intervals
from jaxglm._elementwise import on_host
from jaxglm._links import Link
from jaxglm._model.estimability import estimable_rows
from jaxglm._model.prediction import spread_out
from jaxglm._model.state import State
from jaxglm._plotting import literal, pyplot
from jaxglm._replicates import Bootstrap, warn_of_limits
from jaxglm._status import Status

type Function = Callable[[pd.Series], Any]

_MOST_PANELS = 24
_FAR = 1e3  # lengths of a ray; a stand-in for infinity, at which a function shows its limit


class _Values(NamedTuple):
    """Of m functions of the coefficients."""

    estimate: pd.Series
    replicates: np.ndarray  # (B, m)
    gradients: np.ndarray  # (m, q)
    diverged: np.ndarray  # (m,) which have no finite estimate in the original data


class ModelBootstrap:
    """The result of `Model.bootstrap`, for q coefficients and B resamples.

    Attributes:
        result: the array layer's `Bootstrap`.

    >>> crab_model.bootstrap(key=0).table().round(1)
               estimate   se  lower  upper  n_failed  n_diverged
    Intercept     -12.4  2.6  -17.6   -7.5         0           0
    width           0.5  0.1    0.3    0.7         0           0
    """

    def __init__(self, state: State, result: Bootstrap) -> None:
        self._state = state
        self.result = result

    def __repr__(self) -> str:
        return f"<ModelBootstrap: {len(self.status)} {self.result.plan.kind} resamples>"

    @property
    def estimate(self) -> pd.Series:
        """`(q,)` The coefficients for the original data."""
        fit = self._state.fit
        return pd.Series(np.where(fit.aliased, np.nan, fit.coef), self._state.sample.names)

    @property
    def coef(self) -> pd.DataFrame:
        """`(B, q)` The replicates: infinite if they diverged, and NaN if aliased or failed."""
        return pd.DataFrame(self.result.coef, columns=self._state.sample.names)

    @property
    def status(self) -> np.ndarray:
        """`(B,)` Each resample's `Status`."""
        return self.result.status

    @property
    def se(self) -> pd.Series:
        """`(q,)` Standard deviations: NaN if a replicate failed, and infinite if one diverged."""
        return pd.Series(self.result.se, self._state.sample.names)

    @property
    def n_failed(self) -> pd.Series:
        """`(q,)` How many replicates are NaN."""
        return self.coef.isna().sum()

    def conf_int(
        self, level: float = 0.95, method: str | None = None, function: Function | None = None
    ) -> pd.DataFrame:
        """The columns lower and upper of `table`.

        >>> crab_model.bootstrap(key=0).conf_int(0.9, "percentile").shape
        (2, 2)
        """
        return self.table(level, method, function)[["lower", "upper"]]

    def table(
        self,
        level: float = 0.95,
        method: str | None = None,
        function: Function | None = None,
        exponentiate: bool = False,
    ) -> pd.DataFrame:
        """Columns estimate, se, lower, upper, n_failed and n_diverged, by `Bootstrap.conf_int`.

        The rows are the coefficients, or the values of `function`, which maps a Series of
        coefficients to a number, a Series, a dict or an array. `exponentiate` gives ratios.

        >>> half = lambda b: {"width at 50%": -b["Intercept"] / b["width"]}
        >>> crab_model.bootstrap(key=0).table(function=half)["estimate"].round(2).to_dict()
        {'width at 50%': 24.84}
        """
        result, fit = self.result, self._state.fit
        method = result.plan.checked_method(method)
        estimate, replicates, gradients, diverged = self._values(function)
        errors = (fit.se, result.replicate_se)
        if method == "studentized" and function is not None:
            raise ValueError('A function has no standard error in each resample. Use method="bca".')
        skew = result.plan.acceleration(np.nan_to_num(gradients)) if method == "bca" else None
        centre = np.where(diverged | (fit.status > Status.SEPARATED), np.nan, estimate)
        limits = _intervals.limits(method, level, centre, replicates, skew, errors)
        warn_of_limits(limits, estimate.notna().to_numpy(), estimate.index)
        counts = {
            "n_failed": np.isnan(replicates).sum(0),
            "n_diverged": np.isinf(replicates).sum(0),
        }
        if exponentiate:
            with np.errstate(over="ignore"):
                estimate, replicates, limits = np.exp(estimate), np.exp(replicates), np.exp(limits)
        columns = {"estimate": estimate, "se": _intervals.standard_deviation(replicates)}
        return pd.DataFrame(columns | {"lower": limits[:, 0], "upper": limits[:, 1]} | counts)

    def predict_conf_int(
        self,
        data: Any,
        level: float = 0.95,
        method: str | None = None,
        offset: Any = None,
        exposure: Any = None,
    ) -> pd.DataFrame:
        """`table` for the means at the m rows of `data`, which are read as by `Model.predict`.

        >>> resamples = crab_model.bootstrap(key=0)
        >>> resamples.predict_conf_int({"width": [26.5]})["estimate"].round(3).tolist()
        [0.695]
        """
        sample, fit = self._state.sample, self._state.fit
        rows = estimable_rows(sample, fit, data, offset, exposure)

        def means(coef: pd.Series) -> np.ndarray:
            eta = sample.predictor(rows.X, np.nan_to_num(coef.to_numpy()))
            return on_host(Link.inverse, fit.link, eta + rows.offset)

        return spread_out(self.table(level, method, means), rows)

    def _values(self, function: Function | None) -> _Values:
        estimate, fit, refits = self.estimate, self._state.fit, self.result.refits
        if function is None:
            return _Values(estimate, refits.coef, np.eye(len(estimate)), fit.diverged)

        first, point = function(estimate.copy()), fit.coef.astype(float)
        labels = pd.Series(first).index if isinstance(first, dict | pd.Series) else None

        def at(values: np.ndarray) -> np.ndarray:
            coef = pd.Series(np.where(fit.aliased, np.nan, values), estimate.index)
            with np.errstate(all="ignore"):
                return _in_order(function(coef), labels)

        centre = at(point)
        unit = np.where(fit.se > 0, fit.se, np.maximum(np.abs(point), 1e-8))
        # Small steps, since near an ill-conditioned fit the coefficients' effects largely cancel.
        steps = np.diag(1e-6 * unit)
        gradients = np.transpose([(at(point + h) - at(point - h)) / (2 * h.sum()) for h in steps])
        rounding = np.finfo(fit.coef.dtype).eps ** 0.5
        noise = rounding * (np.abs(np.nan_to_num(gradients)) @ unit)

        def changes(coef: np.ndarray, value: np.ndarray, directions: Any) -> np.ndarray:
            """(m,) Which values depend on where along these directions a fit has stopped."""
            moved = [at(coef + direction) for direction in directions if direction.any()]
            steady = [np.isclose(x, value, rounding, noise, equal_nan=True) for x in moved]
            return ~np.all([np.ones(len(value), bool), *steady], axis=0)

        def replicate(coef: np.ndarray, null: np.ndarray, rays: np.ndarray, status: int) -> Any:
            if status > Status.SEPARATED:
                return centre * np.nan
            value = at(coef)
            if not (null.any() or rays.any()):
                return value
            lost = changes(coef, value, [null / (np.abs(null / unit).max() or 1)])
            if rays.any():
                limit = _limit(at, coef, rays, centre)
                value = np.where(changes(coef, value, rays) | (limit == 0), limit, value)
            return np.where(lost, np.nan, value)

        each = map(replicate, refits.iterate, refits.null, refits.rays, refits.status, strict=True)
        diverged = changes(point, centre, fit.rays)
        return _Values(pd.Series(centre, labels), np.array(list(each)), gradients, diverged)

    def plot(
        self, function: Function | None = None, level: float = 0.95, method: str | None = None
    ) -> Any:
        """Draw a histogram of each row of `table`, up to 24, with its limits; return the figure.

        >>> len(crab_model.bootstrap(key=0).plot().axes)
        2
        """
        table, replicates = self.table(level, method, function), self._values(function).replicates
        count = min(len(table), _MOST_PANELS)
        columns = min(count, 4)
        rows = -(-count // columns)
        figure = pyplot().figure(figsize=(3.2 * columns, 2.6 * rows), layout="constrained")
        for j, (name, row) in enumerate(table.head(count).iterrows()):
            ax, finite = figure.add_subplot(rows, columns, j + 1), np.isfinite(replicates[:, j])
            ax.hist(replicates[finite, j], bins=40, alpha=0.6)
            for column, style in (("estimate", "-"), ("lower", "--"), ("upper", "--")):
                if np.isfinite(row[column]):
                    ax.axvline(row[column], color="C3", linestyle=style, linewidth=1)
            hidden = "" if finite.all() else f"{np.mean(~finite):.1%} infinite or failed"
            ax.set(title=literal(name), xlabel=hidden, yticks=[])
        return figure


def _in_order(value: Any, labels: pd.Index | None) -> np.ndarray:
    """(m,) What a function returned, in the order of the labels that it gave for the estimate."""
    if labels is not None and not (isinstance(value, pd.Series) and value.index.equals(labels)):
        named = dict(value.items())
        if named.keys() != set(labels):
            raise ValueError("`function` must give the same labels for every resample.")
        value = [named[label] for label in labels]
    return np.asarray(value, float).ravel()


def _limit(
    f: Callable[[np.ndarray], np.ndarray], coef: np.ndarray, rays: np.ndarray, centre: np.ndarray
) -> np.ndarray:
    """(m,) `f` infinitely far along the rays; NaN if it depends on which of them is taken."""
    nearer, further = (np.array([f(coef + far * ray) for ray in rays]) for far in (_FAR, _FAR**2))
    with np.errstate(all="ignore"):
        growing = np.abs(further) > 2 * np.abs(nearer) + 1e-300
        ends = np.where(growing, np.sign(further) * np.inf, further)
        agree = np.isclose(ends, ends[0], rtol=1e-3, atol=1e-3 * np.abs(centre)).all(axis=0)
    return np.where(agree, ends[0], np.nan)
