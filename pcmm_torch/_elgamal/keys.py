"""The public and secret keys of EC-ElGamal on P-256, and their PEM files.

Under a password, a private key is PKCS#8 with PBES2 (RFC 8018).

`cryptography` reads this form, but writes it only with 2,048 rounds, which lets a stolen file be
tried against passwords some 300 times faster.
"""

import base64
import functools
import hashlib
import secrets
from typing import Any, Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import ciphers, padding
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import algorithms, modes

from .._errors import FormatError
from .._io.files import Buffer, encoding_of
from .._io.plain import Integers
from .._pickles import pickled
from .._plan.scheme import Cipher
from .._tensor.key_files import Hidden, password_error
from .._tensor.keys import BasePublicKey, BaseSecretKey
from . import points
from .points import ElGamal

_ROUNDS = 600_000

_INTEGER, _OCTETS, _NULL, _OID, _SEQUENCE = 0x02, 0x04, 0x05, 0x06, 0x30
_PBES2 = "2a864886f70d01050d"
_PBKDF2 = "2a864886f70d01050c"
_HMAC_SHA256 = "2a864886f70d0209"
_AES_256_CBC = "60864801650304012a"


def _der(tag: int, *parts: bytes) -> bytes:
    """For content under 256 bytes."""
    content = b"".join(parts)
    return bytes([tag, *[0x81] * (len(content) > 127), len(content)]) + content


def _algorithm(name: str, parameters: bytes) -> bytes:
    return _der(_SEQUENCE, _der(_OID, bytes.fromhex(name)), parameters)


def locked(private_key_info: bytes, password: bytes) -> bytes:
    """The PEM of a P-256 key that is given as unencrypted PKCS#8 in DER."""
    salt, iv = secrets.token_bytes(16), secrets.token_bytes(16)
    key = hashlib.pbkdf2_hmac("sha256", password, salt, _ROUNDS)
    padder, cipher = padding.PKCS7(128).padder(), ciphers.Cipher(algorithms.AES(key), modes.CBC(iv))
    sealed = cipher.encryptor().update(padder.update(private_key_info) + padder.finalize())
    stretching = _der(
        _SEQUENCE,
        _der(_OCTETS, salt),
        _der(_INTEGER, _ROUNDS.to_bytes(3)),
        _algorithm(_HMAC_SHA256, _der(_NULL)),
    )
    scheme = _der(
        _SEQUENCE, _algorithm(_PBKDF2, stretching), _algorithm(_AES_256_CBC, _der(_OCTETS, iv))
    )
    text = base64.b64encode(_der(_SEQUENCE, _algorithm(_PBES2, scheme), _der(_OCTETS, sealed)))
    lines = [text[start : start + 64] for start in range(0, len(text), 64)]
    label = b"ENCRYPTED PRIVATE KEY-----"
    return b"\n".join([b"-----BEGIN " + label, *lines, b"-----END " + label, b""])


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
        return locked(clear, password) if password else bytes(clear)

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
