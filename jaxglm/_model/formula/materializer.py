"""A formulaic materializer that keeps factors as codes.

formulaic decides the columns, their names and their contrasts. It is shown one row per level of
each factor, and the rows of the data only index the result, so no dummy matrix is ever built.
"""

import itertools
import math
from collections import UserString
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from formulaic import FactorValues
from formulaic.materializers import PandasMaterializer

from jaxglm._inputs import MAX_COEFFICIENTS
from jaxglm._model.formula.levels import factorized, too_wide
from jaxglm._slots import Slots
from jaxglm._trouble import listing


class Materializer(PandasMaterializer):
    """`values` gives each factor's values on the n rows, from its text.

    `levels` maps each factor to its levels, and `contrasts` to their coding. They are filled in on
    the training data, for which there is a `check` of the levels, and enforced after that.
    """

    INTERFACE_EXPLICIT_OVERRIDES = False

    def __init__(
        self,
        values: Callable[[str], Any],
        n: int,
        levels: dict[str, pd.Index],
        contrasts: dict[tuple[str, bool], Any],
        check: Callable[[str, pd.Index], None] | None = None,
        slopes: Mapping[str, np.ndarray] = frozendict(),
    ) -> None:
        super().__init__(pd.DataFrame(index=pd.RangeIndex(n)))
        self.values, self.levels, self.contrasts = values, levels, contrasts
        self.check, self.slopes, self.new = check, slopes, check is None
        self._codes: dict[str, np.ndarray] = {}

    def _lookup(self, name: str) -> tuple[Any, set[Any]]:
        return self.values(name), set()

    def _evaluate(self, expr: str, metadata: Any, spec: Any) -> tuple[Any, set[Any]]:
        return self.values(expr), set()

    def _flatten_encoded_evaled_factor(self, name: str, values: Any) -> dict[str, Any]:
        if name in self.levels:
            # formulaic skips keys that start with two underscores, and with them such a level.
            columns = {
                UserString(key) if isinstance(key, str) else key: x for key, x in values.items()
            }
            values = FactorValues(columns, metadata=values.__formulaic_metadata__)
        return super()._flatten_encoded_evaled_factor(name, values)

    def _is_categorical(self, values: Any) -> bool:
        dtype = getattr(values, "dtype", None)
        return super()._is_categorical(values) or (dtype is not None and dtype.kind in "OSUT")

    def _encode_evaled_factor(
        self, factor: Any, spec: Any, drop_rows: Sequence[int], reduced_rank: bool = False
    ) -> dict[str, Any]:
        values, name = factor.values.__wrapped__, factor.expr
        categorical = factor.metadata.kind.value == "categorical"
        if self.new and categorical != (name in self.levels):
            if not categorical:
                raise ValueError(f"`{name}` was a factor in the fit, but is now numeric.")
            raise ValueError(f"`{name}` was numeric in the fit, but now holds text or categories.")
        if not categorical:
            if getattr(getattr(values, "dtype", None), "kind", "") in ("M", "m"):
                raise ValueError(f"`{name}` holds dates or times. Convert it to a number of days.")
            columns = super()._encode_evaled_factor(factor, spec, drop_rows, reduced_rank)
            if name in self.slopes:  # a spline may have lost its first column to the intercept
                slopes = self.slopes[name].reshape(self.nrows, -1).T[-len(columns) :]
                columns = dict(zip(columns, slopes, strict=True))
            return dict.fromkeys(columns, Slots.of_numbers(map(self._checked, columns.items())))
        if name not in self._codes:
            self._codes[name] = self._code(name, pd.Series(values))
        if not self.new or (name, reduced_rank) not in self.contrasts:
            self.contrasts[name, reduced_rank] = self._contrasts(factor, spec, reduced_rank)
        names, contrasts = self.contrasts[name, reduced_rank]
        return dict.fromkeys(names, Slots.of_codes(self._codes[name], contrasts)) if names else {}

    def _contrasts(self, factor: Any, spec: Any, reduced_rank: bool) -> tuple[list[str], Any]:
        """The names of a factor's columns, and their values at each level."""
        levels = self.levels[factor.expr]
        once_each = FactorValues(
            pd.Series(pd.Categorical(levels, levels)), metadata=factor.metadata
        )
        columns = super()._encode_evaled_factor(
            factor.replace(values=once_each), spec.update(output="sparse"), [], reduced_rank
        )
        if not columns:
            return [], None
        return list(columns), scipy.sparse.hstack(list(columns.values()), "csc", float).tocoo()

    def _checked(self, column: tuple[str, Any]) -> np.ndarray:
        values = np.asarray(column[1], float)
        if values.shape != (self.nrows,):
            raise ValueError(f"`{column[0]}` must give one value per row, not {values.shape}.")
        return values

    def _code(self, name: str, values: pd.Series) -> np.ndarray:
        codes, found = factorized(values)
        if (codes < 0).any():
            raise ValueError(f"`{name}` gives no level for {np.sum(codes < 0)} rows of the data.")
        if self.check is not None:
            self.check(name, found)
            self.levels[name] = found
            return codes
        positions = self.levels[name].get_indexer(found)
        if (positions < 0).any():
            raise ValueError(
                f"`{name}` has levels that the fit has not seen: "
                f"{listing([repr(level) for level in found[positions < 0]])}. "
                f"It knows {listing([repr(level) for level in self.levels[name]])}."
            )
        return positions[codes]

    def _get_columns_for_term(
        self, factors: list[dict[str, Any]], spec: Any, scale: float = 1
    ) -> dict[str, Any]:
        if not all(factors):
            return {}
        if (width := math.prod(map(len, factors))) > MAX_COEFFICIENTS:
            term = ":".join(next(iter(columns)).split("[")[0] for columns in factors)
            raise too_wide(term, width)
        names = [":".join(reversed(names)) for names in itertools.product(*reversed(factors))]
        return dict.fromkeys(names, Slots.product([next(iter(f.values())) for f in factors], scale))

    def _encode_constant(
        self, value: Any, metadata: Any, encoder_state: Any, spec: Any, drop_rows: Any
    ) -> Any:
        return value

    def _combine_columns(self, cols: Sequence[tuple[str, Any]], spec: Any, drop_rows: Any) -> Any:
        blocks = {id(block): block for _, block in cols if isinstance(block, Slots)}
        return Slots.joined(list(blocks.values()), self.nrows)
