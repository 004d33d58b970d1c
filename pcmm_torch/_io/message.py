"""What the public keys, jobs and ciphertexts of `packed` and `tfhe` share: bytes and files."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from .atomic import Buffer, StrPath
from .container import Arrays, Container, pack, read_container, unpack, write_container

Content = tuple[dict[str, str], Arrays]
"""The fields and the arrays of a container."""


class Message(ABC):
    """Something that is safe to send, and so may be pickled too."""

    _FORMAT: ClassVar[str]
    _VERSION: ClassVar[int] = 1

    @abstractmethod
    def _store(self) -> Content: ...

    @classmethod
    @abstractmethod
    def _restore(cls, container: Container) -> Self: ...

    def to_bytes(self) -> bytes:
        """The content of the file that `save` writes."""
        return pack(self._FORMAT, self._VERSION, *self._store())

    @classmethod
    def from_bytes(cls, data: Buffer) -> Self:
        return cls._restore(unpack(data, cls._FORMAT, cls._VERSION))

    def save(self, path: StrPath) -> None:
        write_container(path, self._FORMAT, self._VERSION, *self._store())

    @classmethod
    def load(cls, path: StrPath) -> Self:
        return cls._restore(read_container(path, cls._FORMAT, cls._VERSION))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)


def read_fingerprint(container: Container) -> str:
    """The name of the key that a message belongs with."""
    if not re.fullmatch("[0-9a-f]{16}", fingerprint := container.text("fingerprint")):
        raise container.error("fingerprint", "is not 16 hexadecimal digits")
    return fingerprint
