"""`Plan`: an integer matrix compiled to ciphertext additions, and its file."""

import secrets
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from .._elgamal.backend import Progress
from .._io.container import Container, StrPath, pack, read_container, unpack, write_container
from .._native import Program
from .._plan.matrix import METHODS, Matrix, check_sides
from .products import matrix_times
from .tensor import EncryptedTensor, require_encrypted

__all__ = ["FORMAT", "METHODS", "VERSION", "Plan", "restore_plan", "store_plan"]

FORMAT = "pcmm.plan"
VERSION = 1


class Plan:
    """An integer matrix, ready to multiply encrypted tensors under any key. It is immutable.

    Make one with `Plan.compile` or `Plan.load`, then use it as `plan @ enc`.
    """

    __slots__ = ("_matrix",)

    def __init__(self, matrix: Matrix) -> None:
        if not isinstance(matrix, Matrix):
            raise TypeError("make a plan with Plan.compile(weights) or Plan.load(path)")
        if 0 in matrix.shape:
            raise ValueError(f"a plan needs a row and a column, but the shape is {matrix.shape}")
        check_sides(matrix.shape, "the weight matrix")
        matrix.compiled()
        self._matrix = matrix

    @classmethod
    def compile(cls, weights: object, *, method: str = "auto") -> Self:
        """Compile a dense or sparse matrix of integers within ±2**31.

        `method` is "bitplane", "cussen", "schoolbook", or "auto" for the cheapest of them.
        """
        return cls(Matrix.of(weights, method))

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)."""
        return self._matrix.shape

    @property
    def method(self) -> str:
        """The planner that made the program; never "auto"."""
        return self._matrix.compiled()[1]

    @property
    def additions(self) -> int:
        """Ciphertext additions and doublings for each column of the input."""
        return self._program.additions

    @property
    def gain(self) -> int:
        """The largest row L1 norm. A product's bound is this times the input's."""
        return self._matrix.gain

    @property
    def weights(self) -> torch.Tensor:
        """A copy of the matrix, in the narrowest integer dtype; sparse if it was given so."""
        return self._matrix.to_tensor()

    @property
    def _program(self) -> Program:
        return self._matrix.compiled()[0]

    def matmul(self, x: EncryptedTensor, *, progress: Progress | None = None) -> EncryptedTensor:
        """The product with `x` of shape (n,) or (..., n, l), as in `torch.matmul`.

        `progress(done, total)` is called now and then.
        """
        return matrix_times(self._matrix, require_encrypted(x, "a plan"), progress)

    def __matmul__(self, x: EncryptedTensor) -> EncryptedTensor:
        return self.matmul(x)

    def save(self, path: StrPath) -> None:
        """Write the weights and the program."""
        write_container(path, FORMAT, VERSION, *store_plan(self))

    @staticmethod
    def load(path: StrPath) -> "Plan":
        """Read a plan, checking its program against its weights."""
        return restore_plan(read_container(path, FORMAT, VERSION))

    def __reduce__(self) -> tuple[Callable[[bytes], "Plan"], tuple[bytes]]:
        return _from_bytes, (pack(FORMAT, VERSION, *store_plan(self)),)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Plan(shape={self.shape}, method={self.method!r}, additions={self.additions})"


def _from_bytes(data: bytes) -> Plan:
    return restore_plan(unpack(data, FORMAT, VERSION))


def store_plan(plan: Plan, prefix: str = "") -> tuple[dict[str, str], dict[str, NDArray[Any]]]:
    """A plan as fields and arrays for a container, each name starting with `prefix`."""
    levels, words = plan._program.arrays()
    fields = {"method": plan.method, "rows": plan.shape[0], "program_version": Program.VERSION}
    arrays = {**plan._matrix.arrays(), "levels": levels, "words": words}
    return (
        {prefix + name: str(value) for name, value in fields.items()},
        {prefix + name: array for name, array in arrays.items()},
    )


def restore_plan(container: Container, prefix: str = "") -> Plan:
    """The inverse of `store_plan`. The weights are the truth, and the program only a cache."""
    if container.integer(f"{prefix}program_version", 0, 2**31) != Program.VERSION:
        method = container.text(f"{prefix}method")  # another release may have other planners
        return Plan(Matrix.restore(container, prefix, method if method in METHODS else "auto"))
    matrix = Matrix.restore(container, prefix, container.choice(f"{prefix}method", METHODS[1:]))
    levels = container.array(f"{prefix}levels", np.uint32, (None, 4))
    words = container.array(f"{prefix}words", np.uint64, (None,))
    try:
        program = Program.from_arrays(*matrix.shape, levels, words)
    except ValueError as error:
        raise container.error(f"{prefix}words", f"is not a valid program ({error})") from None
    if not _computes(program, matrix):
        raise container.error(f"{prefix}words", "is a program for other weights than those stored")
    matrix.adopt(program)
    return Plan(matrix)


def _computes(program: Program, matrix: Matrix) -> bool:
    """Freivalds' check. The prime is fresh, so no file can be made to agree only modulo it."""
    while not _is_prime(prime := secrets.randbits(60) | 2**60 | 1):
        pass
    column = np.frombuffer(secrets.token_bytes(8 * matrix.shape[1]), np.uint64) % np.uint64(prime)
    return np.array_equal(program.run_modulo(column, prime), matrix.times_modulo(column, prime))


def _is_prime(odd: int) -> bool:
    """Miller-Rabin with the first twelve primes as bases, which is exact from 39 to 2**64."""
    twos = ((odd - 1) & (1 - odd)).bit_length() - 1
    for base in (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37):
        root = pow(base, (odd - 1) >> twos, odd)
        if root != 1 and all(pow(root, 1 << i, odd) != odd - 1 for i in range(twos)):
            return False
    return True
