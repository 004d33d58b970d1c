"""How the public key of every scheme is named, compared and kept."""

import abc
import hashlib
import os
from typing import Any, Self

from .._io.atomic import Buffer, StrPath, write_atomically
from .scheme import Scheme
from .secret import read_key_file


class Public(abc.ABC):
    """A scheme under one key, and the key's file."""

    _scheme: Scheme

    @abc.abstractmethod
    def encrypt(
        self, x: object, *, max_abs: object = None, bits: int = 12, clip: bool = False
    ) -> Any:
        """An encrypted tensor, which is built on this class."""

    @property
    def fingerprint(self) -> str:
        """16 hexadecimal digits by which a person can tell keys apart."""
        return hashlib.sha256(self._scheme.key_bytes).hexdigest()[:16]

    @abc.abstractmethod
    def to_bytes(self) -> bytes:
        """The content of the file that `save` writes."""

    @classmethod
    def from_bytes(cls, data: Buffer) -> Self:
        return cls._parse(data, "the data")

    def save(self, path: StrPath) -> None:
        write_atomically(path, [self.to_bytes()])

    @classmethod
    def load(cls, path: StrPath) -> Self:
        return cls._parse(read_key_file(path), repr(os.fspath(path)))

    @classmethod
    @abc.abstractmethod
    def _parse(cls, data: Buffer, origin: str) -> Self: ...

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._scheme.key_bytes == self._scheme.key_bytes

    def __hash__(self) -> int:
        return hash(self._scheme.key_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        return f"PublicKey({self._scheme.name}, {self.fingerprint})"
