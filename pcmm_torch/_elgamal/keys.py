"""The public and secret keys of EC-ElGamal on P-256."""

import functools
from typing import Any, Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from .._errors import FormatError
from .._io.atomic import Buffer
from .._io.plain import Integers
from .._io.text import encoding_of
from .._pickles import pickled
from .._scheme.scheme import Cipher
from .._scheme.secret import Hidden, password_error
from .._tensor.keys import BasePublicKey, BaseSecretKey
from . import pkcs8, points
from .points import ElGamal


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


@pickled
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
        return points.decrypt(self._scalar, cipher, bound)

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
