"""What the keys of every scheme do: from plain values to an encrypted tensor, and back."""

import abc
from typing import Any

from numpy.typing import NDArray

from .._errors import KeyMismatchError
from .._io.extras import torch_for
from .._io.plain import Integers
from .._plan.scheme import Cipher
from .key_files import Public, Secret
from .scales import from_fixed_point, to_fixed_point
from .tensor import EncryptedTensor, require_encrypted


class BasePublicKey(Public):
    """Encrypts, and cannot decrypt."""

    def encrypt(
        self, x: object, *, max_abs: object = None, bits: int = 12, clip: bool = False
    ) -> EncryptedTensor:
        """Encrypt a tensor, an array or a list.

        `max_abs` is the largest magnitude that `x` may hold: a number, or a tensor that broadcasts
        to `x`. It is public, so state it from what the data means, not from the data. Floats are
        rounded to `bits` signed bits of that range. Integers are kept exactly, and those of 8 or 16
        bits need no `max_abs`. A list is integers if `max_abs` is an int, and otherwise floats.
        A value out of range is a `RangeError`, or with `clip` is clamped.
        """
        if isinstance(x, EncryptedTensor):
            raise TypeError("x is already encrypted; give encrypt a plain tensor")
        fixed = to_fixed_point(x, max_abs, bits, clip, self._scheme.max_bound)
        cipher = self._scheme.encrypt(fixed.integers.ravel(), fixed.bound)
        return EncryptedTensor(
            self, cipher, fixed.integers.shape, fixed.scale, fixed.bound, fixed.dtype, fresh=True
        )


class BaseSecretKey(Secret):
    """Decrypts the tensors that were encrypted for its public key."""

    @property
    @abc.abstractmethod
    def public_key(self) -> BasePublicKey: ...

    def decrypt(self, x: EncryptedTensor) -> Any:
        """The values inside: int64 while every step was integer, otherwise float32 or float64.

        Integers whose bound passes int64, as Paillier's may, come as a numpy array of Python ints.
        """
        require_encrypted(x, "decrypt")
        torch = torch_for("decrypt, unlike decrypt_to_numpy,")
        values = self.decrypt_to_numpy(x)
        return values if values.dtype == object else torch.from_numpy(values)

    def decrypt_to_numpy(self, x: EncryptedTensor) -> NDArray[Any]:
        """`decrypt`, as a numpy array. It needs no torch."""
        require_encrypted(x, "decrypt")
        if x.public_key != self.public_key:
            raise KeyMismatchError(
                f"the tensor was encrypted for {x.public_key}, but this is the secret key of "
                f"{self.public_key}. Use the secret key that belongs to the first."
            )
        integers = self._decrypt(x._cipher, x.bound).reshape(x._shape)
        return from_fixed_point(integers, x._scale, x._dtype)

    @abc.abstractmethod
    def _decrypt(self, cipher: Cipher, bound: int) -> Integers:
        """int64 exactly when the bound fits it."""

    def __repr__(self) -> str:
        return f"SecretKey(for {self.public_key})"
