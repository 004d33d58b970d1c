"""What `EncryptedTensor` needs from an additively homomorphic scheme, and the schemes there are."""

import abc
import importlib
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._elgamal.backend import Progress
from .._elgamal.points import Layout
from .._errors import RangeError
from .._io.plain import Integers, describe_integer
from .._native import Program

if TYPE_CHECKING:
    from .._elgamal.keys import BasePublicKey

Cipher = NDArray[Any]
"""A list of ciphertexts along the first axis. The dtype and any other axes are the scheme's."""

EC_ELGAMAL = "ec-elgamal-p256"
PAILLIER = "paillier"


class SchemeEntry(NamedTuple):
    """What can be known of a scheme without importing it."""

    module: str
    array: str  # the name of the ciphertexts in a file
    wire_dims: int  # the axes of one ciphertext's bytes there

    def public_key(self, key_bytes: bytes) -> "BasePublicKey":
        module = importlib.import_module(self.module)
        key: BasePublicKey = module.PublicKey._from_key_bytes(key_bytes)
        return key


SCHEMES = {
    EC_ELGAMAL: SchemeEntry("pcmm_torch._elgamal.keys", "points", 2),
    PAILLIER: SchemeEntry("pcmm_torch.paillier", "ciphertexts", 1),
}


def check_bound(bound: int, max_bound: int, operation: str) -> int:
    """Return `bound` if a result that large could be decrypted."""
    if bound > max_bound:
        excess = ((bound - 1) // max_bound).bit_length()
        raise RangeError(
            f"{operation} could give integers up to {describe_integer(bound)}, but only those up "
            f"to {describe_integer(max_bound)} can be decrypted. Lower weight_bits or the input's "
            f"bits (max_abs, for integers) by {excess} in all, decrypt and encrypt again before "
            "this step, or use a scheme or key with more range (pcmm_torch.paillier)."
        )
    return bound


class Scheme(abc.ABC):
    """Arithmetic on ciphertexts under one public key. Only `run` writes to an argument."""

    name: ClassVar[str]
    key_bytes: bytes
    key_bits: int
    max_bound: int
    wire_shape: tuple[int, ...]

    @property
    def ciphertext_bytes(self) -> int:
        return int(np.prod(self.wire_shape))

    def gather(self, cipher: Cipher, positions: NDArray[np.int64]) -> Cipher:
        """The ciphertexts at `positions`, flat, with a zero wherever the position is negative."""
        positions = positions.ravel()
        if not len(cipher):
            return self.zeros(len(positions))
        gathered = cipher.take(positions, axis=0, mode="clip")
        gathered[positions < 0] = self.zeros(1)
        return gathered

    @abc.abstractmethod
    def zeros(self, count: int) -> Cipher:
        """Encryptions of zero with no randomness."""

    @abc.abstractmethod
    def encrypt(self, values: Integers, bound: int) -> Cipher: ...

    @abc.abstractmethod
    def rerandomize(self, cipher: Cipher) -> Cipher: ...

    @abc.abstractmethod
    def add(self, a: Cipher, b: Cipher) -> Cipher: ...

    @abc.abstractmethod
    def negate(self, cipher: Cipher) -> Cipher: ...

    @abc.abstractmethod
    def add_plain(self, cipher: Cipher, values: Integers, bound: int) -> Cipher: ...

    @abc.abstractmethod
    def multiply(self, cipher: Cipher, factors: Integers) -> Cipher: ...

    @abc.abstractmethod
    def run(
        self,
        program: Program,
        source: Cipher,
        source_layout: Layout,
        target: Cipher,
        target_layout: Layout,
        progress: Progress | None,
    ) -> None:
        """Write the program's matrix times a matrix in `source` to zeros in `target`."""

    @abc.abstractmethod
    def encode(self, cipher: Cipher) -> NDArray[np.uint8]:
        """Bytes of shape `(count, *wire_shape)`."""

    @abc.abstractmethod
    def decode(self, data: NDArray[np.uint8]) -> Cipher:
        """The inverse of `encode`. Anything that is not a ciphertext is a `FormatError`."""
