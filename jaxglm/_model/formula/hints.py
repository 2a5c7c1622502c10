"""Advice for a formula that has failed, above all for one that was written for R.

These patterns only choose the wording of an error. They never decide what a formula means.
"""

import re

_QUOTED = r"""`[^`]*`|'[^']*'|"[^"]*\""""

_HINTS = frozendict(
    {
        r"\b(as\.)?(factor|ordered|character)\(": "For a factor, write C(g).",
        r"\bas\.(numeric|integer)\(": "To convert a column, write I(x.astype(float)).",
        r"\brelevel\(": "For another reference level, write C(g, contr.treatment('b')).",
        r"\b(ns|s|rcs)\(": "For a natural spline, write cr(x, df=4, constraints='center').",
        r"::": "Leave out the name of the package.",
        r"\$": "Name the columns alone, without the table.",
        r"\([^()]*[^()|]\|[^()|]*\)": "Random effects are not fitted. Try C(g) or cluster errors.",
        r"%in%": "To test for membership, write I(g.isin(['a', 'b'])).",
        r"&&|\|\||!(?!=)|\b(and|or|not)\b": "Write logic as I(x > 1 & ~(z < 2)), with | for or.",
        r"\bcut\(": "For bins, write C(np.digitize(x, [10, 20])).",
        r"\binteraction\(": "For an interaction, write a:b.",
        r"\b(mean|sd)\(": "To standardize, write center(x) or scale(x).",
        r"\b(min|max)\(": "For a cap or a floor, write pmin(x, 10) or pmax(x, 0).",
        r"^[^~(]*[<>=/][^~]*~": "Put a computed response in I(), as in I(y > 0).",
    }
)


def hint(text: str) -> str:
    """Advice to append to an error about this formula."""
    plain = re.sub(_QUOTED, "_", text)
    return next((f" {advice}" for habit, advice in _HINTS.items() if re.search(habit, plain)), "")
