"""The public scales of a tensor: keeping them compact, and bringing unequal ones together exactly.

A scale is a positive float64 array that broadcasts to its tensor. It is compact when every axis
along which it is constant has size 1 and none such leads, so one scale for all has no axes.
"""

import math
from fractions import Fraction
from itertools import chain

import numpy as np

from .._errors import RangeError, UnsupportedError
from .._io.plain import Floats, Integers, widen

UNIT: Floats = np.array(1.0)

MAX_MULTIPLIER = 256
"""Aligning scales multiplies integers by at most this, so it costs at most 8 bits of range."""

_MULTIPLIERS = sorted({*range(1, 257), *(10**k for k in range(7)), *(2**k for k in range(21))})
_TOLERANCE = 1e-14  # a few roundings of float64; even at a bound of 2**40 it is under one step


class ScaleError(UnsupportedError, ValueError):
    """Values that must be added are in units that cannot be aligned exactly."""


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, goal) for size, goal in pairs)


def compact(scale: Floats) -> Floats:
    """The compact form. NaN marks an entry that is exactly zero, and so fits any scale."""
    if not scale.size:
        return UNIT
    for axis in range(scale.ndim):
        least = np.fmin.reduce(scale, axis, keepdims=True)
        if not (scale > least).any():
            scale = least
    while scale.shape[:1] == (1,):
        scale = scale.reshape(scale.shape[1:])
    if (free := np.isnan(scale)).any():
        return UNIT if free.all() else np.where(free, np.nanmin(scale), scale)
    return np.asarray(scale)


def is_valid(scale: Floats) -> bool:
    return bool(((scale >= np.finfo(np.float64).tiny) & (scale < np.inf)).all())


def checked_scale(scale: Floats) -> Floats:
    """The compact form of a scale that arithmetic may have pushed out of range."""
    if not is_valid(scale):
        raise RangeError(
            f"the scale would run from {np.min(scale):g} to {np.max(scale):g}, outside float64. "
            "Use units nearer to 1, or decrypt and encrypt again before this step."
        )
    return compact(scale)


def round_to_scale(values: Integers | Floats, scale: Floats) -> Integers:
    """The nearest integers, in the shape to which the two broadcast."""
    if values.dtype.kind != "f" and not scale.ndim and scale == 1:
        return values
    with np.errstate(over="ignore"):
        steps = np.asarray(np.rint(values.astype(np.float64) / scale))
    if not np.isfinite(steps).all():
        raise RangeError(
            f"a plain value of {np.abs(values).max():g} is too large for a scale of "
            f"{scale.min():g}. Add it after decrypting."
        )
    return widen(steps)


def multiplier_for(steps: Floats, slack: float, most: int) -> int:
    """Into how many parts a step must be cut, for `steps` to be whole numbers of them.

    Halves, thirds and decimals are kept exactly, with up to `most` parts. Any other fraction is
    kept to within `slack` of a step.
    """
    steps = np.unique(np.abs(steps))
    if not np.isfinite(steps).all():
        return 1  # and rounding them says why they cannot be added
    # What float32 may have done to a decimal, but never so much as to hide a real fraction.
    noise = np.minimum(steps * 2.0**-23, 2.0**-16)
    tries = chain(
        ((m, noise) for m in _MULTIPLIERS if m <= most), ((m, None) for m in _MULTIPLIERS)
    )
    for multiplier, allowed in tries:
        if all(
            np.all(
                np.abs(steps[part] - np.rint(steps[part] * multiplier) / multiplier)
                <= (slack if allowed is None else allowed[part])
            )
            for part in (slice(16), slice(None))  # the first few rule out most multipliers
        ):
            return int(multiplier)
    return 1 << math.ceil(-math.log2(slack))


def common_scale(scale: Floats, axes: tuple[int, ...]) -> tuple[Floats, Integers] | None:
    """One scale along `axes`, and the small integers by which it goes into each; or None."""
    least = scale.min(axes, keepdims=True)
    if (scale / (2 * MAX_MULTIPLIER) > least).any():
        return None
    ratios, inverse = np.unique(scale / least, return_inverse=True)
    fractions = []
    for ratio in ratios.tolist():
        fractions.append(Fraction(ratio).limit_denominator(MAX_MULTIPLIER))
        if not math.isclose(fractions[-1], ratio, rel_tol=_TOLERANCE):
            return None
    terms = np.array([fraction.as_integer_ratio() for fraction in fractions], dtype=object)
    numerators, denominators = (column[inverse].reshape(scale.shape) for column in terms.T)
    divisor = denominators
    for axis in axes:
        divisor = np.lcm.reduce(divisor, axis, keepdims=True)
    multipliers = numerators * (divisor // denominators)
    if multipliers.max() > MAX_MULTIPLIER:
        return None
    return least / divisor.astype(np.float64), multipliers.astype(np.int64)


def describe_scale(scale: Floats) -> str:
    return f"{scale.min():.9g} to {scale.max():.9g}" if scale.ndim else f"{scale:.9g}"
