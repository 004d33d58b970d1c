"""The Compressed Sparse Sorted Column format, its chunks, and the server's aggregation.

From Gao, Quan, Wen, Piersall, Lou and Wang, "Efficient Privacy-Preserving Sparse Matrix-Vector
Multiplication Using Homomorphic Encryption".
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ._slots import Index, Machine, Packed, Role, accumulate, sum_rotations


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
