"""The levels of a factor, and the signs that a column was not meant to be one."""

import datetime
import numbers
import re
import unicodedata
from collections import Counter, defaultdict

import numpy as np
import pandas as pd

from jaxglm._inputs import MAX_COEFFICIENTS
from jaxglm._trouble import listing

_DECIMAL = re.compile(r"\s*[-+$€£]?[\d,. ]*\d([eE][-+]?\d+)?\s*%?\s*")
# What people and programs write for a missing number, besides a sign such as ? or -.
_MISSING = re.compile(r"[\W_]*(n[./ ]?[ad]|nan|null|none|nil|missing|unknown|)[\W_]*|#.*", re.I)
_FEW_LEVELS = 10  # up to which numbers as text may well be a factor's labels


def factorized(values: pd.Series) -> tuple[np.ndarray, pd.Index]:
    """Codes, which are -1 where a value is missing, and the levels that occur, in order."""
    if isinstance(values.dtype, pd.CategoricalDtype):  # several times faster than `factorize`
        codes, levels = values.array.codes, values.array.categories
        occurs = np.zeros(len(levels) + 1, bool)
        occurs[codes] = True
        if not occurs[:-1].all():
            codes, levels = np.append(np.cumsum(occurs[:-1]) - 1, -1)[codes], levels[occurs[:-1]]
    else:
        codes, levels = pd.factorize(values, sort=True)
    return codes, pd.Index(list(levels), tupleize_cols=False)


def too_wide(term: str, width: int) -> ValueError:
    return ValueError(
        f"The model is too large: with the term `{term}` it has {width:,} columns, and the limit "
        f"is {MAX_COEFFICIENTS:,}. Merge rare levels, or drop the term."
    )


def check_levels(name: str, levels: pd.Index, n: int, declared: bool) -> None:
    """Catch dates, identifiers and numbers that were read as text, before they become a factor."""
    if not declared:
        _check_not_numbers(name, levels)
    most = max(50, 0.9 * n)
    if len(levels) > (most if declared else max(15, 0.5 * n)):
        raise ValueError(
            f"`{name}` has {len(levels):,} levels in {n:,} rows, nearly one level per row. If it "
            "holds numbers, convert it with pandas.to_numeric; if it names rows, leave it out."
            + f" If it is a factor all the same, write C({name})."
            * (len(levels) <= most)
        )
    if len(levels) > MAX_COEFFICIENTS:
        raise too_wide(name, len(levels))
    for text, count in Counter(map(str, levels)).items():
        if count > 1:  # their columns would have one name, and all but one would be lost
            raise ValueError(
                f"`{name}` holds {text} both as text and as a number. Give the column one type, "
                "as with astype(str)."
            )


def _check_not_numbers(name: str, levels: pd.Index) -> None:
    as_factor = f"or write C({name}) to use it as a factor."
    if any(isinstance(x, datetime.date | datetime.time | datetime.timedelta) for x in levels):
        raise ValueError(
            f"`{name}` holds dates or times. Convert it to a number of days, {as_factor}"
        )
    text = [x for x in levels if isinstance(x, str)]
    written = [x for x in text if _DECIMAL.fullmatch(x)]
    words = [x for x in text if not _DECIMAL.fullmatch(x)]
    values = [*written, *(x for x in levels if isinstance(x, numbers.Number))]
    fractional = any("." in str(x) or "," in str(x) for x in values)
    mostly = len(values) > max(_FEW_LEVELS, 0.8 * len(levels))
    markers = all(map(_MISSING.fullmatch, words))
    if (
        words
        and len(values) > 1
        and (markers or mostly or (fractional and len(words) == 1 < len(values) - 1))
    ):
        raise ValueError(
            f"`{name}` holds numbers, and also {listing(list(map(repr, words)))}. If that means "
            f'missing, convert it with pandas.to_numeric(errors="coerce"), {as_factor}'
        )
    if written and mostly and fractional:
        raise ValueError(
            f"`{name}` holds numbers as text, such as {written[0]!r}. Convert it with "
            f"pandas.to_numeric, {as_factor}"
        )


def folded(level: object) -> str:
    """Without the differences of case, spacing and encoding that typing leaves."""
    return " ".join(unicodedata.normalize("NFKC", str(level)).casefold().split())


def lookalikes(name: str, levels: pd.Index) -> list[str]:
    """A note on levels that may be one. They may also differ, as genotypes AA and Aa do."""
    groups = defaultdict(list)
    for level in levels:
        groups[folded(level)].append(repr(level))
    if not (alike := [" and ".join(group) for group in groups.values() if len(group) > 1]):
        return []
    return [
        f"`{name}` has levels that differ only in case or spacing, and each gets its own "
        f"coefficient: {listing(alike)}. Merge them, as with .str.strip().str.lower(), or list "
        "them in C(..., levels=[...]) if they do differ."
    ]
