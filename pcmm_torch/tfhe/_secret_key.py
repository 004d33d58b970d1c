"""The key holder's side: encrypting, decrypting, and making the evaluation key."""

import secrets
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import DecryptionError, RangeError
from .._io.atomic import Buffer
from .._io.container import pack, unpack
from .._io.plain import check_integer
from .._scheme.secret import Secret, restore_secret, store_secret
from ._evaluation_key import EvaluationKey
from ._formats import Stored, labelled, read_label
from ._number import Number
from ._plain import MAX_BITS, Plain, plain_integers
from ._primitives import native
from ._tensor import EncryptedIntegers, numbers_under

# About 30 standard deviations of a bootstrap's noise. One random ciphertext in 170 gets through.
_TOLERANCE = 1 / 32


class SecretKey(Secret):
    """Encrypts and decrypts. The scheme is symmetric: there is no public key."""

    _FORMAT = "pcmm.tfhe.secret"
    _VERSION = 1

    def __init__(self, fingerprint: str, secret: bytes) -> None:
        self.fingerprint = fingerprint
        self._secret = secret
        self._evaluation_key: bytes | None = None

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_hex(8), native.generate_secret())

    def evaluation_key(self) -> EvaluationKey:
        """What a server needs to compute, with its own count of bootstraps. It cannot decrypt."""
        if self._evaluation_key is None:
            self._evaluation_key = native.evaluation_key(self._secret, torch.get_num_threads())
        return EvaluationKey(self.fingerprint, self._evaluation_key)

    def encrypt(self, values: Plain, *, bits: int = 16) -> EncryptedIntegers:
        """Encrypt integers below `2**bits` in magnitude, as `bits` digits each."""
        bits = check_integer("bits", bits, 1, MAX_BITS)
        integers = plain_integers(values, bits)
        digits = [
            (1 - 2 * (value < 0)) * (abs(value) >> place & 1)
            for value in integers.flat
            for place in range(bits)
        ]
        seeded = native.encrypt(self._secret, digits)
        return EncryptedIntegers(self.fingerprint, Stored.fresh(integers.shape, bits, seeded))

    def decrypt(self, x: EncryptedIntegers) -> torch.Tensor:
        """The values as int64. One that does not fit is a `RangeError`: see `decrypt_to_list`."""
        values = self._decrypt(x)
        for index, value in np.ndenumerate(values):
            if not -(2**63) <= value < 2**63:
                raise RangeError(
                    f"the value at index {index} has {value.bit_length()} bits and a sign, too "
                    "many for int64. `decrypt_to_list` gives Python integers of any size."
                )
        return torch.from_numpy(values.astype(np.int64))

    def decrypt_to_list(self, x: EncryptedIntegers) -> Any:
        """The values as Python integers of any size, nested as by `Tensor.tolist`."""
        return self._decrypt(x).tolist()

    def _decrypt(self, x: EncryptedIntegers) -> NDArray[Any]:
        numbers = numbers_under(self.fingerprint, x)
        values = [self._value(number) for number in numbers.flat]
        return np.array(values, dtype=object).reshape(numbers.shape)

    def _value(self, number: Number) -> int:
        ciphertexts = [wire.ciphertext for _, wire in number.digits if wire]
        phases = iter(native.decrypt(self._secret, ciphertexts))
        value = 0
        for place, (sign, wire) in enumerate(number.digits):
            phase = next(phases) if wire else 1
            digit = round(phase)
            # The message leaves the phase out: it would tell a sender about the key.
            if abs(digit) > 1 or abs(phase - digit) > _TOLERANCE:
                raise DecryptionError(
                    "a ciphertext holds no digit: it was altered, or computed with a damaged "
                    "evaluation key. Compute it again, and do not tell the server of this error."
                )
            value += sign * digit << place
        return value

    def _serialize(self, password: bytes | None) -> bytes:
        salt, secret = store_secret(self._secret, password, self.fingerprint.encode())
        fields, arrays = labelled(self.fingerprint, secret)
        return pack(self._FORMAT, self._VERSION, fields | salt, arrays)

    @classmethod
    def _parse(cls, data: Buffer, password: bytes | None, origin: str) -> Self:
        container = unpack(data, cls._FORMAT, cls._VERSION, origin=origin)
        fingerprint = read_label(container)
        secret = restore_secret(container, password, fingerprint.encode(), origin)
        if len(secret) != native.SECRET_KEY_BYTES or max(secret) > 1:
            raise container.error("secret", f"is not {native.SECRET_KEY_BYTES} bytes of 0 or 1")
        return cls(fingerprint, secret)

    def __repr__(self) -> str:
        return f"SecretKey(key={self.fingerprint})"
