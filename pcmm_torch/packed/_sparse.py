"""An encrypted sparse matrix times an encrypted vector, in Compressed Sparse Sorted Column format.

From Gao, Quan, Wen, Piersall, Lou and Wang, "Efficient Privacy-Preserving Sparse Matrix-Vector
Multiplication Using Homomorphic Encryption".
"""

import json
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse
import torch

from .._data.matrix_market import read_matrix_market
from .._errors import UnsupportedError
from .._io.container import Container, Content
from .._io.limits import check_shape
from .._io.plain import has_no_dtype
from .._pickles import pickled
from ._job import Job, read_max_abs
from ._keys import PublicKey
from ._matrix import EncryptedMatrix, Ranges, as_array, parse_max_abs
from ._slots import (
    SLOTS,
    Index,
    Machine,
    Packed,
    Role,
    accumulate,
    check_ciphertexts,
    read_digest,
    read_sizes,
    segments,
    sum_rotations,
)


class Chunk(NamedTuple):
    """A rectangle of the sorted, left-aligned matrix that fills one ciphertext, column by column.

    It starts at the first row of its band, a run of as many sorted rows as there are slots.
    """

    band: int
    height: int
    width: int


@dataclass(frozen=True)
class Cssc:
    """A sparsity pattern, sorted and cut into chunks (Algorithms 5 and 2).

    `entries` has the slots of each chunk in turn: an entry's place in CSR order, or -1 for padding.
    `row_map` has the rows that are not empty, longest first.
    """

    chunks: tuple[Chunk, ...]
    entries: Index
    row_map: Index

    @classmethod
    def from_row_starts(cls, starts: Index, slots: int) -> "Cssc":
        lengths = np.diff(starts)
        row_map = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        chunks, entries = [], [np.empty(0, np.int64)]
        for band, top in enumerate(range(0, len(row_map), slots)):
            rows = row_map[top : top + slots]
            column, longest = 0, int(lengths[rows[0]])
            while column < longest:
                rows = rows[lengths[rows] > column]
                width = min(slots // len(rows), longest - column)
                columns = np.arange(column, column + width)[:, None]
                entries.append(
                    np.where(columns < lengths[rows], starts[rows] + columns, -1).ravel()
                )
                chunks.append(Chunk(band, len(rows), width))
                column += width
        return cls(tuple(chunks), np.concatenate(entries), row_map)


@dataclass(frozen=True)
class Aggregation:
    """The server's part (Algorithm 4), which needs only the chunks' sizes."""

    chunks: tuple[Chunk, ...]
    slots: int
    mask_depth = 1

    @property
    def terms(self) -> int:
        """The entries in the longest row."""
        bands = groupby(self.chunks, lambda chunk: chunk.band)
        return max((sum(chunk.width for chunk in band) for _, band in bands), default=0)

    def ciphertexts(self, role: Role) -> int:
        return len({chunk.band for chunk in self.chunks} if role == "product" else self.chunks)

    def spare_prime(self, role: Role) -> bool:
        return True

    def sorted_rows(self) -> Index:
        """For each slot of each chunk, the place of its row in the row map."""
        rows = (np.tile(np.arange(h) + band * self.slots, w) for band, h, w in self.chunks)
        return np.concatenate([np.empty(0, np.int64), *rows])

    def cut(self, index: Index) -> Iterator[Index]:
        """Splits an array with one value for each slot of each chunk."""
        start = 0
        for _, height, width in self.chunks:
            yield index[start : start + height * width]
            start += height * width

    def run(
        self, machine: Machine, left: Sequence[Packed], right: Sequence[Packed]
    ) -> list[Packed]:
        bands: list[Packed] = [None] * self.ciphertexts("product")
        # Chunks of one height line up, so they are added first and share their rotations.
        for (band, height), group in groupby(range(len(left)), lambda i: self.chunks[i][:2]):
            members = list(group)
            width = max(self.chunks[i].width for i in members)
            x = reduce(machine.add, (machine.multiply(left[i], right[i]) for i in members))
            x = machine.relinearize(x)
            if width > 1:
                x = machine.mask(sum_rotations(machine, x, height, width), range(height))
            bands[band] = accumulate(machine, bands[band], machine.lower(x, masked=width > 1))
        return bands


def _check_sides(shape: tuple[int, ...]) -> None:
    check_shape(shape[:1], "the product")
    check_shape(shape[1:], "the vector")


def _as_csr(matrix: Any) -> Any:
    """A copy in CSR form, with sorted columns and repeated entries summed. Stored zeros stay."""
    if isinstance(matrix, str | os.PathLike):
        matrix = read_matrix_market(matrix)
    is_sparse_tensor = isinstance(matrix, torch.Tensor) and matrix.layout != torch.strided
    if not is_sparse_tensor and not scipy.sparse.issparse(matrix):
        matrix = as_array(matrix, "the matrix")
    shape = tuple(matrix.shape)
    if len(shape) != 2 or not all(0 < size < 2**31 for size in shape):
        raise ValueError(f"the matrix must have two sizes from 1 to 2**31 - 1; got {shape}")
    _check_sides(shape)
    if is_sparse_tensor and matrix.dense_dim() == 0:
        # Not coalesced by torch, which would sum narrow integers in their own type.
        coo = matrix.detach().cpu().to_sparse_coo()
        values, (rows, columns) = coo._values(), coo._indices().numpy()
    else:
        coo = scipy.sparse.coo_array(as_array(matrix, "the matrix") if is_sparse_tensor else matrix)
        values, rows, columns = coo.data, coo.row, coo.col
    csr = scipy.sparse.csr_array((as_array(values, "the matrix"), (rows, columns)), shape=shape)
    csr.sum_duplicates()
    return csr


@pickled
class SparseMatvec(Job):
    """The product of an encrypted sparse matrix and an encrypted vector. See `from_matrix`.

    The job from `from_matrix` holds the matrix's whole pattern, and is for the matrix's owner.
    The other parties get `for_vector_owner()` and `for_server()`.
    """

    _FORMAT = "pcmm.packed.sparse-matvec"
    _circuit: Aggregation

    def __init__(
        self,
        shape: tuple[int, int],
        max_abs: tuple[float, float],
        chunks: tuple[Chunk, ...],
        name: str,
        column_index: Index | None = None,
        row_map: Index | None = None,
    ) -> None:
        self._matrix_shape = shape
        self._circuit = Aggregation(chunks, SLOTS)
        self._ranges = Ranges(max_abs, self._circuit.terms, two_limbs=True)
        self._name = name
        self._column_index = column_index
        self._row_map = row_map
        self._check_size("Split the matrix")

    @classmethod
    def from_matrix(cls, matrix: Any, *, max_abs: tuple[float, float]) -> Self:
        """A job for every matrix with this one's pattern. It keeps none of the values.

        Args:
            matrix: A scipy or torch matrix, sparse or dense, or the path of a Matrix Market file.
            max_abs: The largest size of a value in the matrix and in the vector. It is public.
                On BFV, a matrix of an integer dtype is exact and any other is in fixed point. For
                lists and the vector, an int declares whole numbers and a float allows reals.
        """
        left, right = parse_max_abs(max_abs)
        csr = _as_csr(matrix)
        # The job is public, so the matrix's dtype decides this, and never its values.
        if not has_no_dtype(matrix):
            left = int(left) if csr.dtype.kind == "i" and left >= 1 else float(left) or 0
        cssc = Cssc.from_row_starts(csr.indptr.astype(np.int64), SLOTS)
        column_index = np.append(csr.indices, -1).astype(np.int64)[cssc.entries]
        # A random name, since a digest of the pattern would let the server test guesses at it.
        name = secrets.token_hex(32)
        rows, columns = map(int, csr.shape)
        return cls((rows, columns), (left, right), cssc.chunks, name, column_index, cssc.row_map)

    @property
    def shape(self) -> tuple[int, int]:
        return self._matrix_shape

    def for_vector_owner(self) -> Self:
        """The job with column indices but no row order: enough for `encrypt_right`."""
        chunks, column_index = self._circuit.chunks, self._columns("for_vector_owner")
        return type(self)(self.shape, self.max_abs, chunks, self._name, column_index)

    def for_server(self) -> Self:
        """The job with only the sizes of its chunks: enough for `multiply` and evaluation keys."""
        return type(self)(self.shape, self.max_abs, self._circuit.chunks, self._name)

    def encrypt_left(self, matrix: Any, public_key: PublicKey) -> EncryptedMatrix:
        """Encrypts a matrix, in any form that `from_matrix` takes, that keeps to the pattern."""
        row_map, column_index = self._rows("encrypt_left"), self._columns("encrypt_left")
        coo = _as_csr(matrix).tocoo()
        if coo.shape != self.shape:
            raise ValueError(f"the matrix has shape {coo.shape}, and this job needs {self.shape}")
        # CSR order is sorted by these numbers. The last stands for any entry that is absent.
        width = self.shape[1]
        stored = np.append(coo.row.astype(np.int64) * width + coo.col, np.iinfo(np.int64).max)
        wanted = row_map[self._circuit.sorted_rows()] * width + column_index
        entries = np.searchsorted(stored, wanted)
        entries[(column_index < 0) | (stored[entries] != wanted)] = -1
        outside = coo.data != 0
        outside[entries[entries >= 0]] = False
        if outside.any():
            first = outside.argmax()
            raise ValueError(
                f"the matrix has a value at ({coo.row[first]}, {coo.col[first]}), outside this "
                "job's pattern; make a job for it with from_matrix"
            )
        layout = self._circuit.cut(entries)
        return self._encrypt(coo.data, "left", public_key, layout, (coo.row, coo.col))

    def encrypt_right(self, vector: Any, public_key: PublicKey) -> EncryptedMatrix:
        """Encrypts a vector, reordered to meet the matrix slot for slot (Algorithm 3)."""
        array = as_array(vector, "the vector")
        if array.shape != self._shape("right"):
            raise ValueError(
                f"the vector has shape {array.shape}, and this job needs {self._shape('right')}"
            )
        return self._encrypt(array, "right", public_key)

    def __repr__(self) -> str:
        return (
            f"SparseMatvec(shape={self.shape}, max_abs={self.max_abs}, "
            f"chunks={len(self._circuit.chunks)}, name={self._name[:8]}, for the {self._party})"
        )

    @property
    def _party(self) -> str:
        if self._row_map is not None:
            return "matrix owner"
        return "server" if self._column_index is None else "vector owner"

    def _known(self, array: Index | None, what: str, call: str) -> Index:
        if array is None:
            raise UnsupportedError(
                f"{call} needs the {what}, which the {self._party}'s view of the job leaves out; "
                "use the job that from_matrix made"
            )
        return array

    def _columns(self, call: str) -> Index:
        return self._known(self._column_index, "column indices", call)

    def _rows(self, call: str) -> Index:
        return self._known(self._row_map, "row order", call)

    def _identity(self) -> str:
        return json.dumps([self._name, self.shape, self.max_abs, self._circuit.chunks])

    def _layout(self, role: Role) -> Iterable[Index]:
        if role == "right":
            return self._circuit.cut(self._columns("encrypt_right"))
        row_map = self._rows("decrypt")
        return [row_map[band] for band in segments(len(row_map), SLOTS)]

    def _shape(self, role: Role) -> tuple[int, ...]:
        return {"left": self.shape, "right": self.shape[1:], "product": self.shape[:1]}[role]

    def _store(self) -> Content:
        fields = {
            "name": self._name,
            "shape": json.dumps(self.shape),
            "max_abs": json.dumps(self.max_abs),
        }
        arrays = {"chunks": np.array(self._circuit.chunks, np.int32).reshape(-1, 3)}
        for name, index in (("column_index", self._column_index), ("row_map", self._row_map)):
            if index is not None:
                arrays[name] = index.astype(np.int32)
        return fields, arrays

    @classmethod
    def _restore(cls, container: Container) -> Self:
        shape = read_sizes(container, "shape")
        if len(shape) != 2 or max(shape) >= 2**31:
            raise container.error("shape", "is not the shape of a matrix")
        _check_sides(shape)
        chunks, rows = _read_chunks(container)
        column_index = row_map = None
        if "column_index" in container.names:
            size = sum(chunk.height * chunk.width for chunk in chunks)
            column_index = _read_index(container, "column_index", size, range(-1, shape[1]))
        if "row_map" in container.names:
            row_map = _read_index(container, "row_map", rows, range(shape[0]))
            if len(np.unique(row_map)) < rows:
                raise container.error("row_map", "names a row twice")
        name, max_abs = read_digest(container, "name"), read_max_abs(container)
        return cls((shape[0], shape[1]), max_abs, chunks, name, column_index, row_map)


def _read_chunks(container: Container) -> tuple[tuple[Chunk, ...], int]:
    """The chunks, and the number of rows that they cover."""
    table = container.array("chunks", np.int32, (None, 3))
    check_ciphertexts(len(table), "the sparse matrix")
    chunks = tuple(map(Chunk._make, table.tolist()))
    rows = 0
    for band, members in groupby(chunks, lambda chunk: chunk.band):
        _, heights, widths = zip(*members, strict=True)
        if (
            rows != band * SLOTS
            or any(earlier < later for earlier, later in pairwise(heights))
            or not all(h > 0 and 0 < h * w <= SLOTS for h, w in zip(heights, widths, strict=True))
        ):
            raise container.error("chunks", f"has impossible sizes in band {band}")
        rows += heights[0]
    return chunks, rows


def _read_index(container: Container, name: str, size: int, allowed: range) -> Index:
    index = container.array(name, np.int32, (size,)).astype(np.int64)
    if size and not allowed.start <= index.min() <= index.max() < allowed.stop:
        raise container.error(name, "points outside the matrix")
    return index
