"""Paillier keys: making them, decrypting, their files, and ciphertexts to and from `phe`."""

import functools
import math
import secrets
from fractions import Fraction
from typing import Any, Self

import gmpy2
import numpy as np

from .._errors import DecryptionError, KeyMismatchError, RangeError, UnsupportedError
from .._io.container import Container, pack, unpack
from .._io.extras import require
from .._io.files import Buffer
from .._io.limits import check_bound, describe_integer
from .._io.plain import INT64_MAX, Integers, check_integer, peak, widen
from .._pickles import pickled
from .._plan.scheme import Cipher
from .._tensor.arithmetic import multiply_integers
from .._tensor.key_files import restore_secret, store_secret
from .._tensor.keys import BasePublicKey, BaseSecretKey
from .._tensor.scales import checked_scale, stated_range
from .._tensor.tensor import EncryptedTensor, require_encrypted
from ._arithmetic import SAFE_BITS, Paillier, as_objects, powers

_PUBLIC_FORMAT = "pcmm.paillier.public"
_SECRET_FORMAT = "pcmm.paillier.secret"
_VERSION = 1

_MIN_BITS = 512  # a key under SAFE_BITS opens, so that what it once encrypted can be read
_MAX_BITS = 8192
_SIEVED = 2**18


@pickled
class PublicKey(BasePublicKey):
    """A Paillier public key: the modulus `n`, with the generator n + 1."""

    _scheme: Paillier

    def __init__(self, n: int) -> None:
        if n < 0 or n % 2 == 0 or not _MIN_BITS <= n.bit_length() <= _MAX_BITS:
            raise ValueError(
                f"a Paillier modulus must be positive, odd, and of {_MIN_BITS} to {_MAX_BITS} "
                f"bits; this is {'odd' if n % 2 else 'even'} and of {n.bit_length()}"
            )
        if flaw := _flaw(n):
            raise ValueError(
                f"this Paillier modulus {flaw}, and so protects nothing; make a key with "
                "paillier.SecretKey.generate"
            )
        self._n = int(n)
        self._scheme = Paillier(self._n)

    @property
    def n(self) -> int:
        return self._n

    @property
    def bits(self) -> int:
        return self._scheme.key_bits

    @classmethod
    def from_phe(cls, public_key: Any) -> Self:
        """The same key as a `phe.PaillierPublicKey`."""
        if not hasattr(public_key, "nsquare"):
            raise TypeError(f"expected a phe.PaillierPublicKey, not {type(public_key).__name__}")
        return cls(int(public_key.n))

    def to_phe(self) -> Any:
        """This key as a `phe.PaillierPublicKey`."""
        return import_phe().PaillierPublicKey(self._n)

    def to_bytes(self) -> bytes:
        return pack(_PUBLIC_FORMAT, _VERSION, {"n": self._scheme.key_bytes.hex()}, {})

    @classmethod
    def _parse(cls, data: Buffer, origin: str) -> Self:
        return cls._restore(unpack(data, _PUBLIC_FORMAT, _VERSION, origin=origin))

    @classmethod
    def _restore(cls, container: Container) -> Self:
        n = int.from_bytes(container.hex("n"))
        try:
            return cls(n)
        except ValueError as error:
            raise container.error("n", f"is not a key ({error})") from None

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def _from_key_bytes(n: bytes) -> "PublicKey":
        return PublicKey(int.from_bytes(n))


class SecretKey(BaseSecretKey):
    """A Paillier secret key: the two primes of the modulus."""

    def __init__(self, p: int, q: int) -> None:
        self._public_key = PublicKey(p * q)
        if p == q or not (gmpy2.is_prime(p) and gmpy2.is_prime(q)):
            raise ValueError("a Paillier secret key is two different primes, and these are not")
        if math.gcd(p * q, (p - 1) * (q - 1)) != 1:
            raise ValueError("one prime divides the other less one, so they make no Paillier key")
        self._p, self._q = sorted((int(p), int(q)))

    @classmethod
    def generate(cls, *, bits: int = 3072) -> Self:
        """A new key with a modulus of exactly `bits` bits. 3072 matches the strength of P-256."""
        if check_integer("bits", bits, SAFE_BITS, _MAX_BITS) % 2:
            raise ValueError(f"bits must be even, not {bits}")
        return cls(_random_prime(bits // 2), _random_prime(bits // 2))

    @classmethod
    def from_phe(cls, private_key: Any) -> Self:
        """The same key as a `phe.PaillierPrivateKey`."""
        if not hasattr(private_key, "psquare"):
            raise TypeError(f"expected a phe.PaillierPrivateKey, not {type(private_key).__name__}")
        return cls(int(private_key.p), int(private_key.q))

    def to_phe(self) -> Any:
        """This key as a `phe.PaillierPrivateKey`."""
        return import_phe().PaillierPrivateKey(self._public_key.to_phe(), self._p, self._q)

    @property
    def public_key(self) -> PublicKey:
        return self._public_key

    def _open(self, cipher: Cipher) -> list[int]:
        """Apart from `_decrypt`, so that the primes are not among the locals of its error."""
        p, q, n = self._p, self._q, self._public_key.n
        lift = gmpy2.invert(p, q)
        pairs = zip(_residues(cipher, p, q), _residues(cipher, q, p), strict=True)
        unsigned = (int(low + (high - low) * lift % q * p) for low, high in pairs)
        return [value - n if value > n // 2 else value for value in unsigned]

    def _decrypt(self, cipher: Cipher, bound: int) -> Integers:
        values = self._open(cipher)
        if any(abs(value) > bound for value in values):
            raise DecryptionError(
                f"a ciphertext holds no integer within its bound of ±{describe_integer(bound)}. It "
                "was altered, or its max_abs was understated; get it again from its sender."
            )
        return np.array(values, np.int64) if bound <= INT64_MAX else as_objects(values)

    def _serialize(self, password: bytes | None) -> bytes:
        modulus = self._public_key._scheme.key_bytes
        fields, arrays = store_secret(self._p.to_bytes(len(modulus)), password, modulus)
        return pack(_SECRET_FORMAT, _VERSION, fields | {"n": modulus.hex()}, arrays)

    @classmethod
    def _parse(cls, data: Buffer, password: bytes | None, origin: str) -> Self:
        container = unpack(data, _SECRET_FORMAT, _VERSION, origin=origin)
        n = PublicKey._restore(container).n
        p = int.from_bytes(restore_secret(container, password, container.hex("n"), origin))
        if not p or n % p:
            raise container.error("secret", "does not divide n")
        try:
            return cls(p, n // p)
        except ValueError as error:
            raise container.error("secret", f"is not a key ({error})") from None


@functools.cache
def _small_primes() -> Any:
    return gmpy2.primorial(_SIEVED)


def _flaw(n: int) -> str | None:
    """Why `n` is factored at once, if it is. To find no reason does not show that it is strong."""
    if gmpy2.gcd(n, _small_primes()) != 1:
        return f"has a factor below {_SIEVED:,}"
    if gmpy2.is_power(n):
        return "is a perfect power"
    if gmpy2.is_square((gmpy2.isqrt(n) + 1) ** 2 - n):  # the first step of Fermat's method
        return "has two factors that are nearly equal"
    return "is a prime" if gmpy2.is_strong_prp(n, 2) else None


def _residues(cipher: Cipher, prime: int, other: int) -> list[Any]:
    """The plaintexts modulo one prime: c**(p - 1) is 1 - m·q·p modulo p²."""
    factor = gmpy2.invert(-other, prime)
    raised = powers(cipher.tolist(), prime - 1, prime**2)
    return [(power - 1) // prime * factor % prime for power in raised]


def _random_prime(bits: int) -> int:
    """With the top two bits set, the product of two has exactly twice the bits."""
    while not gmpy2.is_prime(candidate := secrets.randbits(bits) | 3 << (bits - 2) | 1, 40):
        pass
    return candidate


def import_phe() -> Any:
    require(None, "phe", purpose="passing keys or numbers to phe")
    import phe

    return phe


_BASE = Fraction(16)
_LEAST_EXPONENT = -255  # the least power of 16 that float64 holds in full


def from_phe(numbers: Any, *, max_abs: object) -> EncryptedTensor:
    """A `phe.EncryptedNumber`, or nested lists or an array of them, as one tensor.

    `max_abs` is the largest magnitude that they may hold. It cannot be checked until decryption.
    The result holds integers if no exponent is negative, and otherwise float64.
    """
    array = np.asarray(numbers, dtype=object)
    if not array.size:
        raise ValueError("from_phe needs at least one number, to learn the public key")
    items = array.ravel().tolist()
    for item in items:
        if not isinstance(item, import_phe().EncryptedNumber):
            raise TypeError(
                f"from_phe takes phe.EncryptedNumbers in rows of equal length, but found a "
                f"{type(item).__name__}"
            )
        if item.public_key != items[0].public_key:
            raise KeyMismatchError("the numbers are under different public keys; use a single key")
    key = PublicKey.from_phe(items[0].public_key)
    exponents = [int(item.exponent) for item in items]
    least = min(0, *exponents)
    if least < _LEAST_EXPONENT or 4 * (max(exponents) - least) > key.bits:
        raise RangeError(
            "the numbers' exponents are too far apart, or too low, to share one scale. "
            "Encrypt them with phe's precision= option."
        )
    stated = stated_range(max_abs, array.shape)
    largest = Fraction(max(stated.ravel().tolist())) / _BASE**least
    # phe rounds to the nearest step of each number's own exponent, which may be away from zero.
    slack = 16 ** (min(max(exponents), 0) - least) // 2
    bound = math.ceil(largest) + slack if least else math.floor(largest)
    check_bound(bound, key._scheme.max_bound, "these numbers, on one scale,")
    cipher = key._scheme.checked(item.ciphertext(be_secure=False) for item in items)
    cipher = key._scheme.multiply(cipher, as_objects(16 ** (e - least) for e in exponents))
    scale = checked_scale(np.array(float(_BASE**least)))
    return EncryptedTensor(key, cipher, array.shape, scale, bound, "float64" if least else "int64")


def _exact_encoding(scale: float) -> tuple[int, int]:
    """The integer and the exponent of 16 whose product is `scale`, as every float has."""
    numerator, denominator = scale.as_integer_ratio()
    exponent = -(denominator.bit_length() - 1) // 4
    return numerator * 16**-exponent // denominator, exponent


def to_phe(x: EncryptedTensor) -> Any:
    """A tensor as re-randomised `phe.EncryptedNumber`s, in nested lists of its shape.

    A scale that is no power of 16 is multiplied in exactly, which takes up to 56 bits of range.
    """
    key = require_encrypted(x, "to_phe").public_key
    if not isinstance(key, PublicKey):
        raise UnsupportedError(
            f"phe reads only Paillier ciphertexts, and this tensor is encrypted for {key}. Encrypt "
            "with a key from pcmm_torch.paillier."
        )
    phe_key = key.to_phe()
    encoding = np.frompyfunc(_exact_encoding, 1, 2)(x._scale)
    factors, exponents = (np.asarray(part, dtype=object) for part in encoding)
    if (bound := x.bound * peak(factors)) > phe_key.max_int:
        raise RangeError(
            f"phe would be given integers up to {describe_integer(bound)}, and it decodes only "
            "those up to n / 3. Lower the bits, or use a larger key."
        )
    cipher = multiply_integers(x, widen(factors))._outgoing().cipher
    pairs = zip(cipher, np.broadcast_to(exponents, x.shape).flat, strict=True)
    numbers = (import_phe().EncryptedNumber(phe_key, int(c), exponent) for c, exponent in pairs)
    return as_objects(numbers).reshape(x.shape).tolist()
