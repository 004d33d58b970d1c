"""An integer matrix, dense or sparse, with its compiled program, and both in a container.

A stored program is checked against the weights.
"""

import abc
import copy
import functools
import secrets
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._errors import RangeError
from .._io.container import Container
from .._io.extras import is_tensor, loaded_torch
from .._io.limits import check_limit
from .._io.plain import DtypeError, describe_index, first_index, peak, to_numpy
from .._native import Program
from .._pickles import pickled
from .scheme import Indices

METHODS = ("auto", "bitplane", "cussen", "schoolbook")
MAX_WEIGHT = 2**31
MAX_SIDE = 2**31 - 1

_WIDTHS = (np.int8, np.int16, np.int32, np.int64)
_BLOCK = 2**20  # entries widened at a time


def check_method(method: str) -> str:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(map(repr, METHODS))}, not {method!r}")
    return method


def check_sides(shape: tuple[int, ...], what: str) -> None:
    """A sparse matrix takes memory for its sides, however few its entries."""
    check_limit("max_plan_side", max(shape, default=0), f"{what} has the shape {shape}", "Split it")


def row_blocks(rows: int, columns: int) -> Iterator[slice]:
    """Slices of rows that are small enough to widen to 64 bits."""
    step = max(_BLOCK // max(columns, 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _narrowest(values: NDArray[Any]) -> NDArray[Any]:
    """A contiguous copy in the narrowest dtype."""
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    width = next(w for w in _WIDTHS if np.iinfo(w).min <= low and high <= np.iinfo(w).max)
    return values.astype(width, order="C")


def is_sparse_tensor(value: Any) -> bool:
    return is_tensor(value) and value.layout != loaded_torch().strided


def integer_weights(weights: object) -> NDArray[Any]:
    """Dense weights as an array, refusing floats and integers that are too large."""
    array = to_numpy(weights, "the weight matrix")
    if array.dtype.kind == "f":
        raise DtypeError(
            f"the weight matrix must hold integers, not {getattr(weights, 'dtype', 'floats')}. "
            "For float weights use EncryptedLinear.from_float(weight), which rounds them."
        )
    if peak(array) > MAX_WEIGHT:
        index = first_index((array > MAX_WEIGHT) | (array < -MAX_WEIGHT))
        raise RangeError(
            f"the weight{describe_index(index)} is past the limit of 2**31. Divide "
            "the weights by a common factor, or round them with EncryptedLinear.from_float."
        )
    return array


class Matrix(abc.ABC):
    """Immutable. The program is compiled when it is first needed."""

    shape: tuple[int, int]

    def __init__(self, shape: tuple[int, ...], method: str) -> None:
        if len(shape) != 2 or max(shape) > MAX_SIDE:
            raise ValueError(
                f"the weights must be a matrix (outputs, inputs) with sides under 2**31, but they "
                f"have shape {tuple(shape)}"
            )
        self.shape = (shape[0], shape[1])
        self.method = check_method(method)
        self._compiled: tuple[Program, str] | None = None

    @staticmethod
    def of(weights: Any, method: str) -> "Matrix":
        """From a numpy array, a torch tensor or a scipy matrix. Sparse stays sparse."""
        if is_sparse_tensor(weights):
            check_sides(tuple(weights.shape), "the weight matrix")
            coo = weights.detach().cpu().to_sparse_coo()
            if coo.sparse_dim() != 2 or coo.dense_dim():
                raise ValueError(
                    f"sparse weights need 2 axes, both sparse; these have shape {tuple(coo.shape)}"
                )
            rows, columns = coo._indices().numpy()
            return SparseMatrix.of_entries(tuple(coo.shape), rows, columns, coo._values(), method)
        if hasattr(weights, "tocoo"):
            entries = weights.tocoo()
            check_sides(entries.shape, "the weight matrix")
            return SparseMatrix.of_entries(
                entries.shape, entries.row, entries.col, entries.data, method
            )
        return DenseMatrix(_narrowest(integer_weights(weights)), method)

    @staticmethod
    def restore(container: Container, prefix: str, method: str) -> "Matrix":
        """The inverse of `arrays`, with every index checked."""
        if f"{prefix}weights" in container.names:
            weights = _stored_weights(container, f"{prefix}weights", (None, None))
            if not weights.size:
                raise container.error(f"{prefix}weights", "is empty")
            check_sides(weights.shape, f"the plan in {container.origin}")
            return DenseMatrix(weights, method)
        rows = container.integer(f"{prefix}rows", 1, MAX_SIDE)
        values = _stored_weights(container, f"{prefix}values", (None,))
        indices = container.array(f"{prefix}indices", _WIDTHS, values.shape)
        starts = container.array(f"{prefix}starts", _WIDTHS, (None,)).astype(np.int64)
        counts = np.diff(starts)
        check_sides((rows, len(counts)), f"the plan in {container.origin}")
        if (
            not len(counts)
            or starts[0]
            or starts[-1] != len(values)
            or starts.min() < 0
            or counts.min() < 0
        ):
            raise container.error(f"{prefix}starts", f"does not rise from 0 to {len(values)}")
        matrix = SparseMatrix((rows, len(counts)), starts, indices, values, method)
        row, column, _ = matrix.entries()
        if ((row < 0) | (row >= rows)).any() or (np.diff(column * rows + row) <= 0).any():
            raise container.error(f"{prefix}indices", f"are not rising rows below {rows}")
        return matrix

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def compiled(self) -> tuple[Program, str]:
        """The program, and the method that made it."""
        if self._compiled is None:
            check_sides(self.shape, "the weight matrix")
            self._compiled = self._compile()
        return self._compiled

    @property
    def additions(self) -> int:
        """Ciphertext additions and doublings for one column."""
        return self.compiled()[0].additions

    @property
    def planner(self) -> str:
        """The method that made the program, which is never "auto"."""
        return self.compiled()[1]

    def planned(self) -> Self:
        """This matrix if it has its program, or else a copy, so that a simulation keeps none."""
        return self if self.is_compiled else copy.copy(self)

    def adopt(self, program: Program) -> None:
        """Take a program that the caller has checked against these weights."""
        self._compiled = program, self.method

    @functools.cached_property
    def gain(self) -> int:
        """The largest row L1 norm: the most by which a product can raise a bound."""
        return int(self._row_norms().max(initial=0))

    def times_modulo(self, column: NDArray[np.uint64], modulus: int) -> NDArray[np.uint64]:
        """The product with a column of residues, in limbs so narrow that no sum overflows."""
        width = 63 - max(self.gain, 1).bit_length()
        residues = column.astype(np.int64)
        rows = np.flatnonzero(self._row_norms())
        total = np.zeros(len(rows), object)
        for shift in range(0, modulus.bit_length(), width):
            total += self._times((residues >> shift) & (2**width - 1))[rows].astype(object) << shift
        product = np.zeros(self.shape[0], np.uint64)
        product[rows] = total % modulus
        return product

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_compiled": None}

    @abc.abstractmethod
    def entries(self) -> tuple[Indices, Indices, NDArray[Any]]:
        """The row, column and value of each non-zero weight."""

    @abc.abstractmethod
    def arrays(self) -> dict[str, NDArray[Any]]:
        """The stored form."""

    @abc.abstractmethod
    def _compile(self) -> tuple[Program, str]: ...

    @abc.abstractmethod
    def _row_norms(self) -> Indices: ...

    @abc.abstractmethod
    def _times(self, column: Indices) -> Indices: ...


def _stored_weights(container: Container, name: str, shape: tuple[None, ...]) -> NDArray[Any]:
    weights = container.array(name, _WIDTHS, shape)
    if peak(weights) > MAX_WEIGHT:
        raise container.error(name, "holds a weight past 2**31")
    return _narrowest(weights)


@pickled
class DenseMatrix(Matrix):
    def __init__(self, weights: NDArray[Any], method: str) -> None:
        super().__init__(weights.shape, method)
        self.weights = weights

    def entries(self) -> tuple[Indices, Indices, NDArray[Any]]:
        rows, columns = self.weights.nonzero()
        return rows, columns, self.weights[rows, columns]

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"weights": self.weights}

    def _compile(self) -> tuple[Program, str]:
        return Program.from_dense(self.weights, self.method)

    def _row_norms(self) -> Indices:
        norms = np.empty(self.shape[0], np.int64)
        for rows in row_blocks(*self.shape):
            norms[rows] = np.abs(self.weights[rows], dtype=np.int64).sum(axis=1)
        return norms

    def _times(self, column: Indices) -> Indices:
        return np.concatenate([self.weights[rows] @ column for rows in row_blocks(*self.shape)])


@pickled
class SparseMatrix(Matrix):
    """Compressed sparse columns, with rows rising within each column."""

    def __init__(
        self,
        shape: tuple[int, ...],
        starts: NDArray[Any],
        indices: NDArray[Any],
        values: NDArray[Any],
        method: str,
    ) -> None:
        super().__init__(shape, method)
        self._starts, self._indices, self._values = map(_narrowest, (starts, indices, values))

    @classmethod
    def of_entries(
        cls, shape: tuple[int, ...], rows: Indices, columns: Indices, values: object, method: str
    ) -> Self:
        """From entries in any order. Repeats are summed, in 64 bits so that none wraps."""
        if len(shape) != 2 or max(shape) > MAX_SIDE:
            raise ValueError(f"sparse weights need 2 axes under 2**31, not shape {tuple(shape)}")
        if ((rows < 0) | (rows >= shape[0]) | (columns < 0) | (columns >= shape[1])).any():
            raise ValueError(f"the sparse weights have an index outside their shape {shape}")
        places, inverse = np.unique(columns.astype(np.int64) * shape[0] + rows, return_inverse=True)
        sums = np.zeros(len(places), np.int64)
        np.add.at(sums, inverse, integer_weights(values).astype(np.int64))
        columns, rows = np.divmod(places[sums != 0], max(shape[0], 1))
        starts = np.searchsorted(columns, np.arange(shape[1] + 1))
        return cls(shape, starts, rows, integer_weights(sums[sums != 0]), method)

    def entries(self) -> tuple[Indices, Indices, NDArray[Any]]:
        columns = np.repeat(np.arange(self.shape[1]), np.diff(self._starts))
        return self._indices.astype(np.int64), columns, self._values

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"starts": self._starts, "indices": self._indices, "values": self._values}

    def _compile(self) -> tuple[Program, str]:
        starts, indices, values = (array.astype(np.int64) for array in self.arrays().values())
        return Program.from_sparse(self.shape[0], starts, indices, values, self.method)

    def _row_sums(self, terms: Indices) -> Indices:
        sums = np.zeros(self.shape[0], np.int64)
        np.add.at(sums, self._indices, terms)
        return sums

    def _row_norms(self) -> Indices:
        return self._row_sums(np.abs(self._values, dtype=np.int64))

    def _times(self, column: Indices) -> Indices:
        return self._row_sums(self._values * np.repeat(column, np.diff(self._starts)))


def block_diagonal(blocks: NDArray[Any], method: str) -> Matrix:
    """The matrix that has these blocks, of one size, along its diagonal."""
    groups, rows, columns = blocks.shape
    if groups == 1:
        return Matrix.of(blocks[0], method)
    group, row, column = blocks.nonzero()
    shape, values = (groups * rows, groups * columns), blocks[group, row, column]
    return SparseMatrix.of_entries(
        shape, group * rows + row, group * columns + column, values, method
    )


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
