"""EC-ElGamal over numpy arrays: the curves and their backends, the native calls, and their tables.

An array of ciphertexts is uint64 of shape `(*shape, 2, 8)`, the same for every backend of a curve.
It does not show its curve, so whatever holds one knows that. All zeros is an encryption of 0 with
no randomness. A public key is an encoded point, and a secret key 32 big-endian bytes. Bounds are
public, and callers keep them within `MAX_BOUND`.
"""

import contextlib
import functools
import os
import reprlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._errors import DecryptionError, FormatError, UnsupportedError
from .._io.limits import check_limit, describe_integer, limit, thread_count
from .._io.terminal import Progress
from .._plan.scheme import DEFAULT_CURVE, EC_ELGAMAL, Cipher, Layout, Scheme, Summable

Points = NDArray[np.uint64]
Ciphertexts = NDArray[np.uint64]
Integers = NDArray[np.int64]

MAX_BOUND: int = _native.MAX_BOUND

_MIN_LOG_BITS = 10
_MAX_LOG_BITS = 22  # 64 MB
_GIANT_STRIDE = 2**23  # how much of a bound one giant step covers, with the largest table


class Curve(Summable):
    """A group of points. As a `Summable` it takes single points, in arrays of (count, 1, 8).

    Attributes:
        name: As `curve=` has it.
        scheme: The name of EC-ElGamal on it.
        point_bytes: The size of an encoded point.
        backends: Those that run on this machine, the fastest first.
    """

    def __init__(self, name: str, point_bytes: int) -> None:
        self.name, self.point_bytes = name, point_bytes
        self.scheme = EC_ELGAMAL[name]
        self.backends = tuple(_native.backends(name))

    def backend(self) -> str:
        """The backend that a call made now would use."""
        named = _chosen.get()
        if not any(name in self.backends for name in named):
            named = _listed(os.environ.get("PCMM_BACKEND", ""))
        return next((name for name in named if name in self.backends), self.backends[0])

    def job(self, progress: Progress | None = None) -> _native.Job:
        """The backend and the threads for one native call."""
        return _native.Job(self.backend(), thread_count(), progress)

    def encode(self, points: Points) -> NDArray[np.uint8]:
        """Each point as its bytes, which are zeros for infinity."""
        return _native.encode(self.job(), _packed(points))

    def decode(self, data: NDArray[np.uint8]) -> Points:
        """The inverse of `encode`, refusing whatever is not in the group."""
        try:
            return _native.decode(self.job(), _packed(data))
        except _native.BadPointError as error:
            raise FormatError(
                f"{error}. The data is damaged; get it again from its sender."
            ) from None

    def zeros(self, count: int) -> Cipher:
        return np.zeros((count, 1, 8), np.uint64)

    def run(
        self,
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

        job = self.job(progress)
        program.run(
            job, _packed(source), *in_points(source_layout), target, *in_points(target_layout)
        )

    def __deepcopy__(self, memo: object) -> Self:
        """Each curve exists once, so that `is` tells them apart."""
        return self

    def __repr__(self) -> str:
        return f"Curve({self.name})"


P256 = Curve("p256", point_bytes=33)
GLS254 = Curve("gls254", point_bytes=32)
CURVES = {curve.name: curve for curve in (P256, GLS254)}


def curve_named(name: object) -> Curve:
    """The curve that a user's `curve=` names."""
    if not isinstance(name, str) or name not in CURVES:
        raise ValueError(f'curve must be "p256" or "gls254", not {reprlib.repr(name)}.')
    return CURVES[name]


_chosen: ContextVar[tuple[str, ...]] = ContextVar("pcmm_backends", default=())  # innermost first


def _checked(name: str, origin: str) -> str:
    available = [backend for curve in CURVES.values() for backend in curve.backends]
    if name not in available:
        remedy = " It is built only when cargo is installed." if name == "miracl" else ""
        raise UnsupportedError(
            f"{origin} asks for the backend {name!r}, which does not run here.{remedy} "
            f"Choose one of: {', '.join(available)}."
        )
    return name


@functools.lru_cache(maxsize=8)
def _listed(setting: str) -> tuple[str, ...]:
    """The backends in PCMM_BACKEND, which may name one for each curve."""
    return tuple(_checked(name, "PCMM_BACKEND") for name in setting.replace(",", " ").split())


def backends(*, curve: str = DEFAULT_CURVE) -> list[str]:
    """The names of a curve's backends that run on this machine, the default first."""
    return list(curve_named(curve).backends)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Use the backend `name` for its curve, inside a `with` block and in this thread.

    It overrides `PCMM_BACKEND`. The other curve keeps the backend that it has.
    """
    token = _chosen.set((_checked(name, "use_backend"), *_chosen.get()))
    try:
        yield
    finally:
        _chosen.reset(token)


def _packed(array: NDArray[Any]) -> NDArray[Any]:
    return array if array.flags.carray else np.require(array, requirements=["C", "A"])


@functools.lru_cache(maxsize=64)
def _key_table(curve: Curve, backend: str, public_key: bytes) -> _native.BaseTable:
    return _native.BaseTable(backend, curve.decode(np.frombuffer(public_key, np.uint8)))


@functools.cache
def generator_table(backend: str) -> _native.BaseTable:
    return _native.BaseTable(backend)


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

    def __init__(self, backend: str, base: _native.BaseTable) -> None:
        self.base = base
        self._backend = backend
        self._width = 0
        self._table: _native.LogTable | None = None

    def table_for(self, count: int, bound: int) -> _native.LogTable:
        check_search(count, bound)
        self._width += count * 2 * bound
        bits = log_bits(self._width, bound)
        table = self._table
        if table is None or table.bits < bits:
            table = self._table = None  # so that both are not in memory at once
            job = _native.Job(self._backend, thread_count())
            table = self._table = _native.LogTable(job, self.base, bits)
        return table


@functools.cache
def generator_steps(backend: str) -> BabySteps:
    return BabySteps(backend, generator_table(backend))


class ElGamal(Scheme):
    """On one curve. Only encryption and re-randomisation depend on the key."""

    key_bits = 256
    max_bound = MAX_BOUND

    def __init__(self, curve: Curve, key_bytes: bytes) -> None:
        self.curve, self.key_bytes = curve, key_bytes
        self.name, self.wire_shape = curve.scheme, (2, curve.point_bytes)

    @classmethod
    def of_secret(cls, curve: Curve, secret_key: bytes) -> Self:
        """Under the public key that goes with a secret one."""
        scalar = np.frombuffer(secret_key, np.uint8)
        point = _native.multiply_base(curve.job(), generator_table(curve.backend()), scalar)
        return cls(curve, curve.encode(point).tobytes())

    def _tables(self) -> tuple[_native.BaseTable, _native.BaseTable]:
        backend = self.curve.backend()
        return generator_table(backend), _key_table(self.curve, backend, self.key_bytes)

    def zeros(self, count: int) -> Cipher:
        return np.zeros((count, 2, 8), np.uint64)

    def encrypt(self, values: Integers, bound: int) -> Cipher:
        return _native.encrypt(self.curve.job(), *self._tables(), _packed(values), bound)

    def rerandomize(self, cipher: Cipher) -> Cipher:
        return _native.rerandomize(self.curve.job(), *self._tables(), _packed(cipher))

    def decrypt(self, secret_key: bytes, cipher: Cipher, bound: int) -> Integers:
        """The integers inside, each confirmed and within ±`bound`."""
        job, steps = self.curve.job(), generator_steps(self.curve.backend())
        logs = steps.table_for(cipher.size // 16, bound)
        try:
            return _native.decrypt(job, steps.base, logs, secret_key, _packed(cipher), bound)
        except _native.NoLogarithmError:
            raise DecryptionError(
                f"a ciphertext holds no integer within its bound of ±{bound}. It was altered, or "
                "made for another key or with a larger bound; get it again from its sender."
            ) from None

    def add(self, a: Cipher, b: Cipher) -> Cipher:
        return _native.add(self.curve.job(), _packed(a), _packed(b))

    def negate(self, cipher: Cipher) -> Cipher:
        return _native.negate(self.curve.job(), _packed(cipher))

    def add_plain(self, cipher: Cipher, values: Integers, bound: int) -> Cipher:
        job, generator = self.curve.job(), generator_table(self.curve.backend())
        return _native.add_plain(job, generator, _packed(cipher), _packed(values), bound)

    def multiply(self, cipher: Cipher, factors: Integers) -> Cipher:
        return _native.scale(self.curve.job(), _packed(cipher), _packed(factors))

    def run(
        self,
        program: _native.Program,
        source: Cipher,
        source_layout: Layout,
        target: Cipher,
        target_layout: Layout,
        progress: Progress | None = None,
    ) -> None:
        self.curve.run(program, source, source_layout, target, target_layout, progress)

    def encode(self, cipher: Cipher) -> NDArray[np.uint8]:
        return self.curve.encode(cipher)

    def decode(self, data: NDArray[np.uint8]) -> Cipher:
        return self.curve.decode(data)
