"""Microsoft SEAL, through `tenseal.sealapi`: the parameters, serialisation, and the machine.

SEAL's objects are decompressed here, within a cap, so that SEAL is never given compressed data.

SEAL would expand a few bytes without end. It would do so for any object nested in another, too,
so each is visited. The layouts are those of SEAL 4's `save_members`.
"""

import contextlib
import functools
import os
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray
from tenseal import sealapi

from .._errors import DecryptionError
from .._io.container import Container
from .._io.files import Buffer
from ._slots import SLOTS, Packed, route

# The magic number, the header's size and the major version; the compression; the object's size.
_HEADER = struct.Struct("<4sxBxxQ")
_SIGNATURE = b"\x5e\xa1\x10\x04"
_COMPRESSION_AT, _PLAIN, _ZSTD = 5, 0, 2
_COUNT = struct.Struct("<Q")

_MOST_GROWTH = 2  # real data is uniform in 50 or more bits of each 64, and grows by under 1.3
_READ_BYTES = 2**20
_FIELD_BYTES = {"Ciphertext": 73, "PublicKey": 73, "SecretKey": 48}  # before the coefficients
_PARAMETERS_BYTES = 32


def expanded(kind: str, data: Buffer) -> bytearray:
    """One of SEAL's objects with no compression in it, or a `ValueError` that says why not."""
    view = memoryview(data).cast("B")
    compression, members = _split(view)
    if _HEADER.size + len(members) != len(view) or compression not in (_PLAIN, _ZSTD):
        raise ValueError("its header does not fit it")
    plain = bytearray(view[: _HEADER.size])
    if compression == _ZSTD:
        _decompress(members, plain, _MOST_GROWTH * len(view))
        plain[_COMPRESSION_AT] = _PLAIN
        _COUNT.pack_into(plain, _HEADER.size - _COUNT.size, len(plain))
    else:
        plain += members
    _visit(kind, memoryview(plain))
    return plain


def _decompress(frames: memoryview, plain: bytearray, most: int) -> None:
    try:
        with zstandard.ZstdDecompressor().stream_reader(frames, read_across_frames=True) as reader:
            while chunk := reader.read(_READ_BYTES):
                plain += chunk
                if len(plain) > most:
                    raise ValueError(f"it expands to over {most:,} bytes, as no real one does")
    except zstandard.ZstdError as error:
        raise ValueError(f"it cannot be decompressed: {error}") from None


def _split(view: memoryview) -> tuple[int, memoryview]:
    """The compression and the members of the object with which `view` begins."""
    if len(view) >= _HEADER.size:
        signature, compression, size = _HEADER.unpack_from(view)
        if signature == _SIGNATURE and _HEADER.size <= size <= len(view):
            return compression, view[_HEADER.size : size]
    raise ValueError("it has no header of SEAL 4")


def _visit(kind: str, view: memoryview) -> memoryview:
    """Check the object with which `view` begins, and return what follows it."""
    compression, members = _split(view)
    if compression != _PLAIN:
        raise ValueError("a part of it is compressed a second time")
    if kind in _FIELD_BYTES:
        if rest := _visit("coefficients", members[_FIELD_BYTES[kind] :]):
            _visit("seed", rest)
    elif kind in ("RelinKeys", "GaloisKeys"):
        keys, rest = _count(members[_PARAMETERS_BYTES:])
        for _ in range(keys):
            parts, rest = _count(rest)
            for _ in range(parts):
                rest = _visit("PublicKey", rest)
    return view[_HEADER.size + len(members) :]


def _count(view: memoryview) -> tuple[int, memoryview]:
    """SEAL sets memory aside for a count before it reads what is counted."""
    if len(view) < _COUNT.size or (count := _COUNT.unpack_from(view)[0]) > 2 * SLOTS:
        raise ValueError("it has an impossible count of keys")
    return count, view[_COUNT.size :]


SCHEMES = ("bfv", "ckks")
PLAIN_MODULUS = 1073692673
CKKS_SCALE = 2.0**43

# 218 bits, the most that SEAL allows this degree at 128-bit security. Two primes hold a product,
# the third pays for masks, and the last is for key switching. The deepest circuit, SegLKS, leaves
# BFV about 15 bits of noise budget for its sums. CKKS has more use for quiet rotations, which a
# larger last prime gives.
_DEGREE = 2 * SLOTS
_PRIME_BITS = {"bfv": [55, 55, 55, 53], "ckks": [55, 55, 50, 58]}
PRODUCT_PRIMES = 2
ALL_PRIMES = 3

_CACHED_MASKS = 32


class Scheme:
    """One scheme's context, encoder and evaluator. It holds no key."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.exact = name == "bfv"
        parameters = sealapi.EncryptionParameters(getattr(sealapi.SCHEME_TYPE, name.upper()))
        parameters.set_poly_modulus_degree(_DEGREE)
        primes = sealapi.CoeffModulus.Create(_DEGREE, _PRIME_BITS[name])
        parameters.set_coeff_modulus(primes)
        if self.exact:
            parameters.set_plain_modulus(PLAIN_MODULUS)
        self.mask_prime: int = primes[PRODUCT_PRIMES].value()
        self.context = sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)
        self.evaluator = sealapi.Evaluator(self.context)
        encoder_type = sealapi.BatchEncoder if self.exact else sealapi.CKKSEncoder
        self._encoder = encoder_type(self.context)
        top = self.context.first_context_data()
        self._levels = {
            ALL_PRIMES: top.parms_id(),
            PRODUCT_PRIMES: top.next_context_data().parms_id(),
        }

    def encode(
        self, values: NDArray[Any], scale: float = CKKS_SCALE, primes: int = ALL_PRIMES
    ) -> Any:
        plain = sealapi.Plaintext()
        if self.exact:
            self._encoder.encode((values % PLAIN_MODULUS).tolist(), plain)
        else:
            self._encoder.encode(
                values.astype(np.float64).tolist(), self._levels[primes], scale, plain
            )
        return plain

    def encrypt(self, encryptor: Any, rows: NDArray[Any], primes: int) -> Packed:
        """`rows` has the first slots of one row, or on BFV of both."""
        values = np.pad(rows, [(0, 0), (0, SLOTS - rows.shape[1])]).ravel()
        plain = self.encode(values, primes=primes)
        if not self.exact:
            return _apply(encryptor.encrypt, plain)
        # BFV's own encrypt always takes every prime.
        zero = _apply(encryptor.encrypt_zero, self._levels[primes])
        return _apply(self.evaluator.add_plain, zero, plain)

    def decrypt(self, decryptor: Any, x: Packed) -> NDArray[Any]:
        """The rows of slots: two on BFV, and one of complex numbers on CKKS."""
        if self.exact and decryptor.invariant_noise_budget(x) == 0:
            raise DecryptionError(
                "a ciphertext's noise has overrun its value: it was altered, or not made by this "
                "job with this key's evaluation key"
            )
        plain = sealapi.Plaintext()
        decryptor.decrypt(x, plain)
        decode = self._encoder.decode_int64 if self.exact else self._encoder.decode_complex
        return np.array(decode(plain)).reshape(-1, SLOTS)

    def drop_primes(self, x: Packed, primes: int) -> Packed:
        while x.coeff_modulus_size() > primes:
            x = _apply(self.evaluator.mod_switch_to_next, x)
        return x

    def blind(self, x: Packed, keep: NDArray[np.bool_]) -> Packed:
        """Makes BFV's other slots uniform: they hold partial sums, which tell of the operands."""
        noise = (np.frombuffer(os.urandom(8 * SLOTS), np.uint64) % PLAIN_MODULUS).astype(np.int64)
        noise[: len(keep)][keep] = 0
        return _apply(self.evaluator.add_plain, x, self.encode(noise))

    def parse(self, kind: str, data: Buffer) -> Any:
        """One of SEAL's objects, by the name of its class. SEAL checks it against the context."""
        thing = getattr(sealapi, kind)()
        with _scratch_file() as path:
            path.write_bytes(expanded(kind, data))
            thing.load(self.context, str(path))
        return thing

    def read(self, kind: str, container: Container, name: str, data: Buffer | None = None) -> Any:
        """`parse` for an array of a container, or for the `data` that was unlocked from it."""
        if data is None:
            data = container.array(name, np.uint8, (None,)).data
        try:
            return self.parse(kind, data)
        except (RuntimeError, ValueError, IndexError, OverflowError, MemoryError) as error:
            raise container.error(name, f"is not a {kind} for {self.name} ({error})") from None


scheme_named = functools.cache(Scheme)


def serialize(thing: Any) -> NDArray[np.uint8]:
    with _scratch_file() as path:
        thing.save(str(path))
        return np.frombuffer(path.read_bytes(), np.uint8)


def galois_element(step: int) -> int:
    return pow(3, step % SLOTS, 2 * _DEGREE)


@contextlib.contextmanager
def _scratch_file() -> Iterator[Path]:
    """The binding saves and loads by path only. On Linux, that path never touches a disk."""
    if hasattr(os, "memfd_create") and Path("/proc/self/fd").is_dir():
        descriptor = os.memfd_create("pcmm")
        try:
            yield Path(f"/proc/self/fd/{descriptor}")
        finally:
            os.close(descriptor)
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "seal")


def _apply(operation: Callable[..., None], *arguments: Any) -> Packed:
    result = sealapi.Ciphertext()
    operation(*arguments, result)
    return result


class SealMachine:
    """The `Machine` on ciphertexts.

    On CKKS, `mask_depth` masks in a row raise the scale by exactly the prime that `lower` divides
    it by, so masked and unmasked values can be added afterwards.
    """

    def __init__(
        self,
        scheme: Scheme,
        relin_keys: Any,
        galois_keys: Any,
        steps: frozenset[int],
        mask_depth: int,
        on_multiply: Callable[[], None] | None = None,
    ) -> None:
        self._scheme = scheme
        self._evaluator = scheme.evaluator
        self._relin_keys = relin_keys
        self._galois_keys = galois_keys
        self._steps = steps
        self._on_multiply = on_multiply
        mask_scale = scheme.mask_prime ** (1 / max(1, mask_depth))

        @functools.lru_cache(_CACHED_MASKS)
        def encode_mask(keep: Sequence[int]) -> Any:
            mask = np.zeros(SLOTS, np.int64)
            mask[slice(keep.start, keep.stop, keep.step) if type(keep) is range else [*keep]] = 1
            # With both of BFV's rows alike, a periodic mask is a sparse polynomial: less noise.
            return scheme.encode(np.tile(mask, 2) if scheme.exact else mask, mask_scale)

        self._encode_mask = encode_mask

    def add(self, x: Packed, y: Packed) -> Packed:
        return _apply(self._evaluator.add, x, y)

    def subtract(self, x: Packed, y: Packed) -> Packed:
        return _apply(self._evaluator.sub, x, y)

    def multiply(self, x: Packed, y: Packed) -> Packed:
        product = _apply(self._evaluator.multiply, x, y)
        if self._on_multiply is not None:
            self._on_multiply()
        return product

    def relinearize(self, x: Packed) -> Packed:
        return _apply(self._evaluator.relinearize, x, self._relin_keys)

    def rotate(self, x: Packed, step: int) -> Packed:
        for part in route(step, self._steps, SLOTS):
            x = _apply(self._evaluator.apply_galois, x, galois_element(part), self._galois_keys)
        return x

    def mask(self, x: Packed, keep: Sequence[int]) -> Packed:
        return _apply(self._evaluator.multiply_plain, x, self._encode_mask(keep))

    def lower(self, x: Packed, *, masked: bool) -> Packed:
        if self._scheme.exact or not masked:
            return self._scheme.drop_primes(x, PRODUCT_PRIMES)
        x = _apply(self._evaluator.rescale_to_next, x)
        x.scale = 2.0 ** round(np.log2(x.scale))  # it is this power of two, but for rounding
        return x
