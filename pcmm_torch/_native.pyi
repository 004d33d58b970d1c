"""The C++ core. Arrays must be C-contiguous and of exactly the dtype given here.

A point is 8 words: affine x then y, least significant word first. Infinity is all zeros. A
ciphertext is two points, C1 then C2. Long calls release the GIL and stop on Ctrl-C.

Points are taken to be on the curve of the job's backend. A table or a key of the other curve is a
`ValueError`.
"""

from collections.abc import Callable
from typing import ClassVar, final

import numpy as np
from numpy.typing import NDArray

_Points = NDArray[np.uint64]
_Integers = NDArray[np.int64]
_Bytes = NDArray[np.uint8]

MAX_BOUND: int

def backends(curve: str = "p256") -> list[str]:
    """A curve's backends that run on this CPU, the fastest first. No two curves share a name."""

def time_multiplication(backend: str) -> float:
    """The seconds that one field multiplication takes, at full throughput."""

@final
class Job:
    """Where a call runs. `progress(done, total)` is called on the calling thread."""

    def __init__(
        self, backend: str, threads: int, progress: Callable[[int, int], object] | None = None
    ) -> None: ...

class BadPointError(ValueError): ...
class NoLogarithmError(ValueError): ...

class WipedError(RuntimeError):
    """Nonces were used twice."""

def encode(job: Job, points: _Points) -> _Bytes: ...
def decode(job: Job, data: _Bytes) -> _Points: ...
def sift(job: Job, candidates: bytes) -> _Points:
    """The finite point for each 32 bytes that name one, in order.

    On P-256 they are a big-endian x, and y is even. On GLS254 they are an encoding, once its two
    unused bits are cleared.
    """

def negate(job: Job, points: _Points) -> _Points: ...
def add(job: Job, a: _Points, b: _Points) -> _Points: ...
def multiply(job: Job, points: _Points, scalar: bytes) -> _Points:
    """Every point times one scalar of 32 big-endian bytes."""

def multiply_base(job: Job, table: BaseTable, scalars: _Bytes) -> _Points:
    """The table's point times each scalar of 32 big-endian bytes."""

@final
class BaseTable:
    """Multiples of one point, or of the generator, laid out for one backend."""

    def __init__(self, backend: str, point: _Points | None = None) -> None: ...

@final
class LogTable:
    """The `2**bits` baby steps of the logarithm to a table's point. It keeps the job's backend."""

    def __init__(self, job: Job, generator: BaseTable, bits: int) -> None: ...
    @property
    def bits(self) -> int: ...

def encrypt(
    job: Job, generator: BaseTable, key: BaseTable, values: _Integers, bound: int
) -> _Points: ...
def rerandomize(job: Job, generator: BaseTable, key: BaseTable, cipher: _Points) -> _Points: ...
def add_plain(
    job: Job, generator: BaseTable, cipher: _Points, values: _Integers, bound: int
) -> _Points: ...
def scale(job: Job, cipher: _Points, factors: _Integers) -> _Points: ...
def decrypt(
    job: Job, generator: BaseTable, logs: LogTable, secret: bytes, cipher: _Points, bound: int
) -> _Integers:
    """The integers inside. It does all its work before it raises `NoLogarithmError`."""

@final
class CompactKey:
    """The secret base H of compact ciphertexts, drawn at random. Threads may share it.

    This class, `LayerKey`, `Nonces` and the tables never show their secrets to Python, cannot be
    pickled or copied, and wipe their memory when they are destroyed.
    """

    def __init__(self, curve: str = "p256") -> None: ...
    def table(self, backend: str) -> BaseTable:
        """A new table of H, which only `LogTable` and the calls below accept."""

@final
class FixedPoints:
    """Public points of shape (count, 8), which masks are multiples of. It keeps the job's backend.

    `tables` take about 2.5 kB a point, and make each multiple several times cheaper.
    """

    def __init__(self, job: Job, points: _Points, tables: bool) -> None: ...
    def __len__(self) -> int: ...

@final
class LayerKey:
    """One layer's random r, one for each channel, and after set-up d = W r mod q.

    It keeps 32 bytes for each channel, and for each tap of each output. A linear layer has one tap
    and one position. Threads may share a key once it is set up.
    """

    def __init__(self, channels: int, curve: str = "p256") -> None: ...
    def mask_limbs(self, job: Job, table: BaseTable, g: FixedPoints, limb_bits: int) -> _Points:
        """The limbs of r, masked as samples, of shape (limbs, channels, 8).

        There are `256 // limb_bits + 1` limbs, the lowest first, each within
        ±`2**(limb_bits - 1)`. `limb_bits` is 2 to 31. A second request replaces the first.
        """

    def join_limbs(
        self,
        job: Job,
        table: BaseTable,
        logs: LogTable,
        image: FixedPoints,
        reply: _Points,
        bound: int,
    ) -> None:
        """Find d from the weights times the limbs, of shape (limbs, outputs, taps, 8).

        A request takes one reply. It raises `NoLogarithmError` as `unmask` does.
        """

@final
class Nonces:
    """The s of one call of `mask`, for each sample and position. `unmask` uses them up."""

def mask(
    job: Job, table: BaseTable, masks: FixedPoints | LayerKey, values: _Integers, bound: int
) -> tuple[_Points, Nonces]:
    """The point x H + s[p] g[c] for each x of (samples, channels, positions), under fresh s.

    `masks` is g, or else a key, for which g[c] is r[c] H.
    """

def unmask(
    job: Job,
    table: BaseTable,
    logs: LogTable,
    image: FixedPoints | LayerKey,
    nonces: Nonces,
    reply: _Points,
    sources: _Integers,
    bound: int,
) -> _Integers:
    """The integers in a reply of shape (samples, outputs, places, 8), each within ±`bound`.

    `image` is D = W g, by outputs and then by taps, or else a key, for which D is d H. Tap t of
    place p reads the position `sources[p, t]`, or padding where that is -1. So the mask of output o
    is the sum of `s[sources[p, t]] * D[o, t]`. All the work is done before `NoLogarithmError`.
    """

def cussen_lengths(values: _Integers) -> list[int]:
    """The length of a column after each of the four rounds of Cussen's compression."""

@final
class Program:
    """A matrix as additions over numbered slots, in levels of independent steps.

    `method` is "auto", "bitplane", "cussen" or "schoolbook". A bad argument is a `ValueError`.
    """

    VERSION: ClassVar[int]

    @staticmethod
    def from_dense(
        weights: NDArray[np.int8 | np.int16 | np.int32 | np.int64], method: str
    ) -> tuple[Program, str]:
        """Compile a matrix. Also returns the method that was used."""

    @staticmethod
    def from_sparse(
        rows: int, starts: _Integers, indices: _Integers, values: _Integers, method: str
    ) -> tuple[Program, str]:
        """The same for compressed sparse columns, with rows rising within each column."""

    @staticmethod
    def from_steps(inputs: int, steps: _Integers, outputs: _Integers) -> Program:
        """Schedule steps given as rows (a, b, subtract).

        Values are numbered: the inputs, then each step's result. `outputs` names one for each row.
        """

    @staticmethod
    def from_arrays(
        rows: int, columns: int, levels: NDArray[np.uint32], words: NDArray[np.uint64]
    ) -> Program:
        """The inverse of `arrays`. Checks every index, and that each level is independent."""

    def arrays(self) -> tuple[NDArray[np.uint32], NDArray[np.uint64]]:
        """Read-only views of the stored form: `levels` of shape (depth, 4), and flat `words`."""

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def additions(self) -> int:
        """Additions, subtractions and doublings for one column."""

    @property
    def slots(self) -> int: ...
    @property
    def depth(self) -> int: ...
    def level(self, index: int) -> tuple[_Integers, _Integers, _Integers]:
        """One level's loads, steps and stores, which run in that order.

        Loads are rows (slot, input). Steps are rows (slot, a, b, subtract), a doubling where
        `a == b`. Stores are rows (slot, output, negate). An output never stored is zero.
        """

    def run_modulo(self, column: NDArray[np.uint64], modulus: int) -> NDArray[np.uint64]:
        """The product with one column of residues, for a modulus below 2**63."""

    def run(
        self,
        job: Job,
        source: _Points,
        source_rows: _Integers,
        source_columns: _Integers,
        target: _Points,
        target_rows: _Integers,
        target_columns: _Integers,
    ) -> None:
        """The product with columns of points, addressed as in `pcmm_torch._p256.run`."""
