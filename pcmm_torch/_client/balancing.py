"""Balancing: a factor moves from each column of a layer's weights to the input that it multiplies.

Where features come in different units, a large feature meets a small weight, and with one scale for
a sample and one for a row of weights, both round to nothing. SmoothQuant (Xiao et al., 2023) moves
such factors by samples of the input. Here they come from the weights alone.
"""

import math
from typing import Literal

import numpy as np

from .._io.plain import Floats
from .._plan.geometry import Array, Geometry, LinearGeometry
from .._plan.quantize import group_count

Balance = bool | Literal["auto"]

# Columns differ widely if some are this many times smaller than the largest. In a trained network a
# few columns of a thirtieth are usual, and do no harm. The features of a table are few and often
# far from zero, so less is enough there, given three outputs to tell a small column from luck.
_ANY_ONE = 200
_IN_MOST_ROWS = 1000
_MANY = 16
_IN_A_TABLE = 4
_TABLE_FEATURES = 100
_SURPRISE = 2.5  # the least -ln of a bound on the chance of such columns among normal weights

_SWEEPS = 3
_LEAST_FACTOR = 4.0**-100


def check_balance(balance: Balance) -> Balance:
    if not isinstance(balance, bool) and not (isinstance(balance, str) and balance == "auto"):
        raise ValueError(f'balance must be "auto", True or False, not {balance!r}.')
    return balance


def balance_for(geometry: Geometry, weight: Array, balance: Balance) -> Floats | None:
    """Each input feature's factor, or None for a layer that is to have none.

    The client holds the factors, so each is only a power of 4. A feature with no weights has 0.
    """
    if not check_balance(balance):
        return None
    groups, rows = group_count(geometry), np.abs(geometry.by_output(weight))
    sizes = rows.reshape(groups, len(rows) // groups, -1, geometry.taps)
    sizes = sizes[..., 0] if geometry.taps == 1 else sizes.max(-1)  # (groups, outputs, inputs)
    if not 0 < sizes.max() < math.inf:
        return None
    with np.errstate(all="ignore"):
        if balance == "auto" and not _differ_widely(geometry, sizes):
            return None
        return _factors(sizes.astype(np.float64))


def _over(sizes: Array, divisors: Array) -> Array:
    return np.asarray(sizes / np.where(divisors > 0, divisors, 1))


def _mean(sizes: Array, axis: int) -> Array:
    """Of those that are not zero, so that pruning does not count."""
    return _over(sizes.sum(axis, keepdims=True), np.count_nonzero(sizes, axis, keepdims=True))


def _differ_widely(geometry: Geometry, sizes: Array) -> bool:
    """Whether the columns are more uneven than is harmless, and than chance would make them."""
    peaks = sizes.max(2, keepdims=True).astype(np.float64)
    by_group = peaks.max((1, 2))
    if by_group.max() > _ANY_ONE * by_group[by_group > 0].min():
        return True
    if sizes.shape[1] > 2:  # an output that needs only the largest feature would spoil a mean
        some = slice(None, None, sizes.shape[1] // 32 + 1)
        medians = np.median(_over(sizes[:, some], peaks[:, some]), 1)
        if ((medians > 0) & (medians * _IN_MOST_ROWS < medians.max(1, keepdims=True))).any():
            return True
    counts = np.count_nonzero(sizes, 1)
    columns = _over(np.einsum("go,goi->gi", _over(np.ones(1), peaks[..., 0]), sizes), counts)
    columns, counts = _over(columns, columns.max(1, keepdims=True)).ravel(), counts.ravel()
    is_table = isinstance(geometry, LinearGeometry) and len(columns) <= _TABLE_FEATURES
    if is_table and set(counts) == {0, counts.max()}:  # whole features were dropped, as by a lasso
        return True
    columns, counts = columns[counts > 0], counts[counts > 0]
    # Column i of the sorted ones is compared with the binomial law, by Chernoff's bound.
    chance = (columns * math.sqrt(max(math.log(len(columns)), 1))) ** (counts * geometry.taps)
    order, share = chance.argsort(), np.arange(1, len(columns) + 1) / (len(columns) + 1e-9)
    columns, chance = columns[order], chance[order]
    surprise = share * np.log(share / chance) + (1 - share) * np.log((1 - share) / (1 - chance))
    is_evident = sizes.shape[1] * geometry.taps > 2
    are_many = share > max(0.1, 0 if is_evident else 2.5 / len(columns))
    harmless = _IN_A_TABLE if is_table and is_evident else np.where(are_many, _MANY, _ANY_ONE)
    tries = math.log(max(len(columns) / 32, 1))
    unlikely = (chance < share) & (len(columns) * surprise > _SURPRISE + tries)
    return bool((unlikely & (columns * harmless < 1)).any())


def _factors(sizes: Floats) -> Floats:
    """Each column's largest weight, once every row has been scaled to 1.

    A row's own largest weight is a poor measure of the row where one column dwarfs the others, so
    rows and columns are first evened out by turns (Sinkhorn and Knopp, 1967).
    """
    columns = _mean(sizes, 1)
    for _ in range(_SWEEPS):
        columns = _mean(_over(sizes, _mean(_over(sizes, columns), 2)), 1)
    columns = _over(sizes, _over(sizes, columns).max(2, keepdims=True)).max(1)
    columns = _over(columns, columns.max(1, keepdims=True)).ravel()
    factors = 4 ** np.ceil(np.log2(columns.clip(_LEAST_FACTOR)) / 2)
    return np.where(columns > 0, factors, 0)
