"""Chen et al.'s BMM-III and SegLKS, and the choice of a dense product's algorithm by its cost."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .._io.limits import limit
from ._bicyclic import Blocked, BmmOne, BmmTwo, Sizes, bicyclic, face, strides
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


DenseCircuit = Blocked | BmmThree | SegLks

_WHOLE = ("bmm1", "bmm2", "bmm3")
_GRIDS = ("block-bmm1", "block-bmm2", "strassen-bmm1", "strassen-bmm2")
METHODS = (*_WHOLE, "seglks", *_GRIDS)


def price(circuit: DenseCircuit) -> float:
    """Roughly milliseconds, between BFV's and CKKS's, since a job serves both.

    A ciphertext is charged for being encrypted or decrypted, and for crossing a fast network.
    """
    cost = circuit.predict()
    primes = 1.4 if circuit.spare_prime("left") and circuit.spare_prime("right") else 1.0
    work = 1.7 * cost.rotations + 0.9 * cost.masks + 10.0 * sum(cost.ciphertexts)
    # Strassen's recursion brings up to six additions for each multiplication.
    additions = 0.5 if isinstance(circuit, Blocked) and circuit.strassen else 0.0
    return (4.0 + additions) * cost.multiplications + primes * work


def choose(
    sizes: Sizes, method: str, block: Sizes | None, tiled: bool, slots: int
) -> tuple[str, DenseCircuit]:
    """The cheapest circuit that meets the options, with the name of its method."""
    if method != "auto" and method not in METHODS:
        raise ValueError(f"method must be 'auto' or one of {', '.join(METHODS)}; got {method!r}")
    offered = METHODS if tiled else _WHOLE
    if method != "auto" and method not in offered:
        raise ValueError(f"tiled=False works with bmm1, bmm2 and bmm3, not with {method}")
    if block is not None and not _coprime(block) and (method, block) != ("seglks", sizes):
        raise ValueError(f"the sizes of block must be pairwise coprime; got {block}")

    options = [
        (name, _build(name, sizes, candidate, tiled, slots))
        for name in (offered if method == "auto" else (method,))
        for candidate in (_blocks(name, sizes, slots) if block is None else (block,))
        if _covers(name, candidate, sizes)
    ]
    if not options:
        raise ValueError(
            f"method {method} cannot multiply sizes {sizes} with block={block}; leave block out"
        )
    fitting = [option for option in options if option[1].slots_needed() <= slots]
    if not fitting:
        needed = min(circuit.slots_needed() for _, circuit in options)
        raise ValueError(
            f"sizes {block or sizes} need {needed} slots with method {method}, and a ciphertext "
            f"has {slots}; use method='auto'{', without block' if block else ''}"
        )
    most = limit("max_elements") // slots
    # Untiled matrices keep their one mask for a switch of encoding, if any method lets them.
    return min(
        fitting,
        key=lambda option: (
            max(map(option[1].ciphertexts, ROLES)) > most,
            not tiled and option[1].mask_depth,
            price(option[1]),
            math.prod(option[1].block),
        ),
    )


def _build(method: str, sizes: Sizes, block: Sizes, tiled: bool, slots: int) -> DenseCircuit:
    if method == "seglks":
        return SegLks(sizes, slots)
    if method == "bmm3":
        return BmmThree(sizes, block, slots, tiled)
    kernel = BmmOne(block) if method.endswith("bmm1") else BmmTwo(block)
    return Blocked(sizes, kernel, slots, strassen=method.startswith("strassen"), tiled=tiled)


def _coprime(block: Sizes) -> bool:
    return math.lcm(*block) == math.prod(block)


def _covers(method: str, block: Sizes, sizes: Sizes) -> bool:
    if method == "seglks":
        return block == sizes
    return method in _GRIDS or all(b >= size for b, size in zip(block, sizes, strict=True))


def _blocks(method: str, sizes: Sizes, slots: int) -> Iterator[Sizes]:
    if method == "seglks":
        return iter([sizes])
    return _splits(method, sizes, slots) if method in _GRIDS else _paddings(sizes)


def _coprimes(start: int, other: int) -> Iterator[int]:
    return (size for size in itertools.count(start) if math.gcd(size, other) == 1)


def _paddings(sizes: Sizes) -> Iterator[Sizes]:
    """Coprime sizes just above `sizes`. BMM-II needs no mask if m is a power of two."""
    n, m, p = sizes
    for inner in sorted({*range(m, m + 6), 1 << (m - 1).bit_length()}):
        for rows in itertools.islice(_coprimes(n, inner), 4):
            yield rows, inner, next(_coprimes(p, rows * inner))


def _shares(size: int, most: int) -> list[int]:
    """The block sizes up to `most` that cut `size` evenly, some 6% apart."""
    shares, share = set(), min(size, most)
    while share:
        shares.add(ceil_div(size, ceil_div(size, share)))
        share -= 1 + share // 16
    return sorted(shares)


def _splits(method: str, sizes: Sizes, slots: int) -> Iterator[Sizes]:
    """Blocks that fit: for each n and m, the smallest p that needs no more blocks than any."""
    n, m, p = sizes
    powers = [1 << k for k in range(min(m, slots).bit_length() + 1)]
    fewest = 2 if method.startswith("strassen") else 1
    for inner in sorted({*_shares(m, slots), *powers}):
        for rows in sorted({next(_coprimes(share, inner)) for share in _shares(n, slots)}):
            if method.endswith("bmm1"):
                widest = min(slots // rows - inner + 1, slots // (inner + rows - 1))
            else:
                widest = slots // (rows * inner)
            if widest < 1:
                break
            while math.gcd(widest, rows * inner) > 1:
                widest -= 1
            share = ceil_div(p, max(fewest, ceil_div(p, widest)))
            yield rows, inner, next(_coprimes(share, rows * inner))
