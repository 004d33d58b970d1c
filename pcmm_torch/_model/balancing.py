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

Balance = bool | Literal["auto"]

# Columns differ widely if they are this many times smaller than the largest:
_ANY_ONE = 200  # in a trained network a few of a thirtieth are usual, and do no harm
_MANY = 16  # a tenth of them
_IN_MOST_ROWS = 1000
_IN_A_TABLE = 4  # whose features are few, and often far from zero
_TABLE_FEATURES = 100
_HIDDEN_CHANNELS = 32  # a convolution with so many is inside a network, where channels die away,
_WHEN_HIDDEN = 32  # and must be this many times more uneven
_SURPRISE = 2.5  # the least -ln of a bound on the chance of such columns among normal weights

_SWEEPS = 3
_LEAST_FACTOR = 4.0**-450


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
    groups, rows = geometry.groups, np.abs(geometry.by_output(weight))
    sizes = rows.reshape(groups, len(rows) // groups, -1, geometry.taps)
    sizes = sizes[..., 0] if geometry.taps == 1 else sizes.max(-1)  # (groups, outputs, inputs)
    with np.errstate(all="ignore"):
        if not 0 < sizes.max() < math.inf:
            return None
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
    features, outputs = geometry.input_features, sizes.shape[1]
    is_linear = isinstance(geometry, LinearGeometry)
    is_table = is_linear and features <= _TABLE_FEATURES
    slack = 1 if is_linear or features < _HIDDEN_CHANNELS else _WHEN_HIDDEN
    peaks = sizes.max(2, keepdims=True).astype(np.float64)
    if _has_smaller(peaks.max((1, 2))[None], _ANY_ONE * slack):  # of whole groups
        return True
    some = slice(None, None, outputs // 32 + 1)  # one odd output can spoil a mean, but not this
    medians = np.median(_over(sizes[:, some], peaks[:, some]), 1)
    if outputs > 2 and _has_smaller(medians, _IN_MOST_ROWS * slack):
        return True
    counts = np.count_nonzero(sizes, 1)
    if is_table and set(counts.flat) == {0, counts.max()}:  # features were dropped, as by a lasso
        return True
    means = _over(np.einsum("go,goi->gi", _over(np.ones(1), peaks[..., 0]), sizes), counts)
    means = _over(means, means.max(1, keepdims=True))[counts > 0]
    means, share = _unlikely(means, counts[counts > 0] * geometry.taps)
    is_evident = outputs * geometry.taps > 2  # with fewer weights, one small column may be luck
    are_many = share > max(0.1, 0 if is_evident else 2.5 / features)
    harmless = _IN_A_TABLE if is_table and is_evident else np.where(are_many, _MANY, _ANY_ONE)
    return bool((means * harmless * slack < 1).any())


def _has_smaller(rows: Floats, times: float) -> bool:
    return bool(((rows > 0) & (rows * times < rows.max(1, keepdims=True))).any())


def _unlikely(means: Floats, counts: Array) -> tuple[Floats, Floats]:
    """The means that too many columns lie below, by Chernoff's bound, and the share that do."""
    chance = (means * math.sqrt(max(math.log(len(means)), 1))) ** counts
    order, share = chance.argsort(), np.arange(1, len(means) + 1) / (len(means) + 1e-9)
    chance, tries = chance[order], max(len(means) / 32, 1)
    surprise = share * np.log(share / chance) + (1 - share) * np.log((1 - share) / (1 - chance))
    unlikely = (chance < share) & (len(means) * surprise > _SURPRISE + math.log(tries))
    return means[order][unlikely], share[unlikely]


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
