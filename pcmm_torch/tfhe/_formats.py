"""Keys and tensors as bytes. Each size is checked here, before the native package sees the data."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import FormatError, UnsupportedError
from .._io.container import Arrays, Container
from .._io.limits import check_shape
from .._io.message import Content, read_fingerprint
from ._circuit import Digit, Wire
from ._number import Number
from ._primitives import native

_SCHEME = "parmesan-tfhe-1.3-gaussian-2m128"
_SEED_BYTES = 16
_FIRST = 2  # the code of the first ciphertext, after the known digits 0 and 1

Numbers = NDArray[Any]  # of `Number` objects


def labelled(fingerprint: str, arrays: Arrays) -> Content:
    """Arrays, with the fields that name their parameter set and their key."""
    return {"scheme": _SCHEME, "fingerprint": fingerprint}, arrays


def read_label(container: Container) -> str:
    """The key's fingerprint."""
    if (scheme := container.text("scheme")) != _SCHEME:
        raise UnsupportedError(
            f"the data is of the scheme {scheme[:80]!r}, and this release has only {_SCHEME!r}"
        )
    return read_fingerprint(container)


class Stored(NamedTuple):
    """A tensor as it travels.

    `codes` has a last axis for the digits. A code of -1, 0 or 1 is a known digit, and ±(k + 2) is
    ± ciphertext k. `payload` is the ciphertexts in rows or, if flat, their seeded form.
    """

    codes: NDArray[np.int32]
    payload: NDArray[np.uint8]

    @staticmethod
    def fresh(shape: tuple[int, ...], bits: int, seeded: bytes) -> "Stored":
        codes = np.arange(_seeded_count(len(seeded)), dtype=np.int32) + _FIRST
        return Stored(codes.reshape(*shape, bits), np.frombuffer(seeded, np.uint8))

    @staticmethod
    def of(numbers: Numbers, bits: int) -> "Stored":
        codes = np.zeros((*numbers.shape, bits), np.int32)
        known: dict[bytes, int] = {}
        for index, number in np.ndenumerate(numbers):
            codes[index][: number.width] = [
                sign * (known.setdefault(wire.ciphertext, len(known) + _FIRST) if wire else 1)
                for sign, wire in number.digits
            ]
        payload = np.frombuffer(b"".join(known), np.uint8)
        return Stored(codes, payload.reshape(len(known), native.CIPHERTEXT_BYTES))

    def numbers(self) -> Numbers:
        """Bounds come from the digits alone, so that no claim of the sender's is relied on."""
        if self.payload.ndim == 1:
            ciphertexts = native.expand(self.payload.tobytes())
        else:
            ciphertexts = [row.tobytes() for row in self.payload]
        wires = [None] * _FIRST + [Wire(ciphertext) for ciphertext in ciphertexts]
        rows = self.codes.reshape(-1, self.codes.shape[-1]).tolist()
        numbers = [Number(Digit((c > 0) - (c < 0), wires[abs(c)]) for c in row) for row in rows]
        return np.array(numbers, dtype=object).reshape(self.codes.shape[:-1])


def _seeded_count(size: int) -> int:
    return (size - _SEED_BYTES) // 8


def store_digits(stored: Stored) -> Arrays:
    name = "seeded" if stored.payload.ndim == 1 else "ciphertexts"
    return {"digits": stored.codes, name: stored.payload}


def restore_digits(container: Container, max_digits: int) -> Stored:
    codes = container.array("digits", np.int32)
    if codes.ndim == 0 or codes.shape[-1] == 0:
        raise container.error("digits", f"has shape {codes.shape}, with no digit on its last axis")
    check_shape(codes.shape[:-1], "the encrypted tensor")
    check_shape(codes.shape[-1:], "one encrypted integer")
    if codes.size > max_digits:
        raise FormatError(
            f"the data holds {codes.size:,} digits, over the limit of {max_digits:,}. Each takes "
            "16 kB in use. Send fewer values at a time, or raise max_digits."
        )
    if "seeded" in container.names:
        name, payload = "seeded", container.array("seeded", np.uint8, (None,))
        if len(payload) < _SEED_BYTES or len(payload) % 8:
            raise container.error(name, f"has {len(payload)} bytes, not a seed and whole words")
        count = _seeded_count(len(payload))
    else:
        name = "ciphertexts"
        payload = container.array(name, np.uint8, (None, native.CIPHERTEXT_BYTES))
        count = len(payload)
    if count > codes.size:
        raise container.error(name, f"holds {count} ciphertexts for {codes.size} digits")
    if np.abs(codes.astype(np.int64)).max(initial=0) >= count + _FIRST:
        raise container.error("digits", f"names a ciphertext past the {count} that there are")
    # Copies, because the caller may reuse its buffer.
    return Stored(codes.copy(), payload.copy())
