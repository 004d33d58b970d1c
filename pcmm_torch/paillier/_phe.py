"""Ciphertexts to and from `phe`, whose numbers are an integer times a power of 16."""

import math
from fractions import Fraction
from typing import Any

import numpy as np

from .._errors import KeyMismatchError, RangeError, UnsupportedError
from .._io.limits import check_bound
from .._io.plain import describe_integer, peak, widen
from .._tensor.arithmetic import multiply_integers
from .._tensor.fixed_point import stated_range
from .._tensor.scales import checked_scale
from .._tensor.tensor import EncryptedTensor, require_encrypted
from ._arithmetic import as_objects
from ._keys import PublicKey, import_phe

_BASE = Fraction(16)
_LEAST_EXPONENT = -255  # the least power of 16 that float64 holds in full


def from_phe(numbers: Any, *, max_abs: object) -> EncryptedTensor:
    """A `phe.EncryptedNumber`, or nested lists or an array of them, as one tensor.

    `max_abs` is the largest magnitude that they may hold. It cannot be checked until decryption.
    The result holds integers if no exponent is negative, and otherwise float64.
    """
    array = np.asarray(numbers, dtype=object)
    if not array.size:
        raise ValueError("from_phe needs at least one number, to learn the public key")
    items = array.ravel().tolist()
    for item in items:
        if not isinstance(item, import_phe().EncryptedNumber):
            raise TypeError(
                f"from_phe takes phe.EncryptedNumbers in rows of equal length, but found a "
                f"{type(item).__name__}"
            )
        if item.public_key != items[0].public_key:
            raise KeyMismatchError("the numbers are under different public keys; use a single key")
    key = PublicKey.from_phe(items[0].public_key)
    exponents = [int(item.exponent) for item in items]
    least = min(0, *exponents)
    if least < _LEAST_EXPONENT or 4 * (max(exponents) - least) > key.bits:
        raise RangeError(
            f"the numbers' exponents run from {min(exponents)} to {max(exponents)}, too far to "
            "share one scale. Encrypt them with phe's precision= option."
        )
    stated = stated_range(max_abs, array.shape)
    largest = Fraction(max(stated.ravel().tolist())) / _BASE**least
    # phe rounds to the nearest step of each number's own exponent, which may be away from zero.
    slack = 16 ** (min(max(exponents), 0) - least) // 2
    bound = math.ceil(largest) + slack if least else math.floor(largest)
    check_bound(bound, key._scheme.max_bound, "these numbers, on one scale,")
    cipher = key._scheme.checked(item.ciphertext(be_secure=False) for item in items)
    cipher = key._scheme.multiply(cipher, as_objects(16 ** (e - least) for e in exponents))
    scale = checked_scale(np.array(float(_BASE**least)))
    return EncryptedTensor(key, cipher, array.shape, scale, bound, "float64" if least else "int64")


def _exact_encoding(scale: float) -> tuple[int, int]:
    """The integer and the exponent of 16 whose product is `scale`, as every float has."""
    numerator, denominator = scale.as_integer_ratio()
    exponent = -(denominator.bit_length() - 1) // 4
    return numerator * 16**-exponent // denominator, exponent


def to_phe(x: EncryptedTensor) -> Any:
    """A tensor as re-randomised `phe.EncryptedNumber`s, in nested lists of its shape.

    A scale that is no power of 16 is multiplied in exactly, which takes up to 56 bits of range.
    """
    key = require_encrypted(x, "to_phe").public_key
    if not isinstance(key, PublicKey):
        raise UnsupportedError(
            f"phe reads only Paillier ciphertexts, and this tensor is encrypted for {key}. Encrypt "
            "with a key from pcmm_torch.paillier."
        )
    phe_key = key.to_phe()
    encoding = np.frompyfunc(_exact_encoding, 1, 2)(x._scale)
    factors, exponents = (np.asarray(part, dtype=object) for part in encoding)
    if (bound := x.bound * peak(factors)) > phe_key.max_int:
        raise RangeError(
            f"phe would be given integers up to {describe_integer(bound)}, and it decodes only "
            "those up to n / 3. Lower the bits, or use a larger key."
        )
    cipher = multiply_integers(x, widen(factors))._outgoing().cipher
    pairs = zip(cipher, np.broadcast_to(exponents, x.shape).flat, strict=True)
    numbers = (import_phe().EncryptedNumber(phe_key, int(c), exponent) for c, exponent in pairs)
    return as_objects(numbers).reshape(x.shape).tolist()
