"""EC-ElGamal over numpy arrays: the backend that runs, the native calls, and the tables they keep.

An array of ciphertexts is uint64 of shape `(*shape, 2, 8)`, the same for every backend. All zeros
is an encryption of 0 with no randomness. A public key is 33 bytes (SEC 1, compressed) and a secret
key 32 big-endian bytes. Bounds are public, and callers keep them within `MAX_BOUND`.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._errors import DecryptionError, FormatError, UnsupportedError
from .._io.limits import check_limit, limit, thread_count
from .._io.plain import describe_integer
from .._io.terminal import Progress
from .._plan.scheme import EC_ELGAMAL, Cipher, Layout, Scheme

chosen: ContextVar[str | None] = ContextVar("pcmm_backend", default=None)


@functools.cache
def _available() -> tuple[str, ...]:
    return tuple(_native.backends())


def _checked(name: str, origin: str) -> str:
    if name not in _available():
        remedy = " It is built only when cargo is installed." if name == "miracl" else ""
        raise UnsupportedError(
            f"{origin} asks for the backend {name!r}, which does not run here.{remedy} "
            f"Choose one of: {', '.join(_available())}."
        )
    return name


def backends() -> list[str]:
    """The names of the backends that run on this machine, the default first."""
    return list(_available())


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Use the backend `name` inside a `with` block, in this thread. Overrides `PCMM_BACKEND`."""
    token = chosen.set(_checked(name, "use_backend"))
    try:
        yield
    finally:
        chosen.reset(token)


@functools.lru_cache(maxsize=8)
def default(setting: str | None) -> str:
    """The backend outside `use_backend`, given the value of PCMM_BACKEND."""
    return _checked(setting, "PCMM_BACKEND") if setting else _available()[0]


Ciphertexts = NDArray[np.uint64]
Integers = NDArray[np.int64]

MAX_BOUND: int = _native.MAX_BOUND

_MIN_LOG_BITS = 10
_MAX_LOG_BITS = 22  # 64 MB
_GIANT_STRIDE = 2**23  # how much of a bound one giant step covers, with the largest table


def current_backend() -> str:
    """The backend that a call made now would use."""
    return chosen.get() or default(os.environ.get("PCMM_BACKEND"))


def job(progress: Progress | None = None) -> _native.Job:
    """The backend and the threads for one native call."""
    return _native.Job(current_backend(), thread_count(), progress)


def _packed(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.flags.carray else np.require(array, requirements=["C", "A"])


@functools.lru_cache(maxsize=64)
def _key_table(backend: str, public_key: bytes) -> _native.BaseTable:
    return _native.BaseTable(backend, decode(np.frombuffer(public_key, np.uint8)))


@functools.cache
def _generator_table(backend: str) -> _native.BaseTable:
    return _native.BaseTable(backend)


def _tables(public_key: bytes) -> tuple[_native.BaseTable, _native.BaseTable]:
    backend = current_backend()
    return _generator_table(backend), _key_table(backend, public_key)


def log_bits(width: int, bound: int) -> int:
    """The size of table, as a power of two, for searching ranges of ±`bound` and of `width` in all.

    With 2**bits baby steps the search takes width / 2**(bits + 1) giant steps, and an entry of the
    table costs about as much as a step.
    """
    return max(min(width.bit_length() // 2, bound.bit_length(), _MAX_LOG_BITS), _MIN_LOG_BITS)


def giant_steps(count: int, bound: int) -> int:
    """The work of finding `count` logarithms within ±`bound`."""
    return count * (bound // _GIANT_STRIDE + 1)


def search_cost(count: int, bound: int) -> int:
    """The same in point additions, with the building of the table that suits it."""
    bits = log_bits(2 * count * bound, bound)
    return (1 << bits) + (count * bound >> bits)


def check_search(count: int, bound: int) -> None:
    """Refuse a decryption that is past the limit on work."""
    if (steps := giant_steps(count, bound)) > limit("max_giant_steps"):
        claim = f"decrypting {count} values with a bound of {describe_integer(bound)}"
        remedy = "Use fewer bits, decrypt a slice at a time"
        check_limit("max_giant_steps", steps, f"{claim} takes {steps} giant steps", remedy)


class BabySteps:
    """The logarithm table for one base on one backend, which grows with the work it is given.

    Sizing it to all the work so far keeps the total cost within a small factor of the least,
    whether that work came as one call or as many.
    """

    def __init__(self, base: _native.BaseTable) -> None:
        self.base = base
        self._width = 0
        self._table: _native.LogTable | None = None

    def table_for(self, count: int, bound: int) -> _native.LogTable:
        check_search(count, bound)
        self._width += count * 2 * bound
        bits = log_bits(self._width, bound)
        table = self._table
        if table is None or table.bits < bits:
            table = self._table = _native.LogTable(job(), self.base, bits)
        return table


@functools.cache
def generator_steps(backend: str) -> BabySteps:
    return BabySteps(_generator_table(backend))


def encrypt(public_key: bytes, values: Integers, bound: int) -> Ciphertexts:
    """Encrypt integers that lie within ±`bound`."""
    return _native.encrypt(job(), *_tables(public_key), _packed(values), bound)


def rerandomize(public_key: bytes, cipher: Ciphertexts) -> Ciphertexts:
    """The same values under fresh randomness."""
    return _native.rerandomize(job(), *_tables(public_key), _packed(cipher))


def decrypt(secret_key: bytes, cipher: Ciphertexts, bound: int) -> Integers:
    """The integers inside, each confirmed and within ±`bound`."""
    backend = current_backend()
    logs = generator_steps(backend).table_for(cipher.size // 16, bound)
    try:
        return _native.decrypt(
            job(), _generator_table(backend), logs, secret_key, _packed(cipher), bound
        )
    except _native.NoLogarithmError:
        raise DecryptionError(
            f"a ciphertext holds no integer within its bound of ±{bound}. It was altered, or made "
            "for another key or with a larger bound; get it again from its sender."
        ) from None


def add(a: Ciphertexts, b: Ciphertexts) -> Ciphertexts:
    """The sums of two arrays of one shape."""
    return _native.add(job(), _packed(a), _packed(b))


def negate(cipher: Ciphertexts) -> Ciphertexts:
    return _native.negate(_packed(cipher))


def add_plain(cipher: Ciphertexts, values: Integers, bound: int) -> Ciphertexts:
    """Add one plain integer within ±`bound` to each ciphertext."""
    generator = _generator_table(current_backend())
    return _native.add_plain(job(), generator, _packed(cipher), _packed(values), bound)


def scale(cipher: Ciphertexts, factors: Integers) -> Ciphertexts:
    """Multiply each ciphertext by its own integer."""
    return _native.scale(job(), _packed(cipher), _packed(factors))


def run(
    program: _native.Program,
    source: Ciphertexts,
    source_layout: Layout,
    target: Ciphertexts,
    target_layout: Layout,
    progress: Progress | None = None,
) -> None:
    """Write the program's matrix times a matrix in `source` to a matrix in `target`.

    Both arrays are read as flat lists of ciphertexts, and `target` must be contiguous. Offsets
    describe a batch, a transpose or the patches of a convolution without a copy.
    """

    width = source.shape[-2]  # the points in one ciphertext

    def in_points(layout: Layout) -> Layout:
        rows, columns = layout
        return _packed(width * rows), (width * columns[:, None] + np.arange(width)).ravel()

    program.run(
        job(progress), _packed(source), *in_points(source_layout), target, *in_points(target_layout)
    )


def encode(points: NDArray[np.uint64]) -> NDArray[np.uint8]:
    """Each point as 33 bytes: SEC 1 compressed, or zeros for infinity."""
    return _native.encode(_packed(points))


def decode(data: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """The inverse of `encode`, refusing whatever is not on the curve."""
    try:
        return _native.decode(job(), _packed(data))
    except _native.BadPointError as error:
        raise FormatError(f"{error}. The data is damaged; get it again from its sender.") from None


class ElGamal(Scheme):
    """As a `Scheme`. Only encryption and re-randomisation depend on the key."""

    name = EC_ELGAMAL
    key_bits = 256
    max_bound = MAX_BOUND
    wire_shape = (2, 33)

    add = staticmethod(add)
    negate = staticmethod(negate)
    add_plain = staticmethod(add_plain)
    multiply = staticmethod(scale)
    run = staticmethod(run)
    decode = staticmethod(decode)

    def __init__(self, key_bytes: bytes) -> None:
        self.key_bytes = key_bytes

    def zeros(self, count: int) -> Cipher:
        return np.zeros((count, 2, 8), np.uint64)

    def encrypt(self, values: Integers, bound: int) -> Cipher:
        return encrypt(self.key_bytes, values, bound)

    def rerandomize(self, cipher: Cipher) -> Cipher:
        return rerandomize(self.key_bytes, cipher)

    def encode(self, cipher: Cipher) -> NDArray[np.uint8]:
        return encode(cipher)
