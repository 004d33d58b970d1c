"""Between real values and the integers that are encrypted: value = integer × scale."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import RangeError
from .._io.limits import check_shape
from .._io.plain import (
    Dtype,
    Floats,
    Integers,
    check_integer,
    describe_index,
    describe_integer,
    first_index,
    peak,
    to_numpy,
    to_plain,
    widen,
)
from .scales import UNIT, broadcasts_to, checked_scale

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
            f"x holds {_number(values[index])}{describe_index(index)}, past max_abs="
            f"{_number(np.broadcast_to(stated, values.shape)[index])}. Raise max_abs, or pass "
            "clip=True to clamp it."
        )
    return FixedPoint(widen(np.asarray(steps)), scale, bound, dtype)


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
        return np.asarray(values, np.float64).astype(dtype, copy=False)


def _real(integer: int, scale: float) -> float:
    """The product, where the integer alone may be too large for a float."""
    try:
        return float(integer * Fraction(scale))
    except OverflowError:
        return math.inf if integer > 0 else -math.inf
