"""Turns a caller's numbers into slot values: integers or fixed point for BFV, ratios for CKKS."""

import math
import numbers
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import RangeError
from .._io.limits import check_shape
from ._seal import PLAIN_MODULUS

LARGEST_RESULT = (PLAIN_MODULUS - 1) // 2

# Fixed point coarser than 8 bits is refused rather than rounded to.
_FEWEST_LEVELS = 127
# A float32 that was rounded from max_abs may lie just above it.
_SLACK = 1 + 1e-6
_SIDES = ("left", "right")


class Encoded(NamedTuple):
    """Each number is `scale` times its slot value, and no slot value passes `bound`.

    `rows` has the values for one of BFV's rows of slots, or for both. With `limb_bits`, the second
    row is the high limb, and is worth 2**limb_bits times the first.
    """

    rows: tuple[NDArray[Any], ...]
    scale: float
    bound: int
    dtype: str
    limb_bits: int = 0


def as_array(values: Any, name: str) -> NDArray[Any]:
    """Any dense, real input as int64, float32 or float64."""
    check_shape(getattr(values, "shape", ()), name)  # before a sparse matrix is filled in
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().to_dense()
        if values.is_floating_point() and values.dtype != torch.float64:
            values = values.float()
    elif hasattr(values, "toarray"):
        values = values.toarray()
    array = np.asarray(values)
    if array.dtype.kind == "f":
        return array.astype(np.float32 if array.itemsize <= 4 else np.float64, copy=False)
    if array.dtype.kind not in "biu":
        found = type(values).__name__ if array.dtype.kind == "O" else array.dtype
        raise TypeError(f"{name} must be a tensor or an array of real numbers, not {found}")
    if array.dtype == np.uint64 and int(array.max(initial=0)) >> 63:
        raise RangeError(f"{name} holds {array.max()}, past int64; convert it to float64")
    return array.astype(np.int64, copy=False)


def is_whole(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "i" or bool(np.all(array == np.rint(array)))


def parse_max_abs(max_abs: Any) -> tuple[float, float]:
    """The two limits as Python numbers. An int stays an int, for it declares whole numbers."""
    try:
        pair = [limit.item() if hasattr(limit, "item") else limit for limit in max_abs]
    except (TypeError, ValueError, RuntimeError):
        pair = []
    if len(pair) != 2 or not all(isinstance(limit, numbers.Real) for limit in pair):
        raise TypeError(
            f"max_abs must be two numbers, one per operand, such as (127, 127); got {max_abs!r}"
        )
    if not all(limit == 0 or 1e-100 <= limit <= 1e100 for limit in pair):
        raise ValueError(f"each max_abs must be 0, or from 1e-100 to 1e100; got {tuple(pair)}")
    left, right = (int(x) if isinstance(x, int) or x == 0 else float(x) for x in pair)
    return left, right


@dataclass(frozen=True)
class Ranges:
    """The public limits of a job: on each operand, and on the terms in one sum.

    Every operation acts on both of BFV's rows alike. So with `two_limbs`, a left operand in fixed
    point has twice the bits for nothing: a limb goes in each row, and the right operand in both.
    """

    max_abs: tuple[float, float]
    terms: int
    two_limbs: bool = False

    @cached_property
    def fraction_bits(self) -> tuple[int, int]:
        """BFV's range, shared out bit by bit to whichever real operand has fewer so far."""
        real = [side for side in (0, 1) if isinstance(self.max_abs[side], float)]
        bits = [-math.frexp(self.max_abs[side])[1] if side in real else 0 for side in (0, 1)]
        while real:
            side = min(real, key=lambda side: self.max_abs[side] * 2.0 ** bits[side])
            bits[side] += 1
            left, right = (max(1, self._slot_bound(each, bits[each])) for each in (0, 1))
            if max(1, self.terms) * left * right > LARGEST_RESULT:
                bits[side] -= 1
                real.remove(side)
        return bits[0], bits[1]

    def check_product(self, left: int, right: int) -> None:
        """Refuses slot values whose sums BFV could wrap, which it would do silently."""
        if (worst := max(1, self.terms) * max(1, left) * max(1, right)) > LARGEST_RESULT:
            raise RangeError(
                f"a sum of {self.terms} products of integers up to {left} and {right} could reach "
                f"{worst}, and BFV holds at most {LARGEST_RESULT}. Lower max_abs={self.max_abs}, "
                "split the inner dimension, or use a 'ckks' key for an approximate result"
            )

    def encode(self, array: NDArray[Any], side: int, *, exact: bool) -> Encoded:
        name, limit = f"the {_SIDES[side]} operand", self.max_abs[side]
        if not np.isfinite(array).all():
            raise RangeError(f"{name} holds NaN or infinity, which cannot be encrypted")
        integer = array.dtype.kind == "i"
        largest = max(array.max(initial=0).item(), -array.min(initial=0).item())
        if largest > (limit if integer or isinstance(limit, int) else limit * _SLACK):
            raise RangeError(
                f"{name} holds a value of size {largest}, over its max_abs of {limit}; make the "
                "job with a larger max_abs, or clamp the values"
            )
        if not exact:
            scale = float(limit or 1)
            return Encoded((array.astype(np.float64) / scale,), scale, 1, array.dtype.name)
        whole = integer or isinstance(limit, int)
        encoded = (self._encode_whole if whole else self._encode_fixed)(array, side, name)
        return encoded._replace(rows=encoded.rows * 2) if self.two_limbs and side else encoded

    def _bound(self, side: int, bits: int) -> int:
        limit = self.max_abs[side]
        return limit if isinstance(limit, int) else round(limit * 2.0**bits)

    def _limb_bits(self, side: int, bits: int) -> int:
        if not self.two_limbs or side or isinstance(self.max_abs[side], int):
            return 0
        return (self._bound(side, bits).bit_length() + 1) // 2

    def _slot_bound(self, side: int, bits: int) -> int:
        """The low limb is within half its radix either way, so the high one rounds to nearest."""
        limb_bits = self._limb_bits(side, bits)
        half = 1 << limb_bits >> 1
        return max(half, (self._bound(side, bits) + half) >> limb_bits)

    def _check_with_other(self, side: int, bound: int) -> None:
        # The other party may send integers or fixed point; `multiply` checks what it did send.
        other = 1 - side
        least = min(self._slot_bound(other, self.fraction_bits[other]), int(self.max_abs[other]))
        self.check_product(*((bound, least) if side == 0 else (least, bound)))

    def _encode_whole(self, array: NDArray[Any], side: int, name: str) -> Encoded:
        limit = self.max_abs[side]
        if not is_whole(array):
            raise ValueError(
                f"{name} has fractions, but its max_abs of {limit} is an int, which declares whole "
                f"numbers to BFV. Give {float(limit)} for fixed point, or use a 'ckks' key"
            )
        self._check_with_other(side, int(limit))
        return Encoded((array.astype(np.int64),), 1.0, int(limit), "int64")

    def _encode_fixed(self, array: NDArray[Any], side: int, name: str) -> Encoded:
        bits = self.fraction_bits[side]
        bound, scaled = self._bound(side, bits), array.astype(np.float64) * 2.0**bits
        self._check_with_other(side, slot_bound := self._slot_bound(side, bits))
        if bound < _FEWEST_LEVELS and not is_whole(scaled):
            raise RangeError(
                f"with max_abs={self.max_abs} and sums of {self.terms} terms, BFV has room to "
                f"round {name} only to multiples of {2.0**-bits:g}. Use a 'ckks' key, or split "
                "the inner dimension"
            )
        values = np.rint(scaled).astype(np.int64).clip(-bound, bound)
        rows: tuple[NDArray[Any], ...] = (values,)
        if limb_bits := self._limb_bits(side, bits):
            high = (values + (1 << limb_bits - 1)) >> limb_bits
            rows = (values - (high << limb_bits), high)
        return Encoded(rows, 2.0**-bits, slot_bound, array.dtype.name, limb_bits)


def product_dtype(left: str, right: str, *, exact: bool) -> str:
    if left == right == "int64":
        return "int64" if exact else "float64"
    return "float64" if "float64" in (left, right) else "float32"
