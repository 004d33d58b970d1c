"""Chen et al.'s products for matrices that span many ciphertexts: BMM-III and SegLKS."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ._bicyclic import Sizes, bicyclic, face, strides
from ._slots import (
    ROLES,
    Cost,
    Index,
    Machine,
    Packed,
    Role,
    accumulate,
    ceil_div,
    segments,
    sum_rotations,
)

# The paper's kappa: how many entries SegLKS spreads over a ciphertext at once.
_GROUP = 8


class LongRotation:
    """LongRot (Algorithm 7), for a vector of `length` values cut into ciphertexts.

    Position j of `window(offset, width)` is the vector's entry (j + offset) mod length. A piece of
    the last window that is one of `hops` from a piece of this one is rotated on by that hop. The
    usual steps are then few, and get rotation keys of their own.
    """

    def __init__(
        self,
        machine: Machine,
        vector: Sequence[Packed],
        length: int,
        slots: int,
        hops: Sequence[int] = (),
    ) -> None:
        self._machine = machine
        self._vector = vector
        self._length = length
        self._slots = slots
        self._hops = (0, *hops)
        self._last: dict[tuple[int, int], Packed] = {}

    def window(self, offset: int, width: int) -> list[Packed]:
        machine, slots = self._machine, self._slots
        rotated: dict[tuple[int, int], Packed] = {}
        window = []
        for start in range(0, width, slots):
            pieces = []
            for keep, piece in self._pieces(start + offset, min(slots, width - start)):
                if piece not in rotated:
                    rotated[piece] = self._rotate(*piece)
                pieces.append((rotated[piece], keep))
            # A lone piece needs no mask: it spills only into slots past the window's end.
            total = pieces[0][0] if len(pieces) == 1 else None
            if total is None:
                for x, keep in pieces:
                    total = accumulate(machine, total, machine.mask(x, keep))
            window.append(machine.lower(total, masked=len(pieces) > 1))
        self._last = rotated
        return window

    def _pieces(self, first: int, count: int) -> Iterator[tuple[range, tuple[int, int]]]:
        """Runs of slots in one ciphertext of a window, each with its source and its rotation."""
        slot = 0
        while slot < count:
            position = (first + slot) % self._length
            source, place = divmod(position, self._slots)
            run = min(count - slot, self._slots - place, self._length - position)
            yield range(slot, slot + run), (source, (place - slot) % self._slots)
            slot += run

    def _rotate(self, source: int, step: int) -> Packed:
        for hop in self._hops:
            near = self._last.get((source, (step - hop) % self._slots))
            if near is not None:
                return self._machine.rotate(near, hop)
        return self._machine.rotate(self._vector[source], step)


@dataclass(frozen=True)
class BmmThree:
    """Algorithm 8: BMM-I on encodings of any length, through long rotations."""

    sizes: Sizes
    block: Sizes
    slots: int
    tiled: bool = True
    mask_depth = 1

    def slots_needed(self) -> int:
        return 1

    def ciphertexts(self, role: Role) -> int:
        return ceil_div(self._length(role), self.slots)

    def spare_prime(self, role: Role) -> bool:
        return True

    def layout(self, role: Role) -> Iterator[Index]:
        for positions in segments(self._length(role), self.slots):
            yield bicyclic(positions, face(self.block, role), face(self.sizes, role))

    def predict(self) -> Cost:
        """An estimate: how the windows fall on the segments decides the masks and rotations."""
        n, m, p = self.block
        left, right, product = map(self.ciphertexts, ROLES)
        pieces = product + ceil_div(n * p, min(self._length("left"), self._length("right")))
        # With more terms than outer rows, a window jumps to segments that the last one did not
        # touch, and these take some four rotations each.
        jump = 4 if m > 2 * max(n, p) and min(left, right) > 1 else 1
        return Cost(
            multiplications=m * product,
            masks=2 * m * (product + pieces - 1),
            rotations=(m - 1) * pieces * (1 + jump),
            mask_depth=1,
            ciphertexts=(left, right, product),
        )

    def run(
        self, machine: Machine, left: Sequence[Packed], right: Sequence[Packed]
    ) -> list[Packed]:
        totals: list[Packed] = [None] * self.ciphertexts("product")
        lefts, rights = self._views(machine, left, "left"), self._views(machine, right, "right")
        for a, b in zip(lefts, rights, strict=True):
            for i, term in enumerate(map(machine.multiply, a, b)):
                totals[i] = accumulate(machine, totals[i], term)
        return [machine.relinearize(total) for total in totals]

    def _length(self, role: Role) -> int:
        rows, columns = face(self.block, role)
        if role == "product" or not self.tiled or rows * columns >= self.slots:
            return rows * columns
        # The sender repeats a short operand, or each window would be many small pieces.
        return rows * columns * (self.slots // (rows * columns))

    def _views(
        self, machine: Machine, vector: Sequence[Packed], role: Role
    ) -> Iterator[list[Packed]]:
        rows, columns = face(self.block, role)
        period, stride = rows * columns, strides(self.block)[role == "right"]
        hops = (stride, stride - period)
        rotation = LongRotation(machine, vector, self._length(role), self.slots, hops)
        for term in range(self.block[1]):
            yield rotation.window(term * stride % period, self._length("product"))


@dataclass(frozen=True)
class SegLks:
    """Algorithm 9 with its four optimisations, for a small matrix times a very wide one.

    Each entry of the small matrix is spread over a ciphertext and multiplied into a row of the
    wide one. If n > p, the transposed product is computed, so the right operand is the small one.
    """

    sizes: Sizes
    slots: int
    mask_depth = 2

    @property
    def block(self) -> Sizes:
        return self.sizes

    @property
    def _small(self) -> Role:
        return "right" if self.sizes[0] > self.sizes[2] else "left"

    @property
    def _oriented(self) -> Sizes:
        n, m, p = self.sizes
        return min(n, p), m, max(n, p)

    def slots_needed(self) -> int:
        return _GROUP

    def ciphertexts(self, role: Role) -> int:
        n, m, p = self._oriented
        if role == self._small:
            return ceil_div(n * m, self.slots)
        return (n if role == "product" else m) * ceil_div(p, self.slots)

    def spare_prime(self, role: Role) -> bool:
        return role == self._small

    def layout(self, role: Role) -> Iterator[Index]:
        rows, columns = face(self.sizes, role)
        index = np.arange(rows * columns).reshape(rows, columns)
        if self._small == "right":
            index = index.T
        for row in index.reshape(1, -1) if role == self._small else index:
            for positions in segments(len(row), self.slots):
                yield row[positions]

    def predict(self) -> Cost:
        n, m, p = self._oriented
        groups = ceil_div(n * m, _GROUP)
        within, across = _GROUP.bit_length() - 1, (self.slots // _GROUP).bit_length() - 1
        left, right, product = map(self.ciphertexts, ROLES)
        return Cost(
            multiplications=n * m * ceil_div(p, self.slots),
            masks=n * m + groups,
            rotations=n * m * within + groups * across,
            mask_depth=2,
            ciphertexts=(left, right, product),
        )

    def run(
        self, machine: Machine, left: Sequence[Packed], right: Sequence[Packed]
    ) -> list[Packed]:
        small, wide = (left, right) if self._small == "left" else (right, left)
        n, m, p = self._oriented
        width = ceil_div(p, self.slots)
        entries = self._spread(machine, small, n * m)
        product = []
        for _ in range(n):
            totals: list[Packed] = [None] * width
            for k in range(m):
                entry = next(entries)
                for j in range(width):
                    term = machine.multiply(entry, wide[k * width + j])
                    totals[j] = accumulate(machine, totals[j], term)
            product += [machine.relinearize(total) for total in totals]
        return product

    def _spread(self, machine: Machine, small: Sequence[Packed], count: int) -> Iterator[Packed]:
        """Replicate: each entry in turn in every slot, with the first rotations shared by 8."""
        for first in range(0, count, _GROUP):
            source, place = divmod(first, self.slots)
            group = machine.mask(small[source], range(place, place + _GROUP))
            group = sum_rotations(machine, group, _GROUP, self.slots // _GROUP)
            for member in range(min(_GROUP, count - first)):
                entry = machine.mask(group, range(member, self.slots, _GROUP))
                yield sum_rotations(machine, machine.lower(entry, masked=True), 1, _GROUP)
