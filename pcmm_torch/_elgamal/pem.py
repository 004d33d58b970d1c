"""Keys on P-256 as PEM, and as objects of `cryptography`, which only a key's file needs.

Under a password, a private key is PKCS#8 with PBES2 (RFC 8018). `cryptography` reads this form, but
writes it only with 2,048 rounds, which lets a stolen file be tried against passwords some 300 times
faster.
"""

import base64
import hashlib
import secrets
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import ciphers, padding, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import algorithms, modes
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from .._errors import FormatError
from .._io.files import Buffer, encoding_of
from .._tensor.key_files import Hidden, password_error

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


def _locked(private_key_info: bytes, password: bytes) -> bytes:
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


def _text(data: Buffer) -> bytes:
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


def point_of(key: ec.EllipticCurvePublicKey, origin: str) -> bytes:
    _require_p256(key, origin)
    return key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


def scalar_of(key: ec.EllipticCurvePrivateKey, origin: str) -> bytes:
    _require_p256(key, origin)
    return Hidden(key.private_numbers().private_value.to_bytes(32))


def write_public(point: bytes) -> bytes:
    key = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def write_secret(scalar: bytes, password: bytes | None) -> bytes:
    key = ec.derive_private_key(int.from_bytes(scalar), ec.SECP256R1())
    encoding = Encoding.DER if password else Encoding.PEM
    clear = Hidden(key.private_bytes(encoding, PrivateFormat.PKCS8, serialization.NoEncryption()))
    return _locked(clear, password) if password else bytes(clear)


def read_public(data: Buffer, origin: str, *, is_secret: bool) -> bytes:
    """The key's point. `is_secret` says that the data is known to be a secret key of any form."""
    text = _text(data)
    if is_secret or b"PRIVATE KEY-----" in text:
        raise FormatError(
            f"{origin} holds a secret key, where a public key is needed. Share only what "
            "key.public_key.save(path) writes."
        )
    try:
        key: Any = serialization.load_pem_public_key(text)
    except (ValueError, UnsupportedAlgorithm):
        raise FormatError(
            f"{origin} is not a whole PEM public key. Give what key.public_key.save wrote."
        ) from None
    return point_of(key, origin)


def read_secret(data: Buffer, password: bytes | None, origin: str, *, is_public: bool) -> bytes:
    """The key's scalar. `is_public` says that the data is known to be a public key of any form."""
    text: bytes = Hidden(_text(data))
    protected = b"BEGIN ENCRYPTED" in text or b",ENCRYPTED" in text
    try:
        key: Any = serialization.load_pem_private_key(text, password)
    except (TypeError, ValueError, UnsupportedAlgorithm) as error:
        if protected or isinstance(error, TypeError):
            raise password_error(origin, protected=protected, given=bool(password)) from None
        problem = "is not a whole PEM secret key"
        if is_public or b"PUBLIC KEY-----" in text:
            problem = "holds a public key, which cannot decrypt"
        raise FormatError(f"{origin} {problem}. Give what SecretKey.save wrote.") from None
    return scalar_of(key, origin)
