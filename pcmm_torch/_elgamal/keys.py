"""Public and secret keys: what those of every scheme do, and those of EC-ElGamal on P-256."""

import abc
import functools
import hashlib
import os
from typing import Any, Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from .._errors import FormatError, KeyMismatchError
from .._io.container import Buffer, StrPath, write_atomically
from .._io.limits import check_limit
from .._io.plain import Integers, describe_integer
from .._io.text import encoding_of
from .._scheme.scheme import Cipher, Scheme
from .._scheme.secret import Hidden, Secret, password_error, read_key_file
from .._tensor.fixed_point import from_fixed_point, to_fixed_point
from .._tensor.tensor import EncryptedTensor, require_encrypted
from . import pkcs8
from . import points as _p256
from .scheme import ElGamal

_GIANT_STRIDE = 2**23  # how much of a bound one giant step covers, with the largest table


class BasePublicKey(abc.ABC):
    """Encrypts, and cannot decrypt."""

    _scheme: Scheme

    def encrypt(
        self, x: object, *, max_abs: object = None, bits: int = 12, clip: bool = False
    ) -> EncryptedTensor:
        """Encrypt a tensor, an array or a list.

        `max_abs` is the largest magnitude that `x` may hold: a number, or a tensor that broadcasts
        to `x`. It is public, so state it from what the data means, not from the data. Floats are
        rounded to `bits` signed bits of that range. Integers are kept exactly, and those of 8 or 16
        bits need no `max_abs`. A value out of range is a `RangeError`, or with `clip` is clamped.
        """
        if isinstance(x, EncryptedTensor):
            raise TypeError("x is already encrypted; give encrypt a plain tensor")
        fixed = to_fixed_point(x, max_abs, bits, clip, self._scheme.max_bound)
        cipher = self._scheme.encrypt(fixed.integers.ravel(), fixed.bound)
        return EncryptedTensor(
            self, cipher, fixed.integers.shape, fixed.scale, fixed.bound, fixed.dtype, fresh=True
        )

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
        if x.public_key != self.public_key:
            raise KeyMismatchError(
                f"the tensor was encrypted for {x.public_key}, but this is the secret key of "
                f"{self.public_key}. Use the secret key that belongs to the first."
            )
        integers = self._decrypt(x._cipher, x.bound).reshape(x.shape)
        return from_fixed_point(integers, x._scale, x.dtype)

    @abc.abstractmethod
    def _decrypt(self, cipher: Cipher, bound: int) -> Integers:
        """int64 exactly when the bound fits it."""

    def __repr__(self) -> str:
        return f"SecretKey(for {self.public_key})"


def giant_steps(count: int, bound: int) -> int:
    """The work of finding `count` logarithms within ±`bound`."""
    return count * (bound // _GIANT_STRIDE + 1)


def check_search(count: int, bound: int) -> None:
    """Refuse a decryption that is past the limit on work."""
    steps = giant_steps(count, bound)
    check_limit(
        "max_giant_steps",
        steps,
        f"decrypting {count} values with a bound of {describe_integer(bound)} takes {steps} giant "
        "steps",
        "Use fewer bits, decrypt a slice at a time",
    )


def _pem_text(data: Buffer) -> bytes:
    """PEM as `cryptography` reads it, after an editor, an e-mail or PowerShell has had it."""
    raw = bytes(memoryview(data))
    lines = raw.decode(encoding_of(raw), errors="replace").splitlines()
    return "".join(f"{line.strip()}\n" for line in lines).encode()


def _require_p256(key: object, origin: str) -> None:
    curve = getattr(key, "curve", None)
    if not isinstance(curve, ec.SECP256R1):
        found = f"on the curve {curve.name}" if curve else f"of type {type(key).__name__}"
        raise FormatError(
            f"{origin} holds a key {found}, not on P-256. Make one with SecretKey.generate()."
        )


class PublicKey(BasePublicKey):
    """An EC-ElGamal public key on P-256. Its file is SubjectPublicKeyInfo in PEM."""

    def __init__(self, key: ec.EllipticCurvePublicKey) -> None:
        _require_p256(key, "the argument")
        self._key = key
        self._scheme = ElGamal(
            key.public_bytes(pem.Encoding.X962, pem.PublicFormat.CompressedPoint)
        )

    def to_bytes(self) -> bytes:
        return self._key.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)

    @classmethod
    def _parse(cls, data: Buffer, origin: str) -> Self:
        text = _pem_text(data)
        if b"PRIVATE KEY-----" in text:
            raise FormatError(
                f"{origin} holds a secret key, where a public key is needed. Share only what "
                "key.public_key.save(path) writes."
            )
        try:
            key: Any = pem.load_pem_public_key(text)
        except (ValueError, UnsupportedAlgorithm):
            raise FormatError(
                f"{origin} is not a whole PEM public key. Give what key.public_key.save wrote."
            ) from None
        _require_p256(key, origin)
        return cls(key)

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def _from_key_bytes(point: bytes) -> "PublicKey":
        if len(point) != 33:
            raise ValueError(f"it has {len(point)} bytes, not 33")
        return PublicKey(ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point))


class SecretKey(BaseSecretKey):
    """An EC-ElGamal secret key on P-256. Its file is PKCS#8 in PEM."""

    def __init__(self, key: ec.EllipticCurvePrivateKey) -> None:
        _require_p256(key, "the argument")
        self._key = key
        self._scalar = Hidden(key.private_numbers().private_value.to_bytes(32, "big"))
        self._public_key = PublicKey(key.public_key())

    @classmethod
    def generate(cls) -> Self:
        """A new key, from the operating system's randomness."""
        return cls(ec.generate_private_key(ec.SECP256R1()))

    @property
    def public_key(self) -> PublicKey:
        return self._public_key

    def _decrypt(self, cipher: Cipher, bound: int) -> Integers:
        check_search(len(cipher), bound)
        return _p256.decrypt(self._scalar, cipher, bound)

    def _serialize(self, password: bytes | None) -> bytes:
        encoding = pem.Encoding.DER if password else pem.Encoding.PEM
        clear = Hidden(
            self._key.private_bytes(encoding, pem.PrivateFormat.PKCS8, pem.NoEncryption())
        )
        return pkcs8.locked(clear, password) if password else bytes(clear)

    @classmethod
    def _parse(cls, data: Buffer, password: bytes | None, origin: str) -> Self:
        text = _pem_text(data)
        protected = b"BEGIN ENCRYPTED" in text or b",ENCRYPTED" in text
        try:
            key: Any = pem.load_pem_private_key(text, password)
        except (TypeError, ValueError, UnsupportedAlgorithm) as error:
            if protected or isinstance(error, TypeError):
                raise password_error(origin, protected=protected, given=bool(password)) from None
            public = b"PUBLIC KEY-----" in text
            problem = (
                "holds a public key, which cannot decrypt"
                if public
                else "is not a whole PEM secret key"
            )
            raise FormatError(f"{origin} {problem}. Give what SecretKey.save wrote.") from None
        _require_p256(key, origin)
        return cls(key)
