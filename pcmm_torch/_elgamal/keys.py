"""The public and secret keys of EC-ElGamal, and their files.

On P-256 those are PEM. GLS254 has no OID, so its keys go in this package's own container.
"""

import functools
import secrets
from typing import TYPE_CHECKING, Self

import numpy as np

from .._errors import FormatError
from .._io.container import Container, pack, unpack
from .._io.files import Buffer, KeyKind, kind_of_key
from .._io.plain import Integers
from .._pickles import pickled
from .._plan.scheme import DEFAULT_CURVE, Cipher
from .._tensor.key_files import Hidden, restore_secret, store_secret
from .._tensor.keys import BasePublicKey, BaseSecretKey
from .points import GLS254, P256, Curve, ElGamal, curve_named

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric import ec

_PUBLIC_FORMAT = "pcmm.elgamal.public"
_SECRET_FORMAT = "pcmm.elgamal.secret"
_VERSION = 1
_ORDERS = {
    P256: 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551,
    GLS254: 2**253 + 83877821160623817322862211711964450037,
}


def _contained(data: Buffer) -> KeyKind | None:
    """What the data says that it is, if that is a key of EC-ElGamal in a container."""
    raw = bytes(memoryview(data))
    kind = kind_of_key(raw) if raw[8:9] == b"{" else None
    return kind if kind and kind.scheme == "elgamal" else None


def _scheme_of(curve: Curve, point: bytes) -> ElGamal:
    try:
        finite = len(point) == curve.point_bytes and curve.decode(np.frombuffer(point, "u1")).any()
    except FormatError:
        finite = False
    if not finite:
        raise ValueError(f"it is no point of {curve.name}, or is the neutral one")
    return ElGamal(curve, point)


@pickled
class PublicKey(BasePublicKey):
    """An EC-ElGamal public key. On P-256 its file is SubjectPublicKeyInfo in PEM."""

    _scheme: ElGamal

    def __init__(self, key: "ec.EllipticCurvePublicKey") -> None:
        from . import pem

        self._scheme = ElGamal(P256, pem.point_of(key, "the argument"))

    @classmethod
    def _of(cls, scheme: ElGamal) -> Self:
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
            return cls._of(_scheme_of(GLS254, container.hex("public_key")))
        except ValueError as error:
            raise container.error("public_key", f"is not a key ({error})") from None

    def to_bytes(self) -> bytes:
        if self._scheme.curve is GLS254:
            return pack(_PUBLIC_FORMAT, _VERSION, self._fields(), {})
        from . import pem

        return pem.write_public(self._scheme.key_bytes)

    @classmethod
    def _parse(cls, data: Buffer, origin: str) -> Self:
        if (kind := _contained(data)) and not kind.secret:
            return cls._restore(unpack(data, _PUBLIC_FORMAT, _VERSION, origin=origin))
        from . import pem

        return cls._of(ElGamal(P256, pem.read_public(data, origin, is_secret=kind is not None)))

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def _from_key_bytes(point: bytes) -> "PublicKey":
        for curve in (P256, GLS254):
            if len(point) == curve.point_bytes:
                return PublicKey._of(_scheme_of(curve, point))
        raise ValueError(f"it has {len(point)} bytes, not 33 for P-256 or 32 for GLS254")


class SecretKey(BaseSecretKey):
    """An EC-ElGamal secret key. On P-256 its file is PKCS#8 in PEM."""

    def __init__(self, key: "ec.EllipticCurvePrivateKey") -> None:
        from . import pem

        self._take(P256, pem.scalar_of(key, "the argument"))

    def _take(self, curve: Curve, scalar: bytes) -> None:
        self._scalar = Hidden(scalar)
        self._public_key = PublicKey._of(ElGamal.of_secret(curve, self._scalar))

    @classmethod
    def _of(cls, curve: Curve, scalar: bytes) -> Self:
        key = cls.__new__(cls)
        key._take(curve, scalar)
        return key

    @classmethod
    def generate(cls, *, curve: str = DEFAULT_CURVE) -> Self:
        """A new key, from the operating system's randomness.

        `curve` is "p256", which is in the standards, or "gls254", which is in none and is about
        twice as fast on most CPUs. `pcmm bench` shows the gain on this one.
        """
        group = curve_named(curve)
        return cls._of(group, Hidden((1 + secrets.randbelow(_ORDERS[group] - 1)).to_bytes(32)))

    @property
    def public_key(self) -> PublicKey:
        return self._public_key

    def _decrypt(self, cipher: Cipher, bound: int) -> Integers:
        return self._public_key._scheme.decrypt(self._scalar, cipher, bound)

    def _serialize(self, password: bytes | None) -> bytes:
        if (scheme := self._public_key._scheme).curve is GLS254:
            fields, arrays = store_secret(self._scalar, password, scheme.key_bytes)
            return pack(_SECRET_FORMAT, _VERSION, self._public_key._fields() | fields, arrays)
        from . import pem

        return pem.write_secret(self._scalar, password)

    @classmethod
    def _restore(cls, container: Container, password: bytes | None, origin: str) -> Self:
        public = PublicKey._restore(container)
        scalar = Hidden(restore_secret(container, password, public._scheme.key_bytes, origin))
        in_range = len(scalar) == 32 and 0 < int.from_bytes(scalar) < _ORDERS[GLS254]
        if not in_range or (key := cls._of(GLS254, scalar)).public_key != public:
            raise container.error("secret", "is not the one that goes with the public key")
        return key

    @classmethod
    def _parse(cls, data: Buffer, password: bytes | None, origin: str) -> Self:
        if (kind := _contained(data)) and kind.secret:
            container = unpack(data, _SECRET_FORMAT, _VERSION, origin=origin)
            return cls._restore(container, password, origin)
        from . import pem

        return cls._of(P256, pem.read_secret(data, password, origin, is_public=kind is not None))


def curve_of(key: SecretKey) -> Curve:
    return key.public_key._scheme.curve
