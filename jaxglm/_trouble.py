"""Saying what went wrong with a fit, where, and what to do about it."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxglm._result import Fit
from jaxglm._status import Status

_LISTED = 5

_ADVICE = frozendict(
    {
        Status.INVALID_INPUT: (
            "The data are invalid (missing, infinite, a negative weight, outside the family's "
            "support, or no rows), so the results are NaN. {invalid}"
        ),
        Status.SEPARATED: (
            "Separation: no finite estimate exists for {diverged}, as happens when a group has no "
            "events or the predictors split the outcomes. Those values show only a direction, and "
            "their standard errors are NaN; the deviance and the other coefficients hold. Use a "
            "likelihood-ratio test, merge the sparse levels, or for binomial and Poisson data get "
            "finite estimates with penalty=jaxglm.Firth()."
        ),
        Status.BOUNDARY: (
            "The optimum is on the boundary of the valid means, so standard errors and p-values "
            "are NaN. Use a likelihood-ratio test. {other_link}"
        ),
        Status.NOT_CONVERGED: (
            "The solver did not converge, so the coefficients are its last iterate and standard "
            "errors are NaN. {remedy}"
        ),
    }
)
_RISK_RATIOS = (
    "Under the log link some fitted probability has reached 1. For risk ratios with standard "
    'errors, fit the family "poisson" to the same outcomes, and call robust() on the model.'
)
_ALIASED = (
    "Aliased, as a linear combination of earlier columns on the rows used: {aliased}. Such columns "
    "are left out, with NaN standard errors; remove them, or add data that tell them apart."
)


def listing(labels: Sequence[Any]) -> str:
    more = f" and {len(labels) - _LISTED} more" if len(labels) > _LISTED else ""
    return ", ".join(map(str, labels[:_LISTED])) + more


def coefficient_names(fit: Fit) -> list[str]:
    p = fit.coef.shape[-1] - fit.intercept
    return ["the intercept"] * fit.intercept + [f"column {j} of X" for j in range(p)]


def describe(
    fit: Fit, names: Sequence[str] | None = None, responses: Sequence[Any] | None = None
) -> list[str]:
    """A paragraph for each kind of trouble in a concrete fit or batch."""
    status, aliased, diverged = map(np.asarray, (fit.status, fit.aliased, fit.diverged))
    if not (status.any() or aliased.any()):
        return []
    q = aliased.shape[-1]
    names = names or coefficient_names(fit)

    def columns(mask: np.ndarray) -> str:
        return listing(list(itertools.compress(names, np.ravel(mask.reshape(-1, q).any(0)))))

    details = {"diverged": columns(diverged), "aliased": columns(aliased)}
    details["invalid"] = (
        "Give missing values zero weight, or fit one of these alone to see the row at fault."
    )
    return _paragraphs(status, aliased.any(axis=-1), details, fit, "response", responses)


def describe_candidates(status: Any, aliased: Any, null: Fit) -> list[str]:
    """The same for the fits of a screen, leaving out what they inherit from the null fit."""
    status = np.where(np.asarray(status) == int(null.status), 0, status)
    details = {"diverged": "some coefficients", "aliased": "the candidate"}
    details["invalid"] = "Impute missing values first. In int8, -127 is a missing genotype."
    return _paragraphs(status, np.asarray(aliased), details, null, "candidate", None)


def _paragraphs(
    status: np.ndarray, aliased: Any, details: dict[str, str], fit: Fit, unit: str, labels: Any
) -> list[str]:
    remedy = "Try another link or start, or if n_iter has reached max_iter, raise that."
    if fit.coef.dtype == np.float32:
        remedy = f"float32 may be too coarse for these data: centre X, or use float64. {remedy}"
    other_link = "The logit link for probabilities, or the log link otherwise, has no boundary."
    if fit.link.name == "log":  # which has a boundary only where the mean is a probability
        other_link = _RISK_RATIOS
    kinds = [(status == code, advice) for code, advice in _ADVICE.items()]
    paragraphs = []
    for affected, advice in [*kinds, (aliased, _ALIASED)]:
        if affected.any():
            where = ""
            if status.ndim:
                at = np.flatnonzero(affected).tolist()
                which = listing(at if labels is None else [labels[i] for i in at])
                plural = "s" * (len(at) > 1)
                where = f"{len(at)} of {status.size} fits ({unit}{plural} {which}). "
            paragraphs.append(
                where + advice.format(**details, remedy=remedy, other_link=other_link)
            )
    return paragraphs
