"""The public and secret keys of EC-ElGamal, and their files.

On P-256 those are PEM. Under a password, a private key is PKCS#8 with PBES2 (RFC 8018).
`cryptography` reads this form, but writes it only with 2,048 rounds, which lets a stolen file be
tried against passwords some 300 times faster.

GLS254 has no OID, so its keys go in this package's own container.
"""

import base64
import functools
import hashlib
import secrets
from typing import Any, Self

import numpy as np
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import ciphers, padding
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import algorithms, modes

from .._errors import FormatError
from .._io.container import Container, pack, unpack
from .._io.files import Buffer, KeyKind, encoding_of, kind_of_key
from .._io.plain import Integers
from .._pickles import pickled
from .._plan.scheme import DEFAULT_CURVE, Cipher
from .._tensor.key_files import Hidden, password_error, restore_secret, store_secret
from .._tensor.keys import BasePublicKey, BaseSecretKey
from .points import GLS254, P256, Curve, ElGamal, curve_named

_PUBLIC_FORMAT = "pcmm.elgamal.public"
_SECRET_FORMAT = "pcmm.elgamal.secret"
_VERSION = 1
_GLS254_ORDER = 2**253 + 83877821160623817322862211711964450037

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


def _contained(data: Buffer) -> KeyKind | None:
    """What the data says that it is, if that is a key of EC-ElGamal in a container."""
    raw = bytes(memoryview(data))
    kind = kind_of_key(raw) if raw[8:9] == b"{" else None
    return kind if kind and kind.scheme == "elgamal" else None


def _gls254_scheme(point: bytes) -> ElGamal:
    try:
        finite = (
            len(point) == GLS254.point_bytes and GLS254.decode(np.frombuffer(point, np.uint8)).any()
        )
    except FormatError:
        finite = False
    if not finite:
        raise ValueError("it is no point of GLS254, or is the neutral one")
    return ElGamal(GLS254, point)


@pickled
class PublicKey(BasePublicKey):
    """An EC-ElGamal public key. On P-256 its file is SubjectPublicKeyInfo in PEM."""

    _scheme: ElGamal

    def __init__(self, key: ec.EllipticCurvePublicKey) -> None:
        _require_p256(key, "the argument")
        self._key = key
        point = key.public_bytes(pem.Encoding.X962, pem.PublicFormat.CompressedPoint)
        self._scheme = ElGamal(P256, point)

    @classmethod
    def _of(cls, scheme: ElGamal) -> Self:
        """A key on GLS254, which `cryptography` does not know."""
        key = cls.__new__(cls)
        key._scheme = scheme
        return key

    @property
    def curve(self) -> str:
        """The name of the key's curve: "p256" or "gls254"."""
        return self._scheme.curve.name

    def _fields(self) -> dict[str, str]:
        return {"curve": self.curve, "public_key": self._scheme.key_bytes.hex()}

    @classmethod
    def _restore(cls, container: Container) -> Self:
        container.choice("curve", [GLS254.name])
        try:
            return cls._of(_gls254_scheme(container.hex("public_key")))
        except ValueError as error:
            raise container.error("public_key", f"is not a key ({error})") from None

    def to_bytes(self) -> bytes:
        if self._scheme.curve is GLS254:
            return pack(_PUBLIC_FORMAT, _VERSION, self._fields(), {})
        return self._key.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)

    @classmethod
    def _parse(cls, data: Buffer, origin: str) -> Self:
        kind, text = _contained(data), _pem_text(data)
        if kind and not kind.secret:
            return cls._restore(unpack(data, _PUBLIC_FORMAT, _VERSION, origin=origin))
        if kind or b"PRIVATE KEY-----" in text:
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
        if len(point) == GLS254.point_bytes:
            return PublicKey._of(_gls254_scheme(point))
        if len(point) != P256.point_bytes:
            raise ValueError(f"it has {len(point)} bytes, not 33 for P-256 or 32 for GLS254")
        return PublicKey(ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point))


class SecretKey(BaseSecretKey):
    """An EC-ElGamal secret key. On P-256 its file is PKCS#8 in PEM."""

    def __init__(self, key: ec.EllipticCurvePrivateKey) -> None:
        _require_p256(key, "the argument")
        self._key = key
        self._scalar = Hidden(key.private_numbers().private_value.to_bytes(32, "big"))
        self._public_key = PublicKey(key.public_key())

    @classmethod
    def _on_gls254(cls, scalar: bytes) -> Self:
        key = cls.__new__(cls)
        key._scalar = Hidden(scalar)
        key._public_key = PublicKey._of(ElGamal.of_secret(GLS254, scalar))
        return key

    @classmethod
    def generate(cls, *, curve: str = DEFAULT_CURVE) -> Self:
        """A new key, from the operating system's randomness.

        `curve` is "p256", which is in the standards, or "gls254", which is in none and is about
        twice as fast on most CPUs. `pcmm bench` shows the gain on this one.
        """
        if curve_named(curve) is GLS254:
            return cls._on_gls254(Hidden((1 + secrets.randbelow(_GLS254_ORDER - 1)).to_bytes(32)))
        return cls(ec.generate_private_key(ec.SECP256R1()))

    @property
    def public_key(self) -> PublicKey:
        return self._public_key

    def _decrypt(self, cipher: Cipher, bound: int) -> Integers:
        return self._public_key._scheme.decrypt(self._scalar, cipher, bound)

    def _serialize(self, password: bytes | None) -> bytes:
        if (scheme := self._public_key._scheme).curve is GLS254:
            fields, arrays = store_secret(self._scalar, password, scheme.key_bytes)
            return pack(_SECRET_FORMAT, _VERSION, self._public_key._fields() | fields, arrays)
        encoding = pem.Encoding.DER if password else pem.Encoding.PEM
        clear = Hidden(
            self._key.private_bytes(encoding, pem.PrivateFormat.PKCS8, pem.NoEncryption())
        )
        return locked(clear, password) if password else bytes(clear)

    @classmethod
    def _restore(cls, container: Container, password: bytes | None, origin: str) -> Self:
        public = PublicKey._restore(container)
        scalar = Hidden(restore_secret(container, password, public._scheme.key_bytes, origin))
        if len(scalar) != 32 or (key := cls._on_gls254(scalar)).public_key != public:
            raise container.error("secret", "is not the one that goes with the public key")
        return key

    @classmethod
    def _parse(cls, data: Buffer, password: bytes | None, origin: str) -> Self:
        kind = _contained(data)
        text: bytes = Hidden(_pem_text(data))
        if kind and kind.secret:
            container = unpack(data, _SECRET_FORMAT, _VERSION, origin=origin)
            return cls._restore(container, password, origin)
        protected = b"BEGIN ENCRYPTED" in text or b",ENCRYPTED" in text
        try:
            key: Any = pem.load_pem_private_key(text, password)
        except (TypeError, ValueError, UnsupportedAlgorithm) as error:
            if protected or isinstance(error, TypeError):
                raise password_error(origin, protected=protected, given=bool(password)) from None
            public = kind is not None or b"PUBLIC KEY-----" in text
            problem = (
                "holds a public key, which cannot decrypt"
                if public
                else "is not a whole PEM secret key"
            )
            raise FormatError(f"{origin} {problem}. Give what SecretKey.save wrote.") from None
        _require_p256(key, origin)
        return cls(key)


def curve_of(key: SecretKey) -> Curve:
    return key.public_key._scheme.curve
