"""A matrix and its program in a container. The program is checked against the weights."""

import secrets
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.container import Container
from .._native import Program
from .matrix import METHODS, Matrix

FORMAT = "pcmm.plan"
VERSION = 1


def store_plan(matrix: Matrix, prefix: str = "") -> tuple[dict[str, str], dict[str, NDArray[Any]]]:
    """A plan as fields and arrays for a container, each name starting with `prefix`."""
    levels, words = matrix.compiled()[0].arrays()
    fields = {"method": matrix.planner, "rows": matrix.shape[0], "program_version": Program.VERSION}
    arrays = {**matrix.arrays(), "levels": levels, "words": words}
    return (
        {prefix + name: str(value) for name, value in fields.items()},
        {prefix + name: array for name, array in arrays.items()},
    )


def restore_plan(container: Container, prefix: str = "", *, compiled: bool = True) -> Matrix:
    """The inverse of `store_plan`. The weights are the truth, and the program only a cache.

    Without `compiled` the weights alone are read, as a simulation needs.
    """
    if not compiled or container.integer(f"{prefix}program_version", 0, 2**31) != Program.VERSION:
        method = container.text(f"{prefix}method")  # another release may have other planners
        matrix = Matrix.restore(container, prefix, method if method in METHODS else "auto")
        if compiled:
            matrix.compiled()
        return matrix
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
    return matrix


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
