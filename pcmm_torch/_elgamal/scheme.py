"""EC-ElGamal on P-256 as a `Scheme`."""

import numpy as np
from numpy.typing import NDArray

from .._io.plain import Integers
from .._scheme.scheme import EC_ELGAMAL, Cipher, Scheme
from . import points as _p256


class ElGamal(Scheme):
    """Only encryption and re-randomisation depend on the key."""

    name = EC_ELGAMAL
    key_bits = 256
    max_bound = _p256.MAX_BOUND
    wire_shape = (2, 33)

    add = staticmethod(_p256.add)
    negate = staticmethod(_p256.negate)
    add_plain = staticmethod(_p256.add_plain)
    multiply = staticmethod(_p256.scale)
    run = staticmethod(_p256.run)
    decode = staticmethod(_p256.decode)

    def __init__(self, key_bytes: bytes) -> None:
        self.key_bytes = key_bytes

    def zeros(self, count: int) -> Cipher:
        return np.zeros((count, 2, 8), np.uint64)

    def encrypt(self, values: Integers, bound: int) -> Cipher:
        return _p256.encrypt(self.key_bytes, values, bound)

    def rerandomize(self, cipher: Cipher) -> Cipher:
        return _p256.rerandomize(self.key_bytes, cipher)

    def encode(self, cipher: Cipher) -> NDArray[np.uint8]:
        return _p256.encode(cipher)
