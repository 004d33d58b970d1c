"""A tensor of integers whose signed-binary digits are TFHE ciphertexts."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import numpy as np
import torch

from .._errors import KeyMismatchError, UnsupportedError
from .._io.atomic import Buffer, StrPath
from .._io.container import Container, read_container, unpack
from .._io.message import Content, Message
from .._io.plain import INT64_MAX, check_integer
from .._pickles import pickled
from ._formats import Numbers, Stored, labelled, read_label, restore_digits, store_digits

_MAX_DIGITS = 1 << 16  # a gigabyte once expanded


@pickled
class EncryptedIntegers(Message):
    """What `SecretKey.encrypt` and the methods of `EvaluationKey` return. Immutable.

    Indexing, `reshape` and `T` are free. All arithmetic goes through an `EvaluationKey`.
    """

    _FORMAT = "pcmm.tfhe.tensor"
    __array_ufunc__ = None  # or numpy would apply its operators element by element

    def __init__(self, fingerprint: str, content: Numbers | Stored) -> None:
        self.fingerprint = fingerprint
        self._stored: Stored | None = None
        self._expanded: Numbers | None = None
        if isinstance(content, Stored):
            self._stored = content
            self._shape, self._bits = content.codes.shape[:-1], content.codes.shape[-1]
        else:
            self._expanded = content
            self._shape = content.shape
            self._bits = max([1, *(number.width for number in content.flat)])

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    @property
    def bits(self) -> int:
        """The digits of the widest element. Every value is below `2**bits` in magnitude."""
        return int(self._bits)

    @property
    def _numbers(self) -> Numbers:
        # Expanded late: a seeded digit grows 2,000 times, and a sender never needs that.
        if self._expanded is None:
            assert self._stored is not None
            self._expanded = self._stored.numbers()
        return self._expanded

    def _arranged(self, numbers: object) -> "EncryptedIntegers":
        return EncryptedIntegers(self.fingerprint, np.asarray(numbers, dtype=object))

    def __getitem__(self, index: Any) -> "EncryptedIntegers":
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(p.cpu().numpy() if isinstance(p, torch.Tensor) else p for p in parts)
        return self._arranged(self._numbers[parts])

    def reshape(self, *shape: Any) -> "EncryptedIntegers":
        return self._arranged(self._numbers.reshape(*shape))

    @property
    def T(self) -> "EncryptedIntegers":
        """The tensor with its axes reversed."""
        return self._arranged(self._numbers.T)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a tensor with no axes has no length")
        return int(self._shape[0])

    def __iter__(self) -> Iterator["EncryptedIntegers"]:
        return (self[index] for index in range(len(self)))

    @classmethod
    def from_bytes(cls, data: Buffer, *, max_digits: int = _MAX_DIGITS) -> Self:
        """Read what `to_bytes` wrote, unless it has over `max_digits` digits, of 16 kB each."""
        return cls._restore(unpack(data, cls._FORMAT, cls._VERSION), max_digits)

    @classmethod
    def load(cls, path: StrPath, *, max_digits: int = _MAX_DIGITS) -> Self:
        """`from_bytes` for a file."""
        return cls._restore(read_container(path, cls._FORMAT, cls._VERSION), max_digits)

    def _store(self) -> Content:
        stored = self._stored or Stored.of(self._numbers, self._bits)
        return labelled(self.fingerprint, store_digits(stored))

    @classmethod
    def _restore(cls, container: Container, max_digits: int = _MAX_DIGITS) -> Self:
        most = check_integer("max_digits", max_digits, 0, INT64_MAX)
        return cls(read_label(container), restore_digits(container, most))

    def __reduce__(self) -> tuple[Callable[[bytes], "EncryptedIntegers"], tuple[bytes]]:
        return self._unpickled, (self.to_bytes(),)

    @classmethod
    def _unpickled(cls, data: bytes) -> Self:
        return cls.from_bytes(data, max_digits=len(data))

    def __repr__(self) -> str:
        return f"EncryptedIntegers(shape={self._shape}, bits={self.bits}, key={self.fingerprint})"

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            "EncryptedIntegers has no operators and no plain value. Compute with the evaluation "
            "key, as in `ev.add(x, y)`, or decrypt first."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse
    __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _refuse


def numbers_under(fingerprint: str, x: object) -> Numbers:
    """The elements of `x`, which must be encrypted under that key."""
    if not isinstance(x, EncryptedIntegers):
        raise TypeError(
            f"expected tfhe.EncryptedIntegers, not {type(x).__name__}. Make them with "
            "`tfhe.SecretKey.encrypt`."
        )
    if x.fingerprint != fingerprint:
        raise KeyMismatchError(
            f"the tensor is encrypted under key {x.fingerprint}, and this is key {fingerprint}. "
            "Use the secret key that encrypted it, or an evaluation key made from that."
        )
    return x._numbers
