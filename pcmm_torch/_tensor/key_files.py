"""How the keys of every scheme are named, compared and kept.

A secret key is written only on request, and under a password if wanted.
"""

import abc
import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from .._errors import DecryptionError, FormatError
from .._io.container import Container, Content
from .._io.files import Buffer, StrPath, write_atomically, write_secret_key
from .._io.limits import read_file
from .._plan.scheme import Scheme

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

Password = str | bytes | None

_NONCE = bytes(12)  # each salt gives a key that seals one message


class Hidden(bytes):
    """Bytes that do not show where a traceback lists local variables, as error trackers' do."""

    def __repr__(self) -> str:
        return "<secret>"

    __str__ = __repr__


class Secret(abc.ABC):
    """Written out only by `save` and `to_bytes`, never by pickling."""

    @abc.abstractmethod
    def _serialize(self, password: bytes | None) -> bytes: ...

    @classmethod
    @abc.abstractmethod
    def _parse(cls, data: Buffer, password: bytes | None, origin: str) -> Self: ...

    def to_bytes(self, *, password: Password = None) -> bytes:
        """The content of the file that `save` writes."""
        return self._serialize(_password_bytes(password))

    @classmethod
    def from_bytes(cls, data: Buffer, *, password: Password = None) -> Self:
        return cls._parse(data, _password_bytes(password), "the data")

    def save(self, path: StrPath, *, password: Password = None, overwrite: bool = False) -> None:
        """Write the key to a file that only its owner can read, encrypted if given a password.

        What was encrypted for a key is lost with it, so only `overwrite` replaces a file at `path`.
        """
        write_secret_key(path, self.to_bytes(password=password), overwrite=overwrite)

    @classmethod
    def load(cls, path: StrPath, *, password: Password = None) -> Self:
        return cls._parse(read_key_file(path), _password_bytes(password), repr(os.fspath(path)))

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a secret key is not pickled, so that it cannot end up in a checkpoint or on a worker "
            "by accident. Use key.save(path) or key.to_bytes(), or pass key.public_key or an "
            "evaluation key."
        )


class LatticeSecret(Secret):
    """A key that decrypts nothing more once a reply has failed.

    A server that crafts replies learns a little of a lattice key each time that it sees whether one
    decrypts. Stopping at the first failure denies it the many tries that the whole key takes.
    """

    _stopped = False

    @contextlib.contextmanager
    def _decrypting(self) -> Iterator[None]:
        if self._stopped:
            raise DecryptionError(
                "this key has stopped, because an earlier reply failed to decrypt, and a server "
                "can learn a key from such failures. Generate a new key. To read results that you "
                "trust, load this one again."
            )
        try:
            yield
        except DecryptionError:
            self._stopped = True
            raise


def read_key_file(path: StrPath) -> bytes:
    """A key given in place of its path is caught here, or the system's error would quote it."""
    if isinstance(path, str) and ("KEY-----" in path or "__metadata__" in path):
        raise ValueError("this is a key's content, not its path; use from_bytes(text.encode())")
    return read_file(path, "max_header_bytes")


def _password_bytes(password: Password) -> bytes | None:
    if not isinstance(password, Password):
        raise TypeError(f"password must be str or bytes, not {type(password).__name__}")
    if password is not None and not password:
        raise ValueError("the password is empty; give password=None for a key without one")
    return password.encode() if isinstance(password, str) else password


def password_error(origin: str, *, protected: bool, given: bool) -> FormatError:
    """Why a secret key did not open."""
    if not protected:
        return FormatError(f"{origin} has no password; load it without password=")
    if not given:
        return FormatError(f"{origin} is protected by a password; give it as password=")
    return FormatError(f"the password does not open {origin}: it is wrong, or the key is damaged")


def store_secret(secret: bytes, password: bytes | None, owner: bytes) -> Content:
    """A secret as part of a container. A password also binds it to `owner`, its public name.

    It goes in an array, because viewers of safetensors files print every field.
    """
    fields = {}
    if password:
        salt = secrets.token_bytes(16)
        fields["salt"] = salt.hex()
        secret = _cipher(password, salt).encrypt(_NONCE, secret, owner)
    return fields, {"secret": np.frombuffer(secret, np.uint8)}


def restore_secret(
    container: Container, password: bytes | None, owner: bytes, origin: str
) -> bytes:
    """The inverse of `store_secret`."""
    secret = container.array("secret", np.uint8, (None,)).tobytes()
    if (protected := "salt" in container.fields) != bool(password):
        raise password_error(origin, protected=protected, given=bool(password))
    if not password:
        return secret
    from cryptography.exceptions import InvalidTag

    try:
        return _cipher(password, container.hex("salt")).decrypt(_NONCE, secret, owner)
    except InvalidTag:
        raise password_error(origin, protected=True, given=True) from None


def _cipher(password: bytes, salt: bytes) -> "AESGCM":
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

    return AESGCM(Scrypt(salt, length=32, n=2**17, r=8, p=1).derive(password))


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
