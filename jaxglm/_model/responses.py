"""Many responses on one sample, fitted and revisited in blocks so that memory stays bounded."""

import copy
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxglm._data import Data
from jaxglm._fit import run
from jaxglm._likelihood import Likelihood
from jaxglm._model.columns import Columns
from jaxglm._model.intake import check_exposure_link, check_rules
from jaxglm._model.sample import Sample
from jaxglm._model.state import State, job_of
from jaxglm._result import Fit
from jaxglm._status import FitWarning, Status
from jaxglm._trouble import describe
lazy from jaxglm._progress import progress

_FIT_ENTRIES = 2**23  # rows times responses; the engine divides these further
_ROW_ENTRIES = 2**21  # for inference, which holds a dozen arrays of this size
_PARAMETERS = ("theta", "power", "exponent", "alpha", "l1_ratio")


def is_matrix(value: Any) -> bool:
    """Whether a per-row argument has a column for each response."""
    return isinstance(value, Mapping) or len(getattr(value, "shape", None) or np.shape(value)) == 2


def matching(argument: str, values: Any, table: Any, responses: Columns) -> Columns:
    """A per-row argument with a column for each response."""
    columns = Columns(argument, values, table)
    _check_responses(argument, len(columns), columns.names if columns.labelled else None, responses)
    return columns


def _check_responses(argument: str, count: int, labels: Any, responses: Columns) -> None:
    if count != len(responses):
        raise ValueError(f"`{argument}` is for {count} responses, but there are {len(responses)}.")
    if labels is not None and responses.labelled and not labels.equals(responses.names):
        raise ValueError(f"`{argument}` names other responses, or has them in another order.")


def own_offset(arguments: Mapping[str, np.ndarray]) -> Any:
    """The sum of what `arguments` has of an offset and a log exposure."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return arguments.get("offset", 0) + np.log(arguments.get("exposure", 1))


@dataclass(frozen=True)
class Responses:
    """What a batch is fitted to. `columns` has y, and any arguments that differ by response."""

    sample: Sample
    columns: dict[str, Columns]
    likelihood: Likelihood
    options: dict[str, Any]

    @staticmethod
    def of(
        sample: Sample,
        y: Any,
        matrices: Mapping[str, Any],
        likelihood: Likelihood,
        options: dict[str, Any],
    ) -> Responses:
        y = Columns("responses", y, sample.table)
        columns = {name: matching(name, x, sample.table, y) for name, x in matrices.items()}
        if "exposure" in columns:
            check_exposure_link(likelihood)
        sources = {**sample.sources, **dict.fromkeys(columns, True)}
        sample = dataclasses.replace(sample, sources=sources)
        return Responses(sample, {"y": y} | columns, likelihood, options)

    @property
    def names(self) -> pd.Index:
        return self.columns["y"].names

    def gather(self, f: Callable[[slice], Any], size: int, budget: int = _ROW_ENTRIES) -> Any:
        """Join the trees of arrays that `f` gives for blocks of responses, of `size` entries each.

        The blocks are of nearly one length, so that they share their compiled programs.
        """
        count = len(self.names)
        n_blocks = -(-count // max(1, budget // max(1, size)))
        if n_blocks == 1:
            return f(slice(0, count))
        whole = None
        with progress(total=count, unit=" responses") as bar:
            for start, stop in itertools.pairwise(np.arange(n_blocks + 1) * count // n_blocks):
                part = f(slice(int(start), int(stop)))
                if whole is None:
                    whole = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), part)
                for array, values in zip(*map(jax.tree.leaves, (whole, part)), strict=True):
                    array[start:stop] = values
                bar.update(stop - start)
        return whole

    def read(self, at: slice) -> tuple[Data, np.ndarray, np.ndarray]:
        """Some responses' data, with zero weight where missing; where that is; and checksums."""
        used, shared = self.sample.used, self.sample.data
        rows = slice(None) if used.all() else used
        own = {name: columns.read(at)[rows].T for name, columns in self.columns.items()}
        missing = np.logical_or.reduce([np.isnan(values) for values in own.values()])
        if incomplete := missing.any():
            # One kind of NaN, for the checksums. A missing response keeps its offset, to predict.
            gaps = {name: np.isnan(values) for name, values in own.items()} | {"y": missing}
            own = {name: np.where(gaps[name], np.nan, values) for name, values in own.items()}
        checksums = np.column_stack([_checksum(own[name]) for name in sorted(own)])
        data = shared._replace(**{name: x for name, x in own.items() if name != "exposure"})
        if own.keys() & {"offset", "exposure"}:
            data = data._replace(offset=own_offset(own) + self.sample.offset)
        if incomplete:
            # A response with no rows keeps its NaN, and so is invalid without stopping the others.
            absent = missing & ~missing.all(axis=1, keepdims=True)
            data = data._replace(
                weights=np.where(absent, 0, 1.0 if data.weights is None else data.weights),
                freq_weights=_zero_where(absent, data.freq_weights),
                trials=_zero_where(absent, data.trials),
            )
        return data, missing, checksums

    def method(self, at: slice | int) -> tuple[Likelihood, dict[str, Any]]:
        """The likelihood and the options, with the parameters of some responses only."""

        def cut(record: Any) -> Any:
            changes = {}
            for name in _PARAMETERS:
                value: Any = getattr(record, name, None)
                if np.ndim(value) == 1:
                    labels = value.index if isinstance(value, pd.Series) else None
                    _check_responses(name, len(value), labels, self.columns["y"])
                    changes[name] = np.asarray(value)[at]
            return record._replace(**changes) if changes else record

        likelihood = Likelihood(cut(self.likelihood.family), cut(self.likelihood.link))
        return likelihood, self.options | {"penalty": cut(self.options["penalty"])}


def _zero_where(mask: np.ndarray, values: Any) -> Any:
    return np.where(mask, 0, values) if np.ndim(values) == 2 else values


def _checksum(values: np.ndarray) -> np.ndarray:
    """Of each row. Integer sums do not depend on their order, and so not on the memory layout."""
    multipliers = np.random.default_rng(0).integers(2**64, size=values.shape[1], dtype=np.uint64)
    # With the bytes reversed, since a product loses high bits, and signs and counts have no others.
    return np.einsum("kn,n->k", values.view(np.dtype(np.uint64).newbyteorder()), multipliers | 1)


@dataclass(frozen=True)
class BatchState:
    """Responses with their fits. A block of them is a `State` whose arrays have a leading axis."""

    responses: Responses
    fit: Fit
    checksums: np.ndarray
    null: np.ndarray  # (k, q) a direction that each response's own missing rows leave undetermined

    @staticmethod
    def of(responses: Responses, start: Any) -> BatchState:
        sample, (n, q) = responses.sample, responses.sample.shape
        if np.ndim(start) == 2:
            _check_responses("start", len(start), None, responses.columns["y"])

        def fit_block(at: slice) -> tuple[Fit, np.ndarray, np.ndarray]:
            (data, _, checksums), (likelihood, options) = responses.read(at), responses.method(at)
            first = np.asarray(start)[at] if np.ndim(start) == 2 else start
            fit = run(job_of(sample, likelihood, data=data, start=first, **options))
            null, present = np.zeros(fit.coef.shape), data.present
            if present.ndim == 2 and (lost := fit.aliased.any(axis=1) & ~present.all(axis=1)).any():
                null[lost] = sample.null_direction(
                    fit.aliased[lost] & ~sample.aliased, present[lost]
                )
            return fit, checksums, null

        state = BatchState(responses, *responses.gather(fit_block, max(n, q * q), _FIT_ENTRIES))
        if trouble := sample.notes + describe(state.fit, sample.names, list(responses.names)):
            warnings.warn("\n".join(trouble), FitWarning, stacklevel=3)
        return state

    @property
    def likelihood(self) -> Likelihood:
        return self.responses.likelihood

    @property
    def options(self) -> dict[str, Any]:
        return self.responses.options

    def fits(self, at: slice | int) -> Fit:
        return jax.tree.map(lambda x: x[at], self.fit)

    def read(self, at: slice) -> tuple[Data, np.ndarray]:
        """As `Responses.read`. The caller's arrays were not copied, and so may have changed."""
        data, missing, checksums = self.responses.read(at)
        if (changed := (checksums != self.checksums[at]).any(axis=1)).any():
            name = self.responses.names[at][changed.argmax()]
            raise ValueError(f"The data of response {name} have changed since the fit. Fit again.")
        return data, missing

    def block(self, at: slice) -> State:
        sample = dataclasses.replace(self.responses.sample, data=self.read(at)[0])
        return State(sample, *self.responses.method(at), self.fits(at))

    def over_blocks(self, f: Callable[[State], Any], width: int = 1) -> Any:
        """`f` of every block, joined. It may hold arrays of `width` entries for each row."""
        n, q = self.responses.sample.shape
        return self.responses.gather(lambda at: f(self.block(at)), max(n * width, q * q))

    def single(self, j: int) -> State:
        """One response, on the rows that it has."""
        sample, name = self.responses.sample, str(self.responses.names[j])
        data, missing = self.read(slice(j, j + 1))
        data = Data(*(np.array(x[0]) if np.ndim(x) == 2 else x for x in data))
        formula: Any = copy.copy(sample.formula)
        formula.text = f"{name} ~ {formula.text.strip().removeprefix('~').strip()}"
        sample = dataclasses.replace(sample, data=data, response=name, formula=formula)
        sample = sample.subset(data.present & ~missing[0], int(missing.sum()))
        if not sample.used.any():
            raise ValueError(f"The response `{name}` has no rows to fit.")
        likelihood, options = self.responses.method(j)
        check_rules(sample.data, likelihood, sample.labels, name)
        fit = self.fits(j)
        return State(sample, likelihood, options, fit._replace(status=Status(int(fit.status))))
