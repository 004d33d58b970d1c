"""SEAL's BFV, tuned for products with plain matrices.

SEAL checks the parameters, makes the key and does every number-theoretic transform, which is where
most of the time goes. It runs as TenSEAL builds it, without Intel's HEXL. The rest is in bfv.c,
because SEAL's own calls do more than this job needs: they reduce after each term of an inner
product, take requests out of NTT form and back, draw random bytes from BLAKE2 and not AES, and
pass every message through zstd and a file. The scheme is the same: SEAL decrypts the replies.
"""

import ctypes
import functools
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from tenseal import sealapi as seal
from tenseal.sealapi.util import NTTTables

from pcmm_torch.cli.bench.workloads import Matrix, Shape

Words = NDArray[np.uint64]

SEED_BYTES = 16
SPARE_WORDS = 16
TILE = 64
_RADIX = 2**64


class _Prime(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("value", "bits", "inverse", "radix", "delta")),
        ("tables", ctypes.c_void_p),
    )


class _Ring(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_size_t) for name in ("degree", "prime_count")),
        ("primes", _Prime * 2),
        *((name, ctypes.c_uint64) for name in ("plain_bits", "remainder", "switcher")),
        *((name, ctypes.c_size_t) for name in ("rows", "inner", "columns")),
        ("secret", ctypes.c_void_p),
    )


@functools.cache
def _loops() -> ctypes.CDLL:
    """bfv.c, compiled for this CPU and linked to the SEAL that is in TenSEAL's bindings."""
    bindings = sys.modules[seal.SEALContext.__module__].__file__
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "bfv.so")
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-fno-semantic-interposition"]
        subprocess.run(["cc", *flags, source, bindings, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def _argument(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return ctypes.byref(ctypes.c_char.from_buffer(value))  # which refuses one with gaps
    return ctypes.c_size_t(value) if isinstance(value, int) else value


def _address(instance: Any) -> int | None:
    """Of the C++ object behind one of pybind11's, which keeps it just after Python's header."""
    return ctypes.c_void_p.from_address(id(instance) + object.__basicsize__).value


class Stream:
    """Random words from a seed, by AES in counter mode."""

    def __init__(self, seed: bytes | None = None) -> None:
        self.seed = seed or os.urandom(SEED_BYTES)
        self._cipher = Cipher(algorithms.AES(self.seed), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> bytes:
        return self._cipher.update(bytes(8 * count))


class Bfv:
    """A secret key, and the steps of a product that is cut into blocks of one shape.

    Ciphertexts are arrays in NTT form, indexed by polynomial, prime and residue.
    """

    def __init__(self, moduli: list[seal.Modulus], degree: int, bound: int, block: Shape) -> None:
        """`bound` is the largest result, and `block` is as in packed_seal.py."""
        self.degree, self.block, self.primes = degree, block, [m.value() for m in moduli]
        self.plain_modulus = 2 ** (bound.bit_length() + 1)
        self.widths = [math.ceil(prime.bit_length() / 8) for prime in self.primes]
        self.random = Stream()

        parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.BFV)
        parameters.set_poly_modulus_degree(degree)
        parameters.set_coeff_modulus(moduli)
        parameters.set_plain_modulus(self.plain_modulus)
        self.context = seal.SEALContext(parameters, True, seal.SEC_LEVEL_TYPE.TC128)
        self.secret_key = seal.KeyGenerator(self.context).secret_key()
        residues = map(self.secret_key.data().data, range(len(moduli) * degree))
        self._secret = np.fromiter(residues, np.uint64)
        self._tables = [NTTTables(degree.bit_length() - 1, m) for m in moduli]
        self._ring = ctypes.pointer(self._describe())
        self.call("to_factors", self._secret, 1)

    def _describe(self) -> _Ring:
        delta, remainder = divmod(math.prod(self.primes), self.plain_modulus)
        first, *others = self.primes
        ring = _Ring(
            degree=self.degree,
            prime_count=len(self.primes),
            plain_bits=self.plain_modulus.bit_length() - 1,
            remainder=remainder,
            switcher=pow(math.prod(others), -1, first) * _RADIX % first,
            secret=self._secret.ctypes.data,
        )
        ring.rows, ring.inner, ring.columns = self.block
        for index, (prime, tables) in enumerate(zip(self.primes, self._tables, strict=True)):
            ring.primes[index] = _Prime(
                value=prime,
                bits=prime.bit_length(),
                inverse=pow(prime, -1, _RADIX),
                radix=_RADIX**2 % prime,
                delta=delta * _RADIX % prime,
                tables=_address(tables),
            )
        return ring

    def call(self, function: str, *arguments: Any) -> None:
        """Run a function of bfv.c."""
        getattr(_loops(), function)(self._ring, *map(_argument, arguments))

    def ciphertexts(self, *shape: int) -> Words:
        return np.zeros((*shape, 2, len(self.primes), self.degree), np.uint64)

    def factors(self, polynomials: Matrix) -> Words:
        """From coefficients indexed by band, term and power, in the order of `inner_products`."""
        bands, depth, length = polynomials.shape
        if depth * max(self.primes) >= _RADIX:
            raise ValueError(f"an inner product of {depth} terms would overflow 128 bits")
        padded = np.zeros(self.degree, np.int64)
        residues = np.empty((bands * depth, len(self.primes), self.degree), np.uint64)
        for coefficients, out in zip(polynomials.reshape(-1, length), residues, strict=True):
            padded[:length] = coefficients
            self.call("transform", padded, out)
        self.call("to_factors", residues, len(residues))
        return np.ascontiguousarray(residues.reshape(bands, depth, -1, TILE).transpose(2, 0, 3, 1))

    def encrypt(self, blocks: Matrix) -> list[bytes]:
        """Under the secret key: one seed for every c1, and then each block's c0."""
        seeded = Stream()
        request, out = [seeded.seed], np.empty(self.degree * sum(self.widths), np.uint8)
        for block in blocks:
            self.call("encrypt_block", block, self._c1(seeded), self.random.words(self.degree), out)
            request.append(out.tobytes())
        return request

    def receive(self, request: list[bytes], out: Words) -> None:
        seed, *messages = request
        seeded = Stream(seed)
        for message, cipher in zip(messages, out, strict=True):
            self.call("receive_block", message, self._c1(seeded), cipher)

    def _c1(self, seeded: Stream) -> bytes:
        return seeded.words(len(self.primes) * (self.degree + SPARE_WORDS))
