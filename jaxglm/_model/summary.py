"""A fitted model on one screen, as text or as HTML."""

import html
import math
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxglm._model.covariance import Covariance
from jaxglm._model.state import State, is_shrunk
from jaxglm._penalties import ElasticNet
from jaxglm._status import Status

_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))
_LEGEND = "Significance: *** 0.001, ** 0.01, * 0.05, . 0.1"


@dataclass(frozen=True, repr=False)
class Summary:
    """What `Model.summary` returns. It prints as text, and a notebook shows it as a table."""

    heading: list[tuple[str, str]]
    cells: list[list[str]]  # the first row names the columns, and the first column the rows
    footing: list[tuple[str, str]]
    trouble: list[str]

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.cells, strict=True)]
        table = [
            "  ".join(
                [
                    row[0].ljust(widths[0]),
                    *map(str.rjust, row[1:-1], widths[1:-1], strict=True),
                    row[-1],
                ]
            ).rstrip()
            for row in self.cells
        ]
        indent = 2 + max(len(label) for label, _ in self.heading + self.footing)
        heading, footing = (
            [f"{label}:".ljust(indent) + value for label, value in facts]
            for facts in (self.heading, self.footing)
        )
        legend = [_LEGEND] * any(row[-1] for row in self.cells)
        warnings = [textwrap.wrap(f"Warning: {text}", 88) for text in self.trouble]
        return "\n\n".join(map("\n".join, [heading, table + legend, footing, *warnings]))

    def __contains__(self, text: str) -> bool:
        return text in repr(self)

    def _repr_html_(self) -> str:
        def cell(tag: str, text: str, align: str) -> str:
            # These keep MathJax 2 and 3 from reading text between dollar signs as mathematics.
            attributes = f'class="tex2jax_ignore mathjax_ignore" style="text-align:{align}"'
            return f"<{tag} {attributes}>{html.escape(text)}</{tag}>"

        def table(rows: list[list[str]], align: str, header: bool = False) -> str:
            lines = [
                cell("th", row[0], "left")
                + "".join(cell("th" if header and not i else "td", x, align) for x in row[1:])
                for i, row in enumerate(rows)
            ]
            return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"

        return "".join(
            [
                table(list(map(list, self.heading)), "left"),
                table(self.cells, "right", header=True),
                table(list(map(list, self.footing)), "left"),
                *(cell("p", f"Warning: {text}", "left") for text in self.trouble),
            ]
        )


def _aligned(values: np.ndarray) -> list[str]:
    """With as many decimals as give the smallest four digits, unless that would be too wide."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    decimals = max(0, 3 - math.floor(math.log10(sizes.min()))) if len(sizes) else 1
    wide = len(sizes) and (decimals > 7 or sizes.max() * 10.0**decimals > 1e10)
    return ["" if np.isnan(x) else f"{x:.3e}" if wide else f"{x:.{decimals}f}" for x in values]


def _pvalue(p: float) -> str:
    return "" if np.isnan(p) else "<2e-16" if p < 2e-16 else f"{p:.1e}" if p < 1e-4 else f"{p:.4f}"


def _named(penalty: Any) -> str:
    if not isinstance(penalty, ElasticNet):
        return type(penalty).__name__
    notes = ", standardized" * penalty.standardize + ", with factors" * (penalty.factor is not None)
    return f"ElasticNet, alpha {penalty.alpha:g}, l1_ratio {penalty.l1_ratio:g}{notes}"


def summarize(
    state: State, table: pd.DataFrame, robust: Covariance | None, trouble: list[str]
) -> Summary:
    sample, fit, family = state.sample, state.fit, state.likelihood.family
    power = f"({float(vars(family)['power']):g})" if family.name == "tweedie" else ""
    exponent = f"({float(vars(fit.link)['exponent']):g})" if fit.link.name == "power" else ""
    heading = [
        ("Formula", sample.formula.text) if sample.formula else ("Response", sample.response)
    ]
    heading.append(("Family", f"{family.name}{power}, {fit.link.name}{exponent} link"))
    if (penalty := state.options["penalty"]) is not None:
        heading.append(("Penalty", _named(penalty)))
    if sample.success is not None and family.takes_trials:
        heading.append(("Success", f"{sample.response} = {sample.success}"))
    heading += [
        (
            name.replace("freq_", "frequency ").capitalize(),
            given if isinstance(given, str) else "given",
        )
        for name, given in sample.sources.items()
        if given is not None
    ]
    n_absent = len(sample.used) - sample.used.sum() - sample.n_missing
    lost = [(sample.n_missing, "dropped for missing values"), (n_absent, "with zero weight")]
    notes = ", ".join(f"{count:,} row{'s' * int(count > 1)} {why}" for count, why in lost if count)
    heading.append(("Observations", f"{state.nobs:,.10g}" + (f" ({notes})" if notes else "")))
    if robust is not None and robust.sandwich is not None:
        heading.append(("Standard errors", f"robust ({robust.sandwich.label})"))

    test = "t" if math.isfinite(state.df_test if robust is None else robust.df) else "z"
    stars = [next((mark for cut, mark in _STARS if p < cut), "") for p in table["pvalue"]]
    marks = np.where(fit.aliased, "aliased", np.where(fit.diverged, "diverged", stars))
    both = _aligned(np.append(table["estimate"], table["se"]))
    columns = [
        ["", *sample.names],
        ["Estimate", *both[: len(table)]],
        ["Std. Error", *both[len(table) :]],
        [
            f"{test} value",
            *(
                "" if np.isnan(x) else f"{x:.3f}" if abs(x) < 1e6 else f"{x:.2e}"
                for x in table["statistic"]
            ),
        ],
        [f"Pr(>|{test}|)", *map(_pvalue, table["pvalue"])],
        ["", *map(str, marks)],
    ]
    if is_shrunk(state) or fit.root is None:
        del columns[2:-1]

    def on(deviance: float, df: float) -> str:
        degrees = f" on {round(df, 2):,.10g} degrees of freedom"
        return f"{deviance:.5g}" + degrees * (not math.isnan(df))

    footing = [
        ("Null deviance", on(state.null_deviance, state.nobs - sample.intercept)),
        ("Residual deviance", on(fit.deviance, fit.df_resid)),
        ("Dispersion", f"{fit.dispersion:.5g} (Pearson)" if family.has_dispersion else "1 (fixed)"),
    ]
    if fit.theta is not None:
        method = "Cox-Reid" if math.isfinite(state.df_test) else "maximum likelihood"
        how = "given" if state.theta_se is None else method
        if state.theta_se is not None and not math.isnan(state.theta_se):
            how += f", standard error {state.theta_se:.4g}"
        footing.append(("Theta", f"{fit.theta:.5g} ({'Poisson' if np.isinf(fit.theta) else how})"))
    if not math.isnan(state.loglik):
        footing.append(("Log-likelihood", f"{state.loglik:.2f}"))
        footing.append(("AIC", f"{state.criterion(2):.2f}"))
    if math.isnan(fit.df_resid):  # as under a ridge too wide to factor
        footing = [fact for fact in footing if not fact[1].startswith("nan")]
    status = Status(fit.status).name.lower().replace("_", " ")
    footing.append(("Status", f"{status}, after {fit.n_iter} iterations"))
    return Summary(
        heading, list(map(list, zip(*columns, strict=True))), footing, state.trouble + trouble
    )
