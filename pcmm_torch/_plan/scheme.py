"""What an additively homomorphic scheme must offer, the list of schemes, and programs on any."""

import abc
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._io.plain import Integers
from .._io.terminal import Progress
from .._native import Program

Indices = NDArray[np.int64]
Layout = tuple[Indices, Indices]
"""Where a matrix lies in a flat array: entry (i, j) is at `rows[i] + columns[j]`."""

Cipher = NDArray[Any]
"""A list of ciphertexts along the first axis. The dtype and any other axes are the scheme's."""

EC_ELGAMAL = {"p256": "ec-elgamal-p256", "gls254": "ec-elgamal-gls254"}
"""The scheme's name on each curve."""

PAILLIER = "paillier"


class _Unchosen(str):
    """Tells a default from the same name given on purpose."""


DEFAULT_CURVE: str = _Unchosen("p256")
"""It is in the standards. As the default of `curve=`, it gives way to a key's own curve."""


def is_elgamal(scheme: str) -> bool:
    return scheme in EC_ELGAMAL.values()


class SchemeEntry(NamedTuple):
    """What can be known of a scheme without importing it."""

    module: str
    array: str  # the name of the ciphertexts in a file
    wire_dims: int  # the axes of one ciphertext's bytes there

    def public_key(self, key_bytes: bytes) -> Any:
        return importlib.import_module(self.module).PublicKey._from_key_bytes(key_bytes)


SCHEMES = {
    **dict.fromkeys(EC_ELGAMAL.values(), SchemeEntry("pcmm_torch._elgamal.keys", "points", 2)),
    PAILLIER: SchemeEntry("pcmm_torch.paillier", "ciphertexts", 1),
}


class Summable(abc.ABC):
    """What a layer's product needs of its ciphertexts."""

    def gather(self, cipher: Cipher, positions: NDArray[np.int64]) -> Cipher:
        """The ciphertexts at `positions`, flat, with a zero wherever the position is negative."""
        positions = positions.ravel()
        if not len(cipher):
            return self.zeros(len(positions))
        gathered = cipher.take(positions, axis=0, mode="clip")
        gathered[positions < 0] = self.zeros(1)
        return gathered

    @abc.abstractmethod
    def zeros(self, count: int) -> Cipher:
        """Encryptions of zero with no randomness."""

    @abc.abstractmethod
    def run(
        self,
        program: Program,
        source: Cipher,
        source_layout: Layout,
        target: Cipher,
        target_layout: Layout,
        progress: Progress | None,
    ) -> None:
        """Write the program's matrix times a matrix in `source` to zeros in `target`."""


class Scheme(Summable):
    """Arithmetic on ciphertexts under one public key. Only `run` writes to an argument."""

    name: str
    key_bytes: bytes
    key_bits: int
    max_bound: int
    wire_shape: tuple[int, ...]

    @property
    def ciphertext_bytes(self) -> int:
        return int(np.prod(self.wire_shape))

    @abc.abstractmethod
    def encrypt(self, values: Integers, bound: int) -> Cipher: ...

    @abc.abstractmethod
    def rerandomize(self, cipher: Cipher) -> Cipher: ...

    @abc.abstractmethod
    def add(self, a: Cipher, b: Cipher) -> Cipher: ...

    @abc.abstractmethod
    def negate(self, cipher: Cipher) -> Cipher: ...

    @abc.abstractmethod
    def add_plain(self, cipher: Cipher, values: Integers, bound: int) -> Cipher: ...

    @abc.abstractmethod
    def multiply(self, cipher: Cipher, factors: Integers) -> Cipher: ...

    @abc.abstractmethod
    def encode(self, cipher: Cipher) -> NDArray[np.uint8]:
        """Bytes of shape `(count, *wire_shape)`."""

    @abc.abstractmethod
    def decode(self, data: NDArray[np.uint8]) -> Cipher:
        """The inverse of `encode`. Anything that is not a ciphertext is a `FormatError`."""


T = TypeVar("T")


class Group(Protocol[T]):
    """Operations on whole lists, so that a group can share work across a level."""

    def add(self, left: list[T], right: list[T]) -> list[T]:
        """Pairwise sums. In a doubling, both operands are the same object."""

    def negate(self, values: list[T]) -> list[T]: ...


def run_program(
    program: Program,
    inputs: Sequence[T],
    group: Group[T],
    on_level: Callable[[int], object] | None = None,
) -> list[T | None]:
    """The program's matrix times one column. None stands for an output that is zero.

    A value is negated at most once, however often it is subtracted. `on_level` is given the number
    of additions in each level as it ends.
    """
    values: dict[int, T] = {}
    negatives: dict[int, T] = {}
    outputs: list[T | None] = [None] * program.shape[0]

    def assign(slots: list[int], results: list[T]) -> None:
        values.update(zip(slots, results, strict=True))
        for slot in negatives.keys() & slots:
            del negatives[slot]

    def signed(slots: list[int], negate: list[int]) -> list[T]:
        pairs = list(zip(slots, negate, strict=True))
        if missing := list({slot for slot, minus in pairs if minus} - negatives.keys()):
            negatives.update(zip(missing, group.negate([values[s] for s in missing]), strict=True))
        return [negatives[slot] if minus else values[slot] for slot, minus in pairs]

    for level in range(program.depth):
        loads, steps, stores = program.level(level)
        assign(loads[:, 0].tolist(), [inputs[index] for index in loads[:, 1].tolist()])
        if len(steps):
            slots, left, right, subtract = steps.T.tolist()
            assign(slots, group.add([values[slot] for slot in left], signed(right, subtract)))
        slots, rows, negate = stores.T.tolist()
        for row, value in zip(rows, signed(slots, negate), strict=True):
            outputs[row] = value
        if on_level:
            on_level(len(steps))
    return outputs
