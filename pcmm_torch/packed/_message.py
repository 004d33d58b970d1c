"""What keys, jobs and ciphertexts share: a form as bytes and as a file."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from .. import _container
from .._container import Arrays, Buffer, Container, StrPath

_VERSION = 1

Content = tuple[dict[str, str], Arrays]


class Message(ABC):
    _FORMAT: ClassVar[str]
    _PRIVATE: ClassVar[bool] = False

    @abstractmethod
    def _store(self) -> Content: ...

    @classmethod
    @abstractmethod
    def _restore(cls, container: Container) -> Self: ...

    def to_bytes(self) -> bytes:
        return _container.pack(self._FORMAT, _VERSION, *self._store())

    @classmethod
    def from_bytes(cls, data: Buffer) -> Self:
        return cls._restore(_container.unpack(data, cls._FORMAT, _VERSION))

    def save(self, path: StrPath) -> None:
        _container.write(path, self._FORMAT, _VERSION, *self._store(), private=self._PRIVATE)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        return cls._restore(_container.read(path, cls._FORMAT, _VERSION))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._PRIVATE:
            raise TypeError("a secret key is not pickled, lest it travel by accident; use save")
        return type(self).from_bytes, (self.to_bytes(),)


def read_sizes(container: Container, name: str, *, least: int = 1) -> tuple[int, ...]:
    """A field that holds a short list of sizes."""
    sizes = container.json(name)
    if not (
        isinstance(sizes, list)
        and len(sizes) <= 32
        and all(type(size) is int and least <= size < 2**32 for size in sizes)
    ):
        raise container.error(name, "is not a list of sizes")
    return tuple(sizes)


def require(value: object, kind: type, name: str, hint: str) -> None:
    if not isinstance(value, kind):
        found = f"{type(value).__module__.split('._')[0]}.{type(value).__name__}"
        raise TypeError(f"{name} must be a packed.{kind.__name__}, not a {found}; {hint}")
