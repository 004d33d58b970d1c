"""A private key under a password: PKCS#8 with PBES2 (RFC 8018), in PEM.

`cryptography` reads this form, but writes it only with 2,048 rounds, which lets a stolen file be
tried against passwords some 300 times faster.
"""

import base64
import hashlib
import secrets

from cryptography.hazmat.primitives import padding
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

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
    padder, cipher = padding.PKCS7(128).padder(), Cipher(algorithms.AES(key), modes.CBC(iv))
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
