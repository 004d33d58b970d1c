"""Finds a row of totals, which would pass for a sample where its label is not read as a number."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SUM = "(?:grand |sub-?)?(?:total[es]?|sum|summe|gesamt|somme|suma|totaal|итого|合計|合计)"
TOTAL = re.compile(rf"\b{_SUM}\b", re.IGNORECASE)
_HINT = re.compile(rf"\b(?:{_SUM}|average|mean|all|overall)\b", re.IGNORECASE)
_LABEL = re.compile(rf"(?:{_SUM}|average|mean)(?: ?[:(\[=*].*| [-–] .*)?", re.IGNORECASE)


def find_total(
    x: NDArray[Any], marked: list[int], labels: list[str], cells: list[str]
) -> int | None:
    """`marked` are the rows that mention a total. The last row has `cells`, of which `labels` are
    unread and new. A word may be a name, as in "Total Recall", so the numbers must bear it out.
    """

    def agree(row: int, others: NDArray[Any], divisor: int = 1) -> Any:
        sums = np.sum(others, 0, np.float64, where=others == others) / divisor
        return np.isclose(x[row], sums, 1e-4, 0)[np.abs(x[row]) > 0] & (len(others) > 1)

    if (last := len(x) - 1) and any(map(_LABEL.fullmatch, labels)):
        return last
    if x.dtype == object or last < 2:
        return None
    # A total covers the rows since the one before it, or those up to the next.
    totals = []
    for before, row, after in zip([-1, *marked], marked, [*marked[1:], last + 1], strict=False):
        sides = agree(row, x[before + 1 : row]), agree(row, x[row + 1 : after])
        totals += [row] * any(side.size and side.all() for side in sides)
    if 2 * len(totals) >= len(marked) > 0:  # among many mentions, a few add up by chance
        return totals[0]
    sums, means = agree(last, x[:last]), agree(last, x[:last], last)
    if any(map(_HINT.search, labels)) or any(map(_LABEL.fullmatch, cells)):
        return last if 2 * (sums | means).sum() > sums.size else None
    return last if labels and last > 2 and sums.size > 1 and sums.all() else None
