"""Fixed point, in which value = integer × scale, and the public scales of a tensor.

A scale is a positive float64 array that broadcasts to its tensor. It is compact when every axis
along which it is constant has size 1 and none such leads, so one scale for all has no axes.
"""

import math
import sys
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import RangeError, UnsupportedError
from .._io.limits import check_shape, describe_integer
from .._io.plain import (
    Dtype,
    Floats,
    Integers,
    check_integer,
    describe_index,
    first_index,
    has_no_dtype,
    peak,
    to_numpy,
    to_plain,
    widen,
)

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
            f"the plain value{describe_index(first_index(~np.isfinite(steps)))} is too large for "
            f"a scale of {scale.min():g}. Add it after decrypting."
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


_FLOAT64_BITS = 53


class FixedPoint(NamedTuple):
    integers: Integers
    scale: Floats
    bound: int
    dtype: Dtype


def to_fixed_point(x: object, max_abs: object, bits: int, clip: bool, max_bound: int) -> FixedPoint:
    """What `encrypt` encrypts. The scale and the bound come from the arguments, never from `x`."""
    check_shape(getattr(x, "shape", ()), "x")
    values, dtype = to_plain(x, "x")
    bits = check_integer("bits", bits, 2, _FLOAT64_BITS)
    stated = stated_range(_range_of_dtype(x) if max_abs is None else max_abs, values.shape)
    if has_no_dtype(x):
        dtype = "float32" if stated.dtype.kind == "f" else "int64"
        values = _whole_numbers(x, values) if dtype == "int64" else _floats(values)
    if dtype == "int64":
        scale, steps = UNIT, values
        limit = widen(np.floor(stated) if stated.dtype.kind == "f" else stated)
        remedy = "Lower max_abs"
    else:
        if not stated.all():
            raise ValueError("max_abs must be above 0 for floats, since it sets their scale")
        limit = np.array(2 ** (bits - 1) - 1)
        scale = checked_scale(stated.astype(np.float64) / limit)
        with np.errstate(over="ignore"):
            steps = np.rint(values / scale)
        remedy = "Lower bits"
    if (bound := peak(limit)) > max_bound:
        raise RangeError(
            f"x could hold integers up to {describe_integer(bound)}, but only those up to "
            f"{describe_integer(max_bound)} can be decrypted. {remedy}, or use a scheme or key "
            "with more range (pcmm_torch.paillier)."
        )
    if clip:
        steps = np.asarray(np.minimum(np.maximum(steps, -limit), limit))
    elif np.any(outside := (steps > limit) | (steps < -limit)):
        index = first_index(outside)
        raise RangeError(
            f"x holds a value{describe_index(index)} that is past max_abs="
            f"{_number(np.broadcast_to(stated, values.shape)[index])}. Raise max_abs, or pass "
            "clip=True to clamp it."
        )
    return FixedPoint(widen(np.asarray(steps)), scale, bound, dtype)


def _whole_numbers(x: object, values: NDArray[Any]) -> Integers:
    """Python's own numbers, which `values` has as floats if any one of them is a float."""
    if values.dtype.kind != "f":
        return values
    if np.any(fractions := values != np.rint(values)):
        raise ValueError(
            f"x holds a fraction{describe_index(first_index(fractions))}, but its max_abs is an "
            "int, which declares Python's numbers to be integers. For floats, give max_abs as a "
            "float, such as 10.0."
        )
    return widen(np.array(x, dtype=object))  # which has lost no digit of a large integer


def _floats(values: NDArray[Any]) -> Floats:
    largest = sys.float_info.max  # an integer may be larger still
    return np.asarray(np.clip(values, -largest, largest), np.float64)


def _number(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _range_of_dtype(x: object) -> int:
    dtype = to_numpy(x, "x").dtype
    if dtype.kind not in "biu" or dtype.itemsize > 2:
        raise ValueError(
            f"values of dtype {getattr(x, 'dtype', dtype)} need max_abs=, the largest magnitude "
            "they may have. It is public, so it is never read off the data."
        )
    return 1 if dtype.kind == "b" else max(np.iinfo(dtype).max, -np.iinfo(dtype).min)


def stated_range(max_abs: object, shape: tuple[int, ...]) -> NDArray[Any]:
    """`max_abs`, checked for values of `shape`."""
    stated = to_plain(max_abs, "max_abs").values
    if np.any(stated < 0):
        raise ValueError(f"max_abs must not be negative, but it holds {stated.min()}")
    if not broadcasts_to(stated.shape, shape):
        raise ValueError(f"max_abs of shape {stated.shape} does not broadcast to the shape {shape}")
    return stated


def from_fixed_point(integers: Integers, scale: Floats, dtype: Dtype) -> NDArray[Any]:
    """What `decrypt_to_numpy` returns."""
    if dtype == "int64":
        return integers
    with np.errstate(over="ignore"):
        exact = integers.dtype == object
        values = np.frompyfunc(_real, 2, 1)(integers, scale) if exact else integers * scale
        values = np.asarray(values, np.float64)
        if dtype == "float32":
            return values.astype(np.float32)
    # A decimal scale is not exact in binary, so that 700 steps of 0.01 would miss 7.
    nearest = np.rint(values)
    return np.where(np.isclose(values, nearest, rtol=1e-15, atol=0), nearest, values)


def _real(integer: int, scale: float) -> float:
    """The product, where the integer alone may be too large for a float."""
    try:
        return float(integer * Fraction(scale))
    except OverflowError:
        return math.inf if integer > 0 else -math.inf
