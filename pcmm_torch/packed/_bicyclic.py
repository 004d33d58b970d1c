"""Bicyclic encoding, switching to and from it, and the products BMM-I and BMM-II on blocks.

From Chen, Yang, Wu, Liu and Feng, "Homomorphic Matrix Operations Under Bicyclic Encoding", 2025.
A product is (n, m) times (m, p), and the sizes of a block are pairwise coprime.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from ._slots import Cost, Index, Machine, Packed, Role, accumulate, ceil_div, sum_rotations

Sizes = tuple[int, int, int]
Shape = tuple[int, int]
_Grid = list[list[Packed]]


def face(sizes: Sizes, role: Role) -> Shape:
    """The two of (n, m, p) that belong to one matrix."""
    n, m, p = sizes
    return {"left": (n, m), "right": (m, p), "product": (n, p)}[role]


def bicyclic(positions: Index, block: Shape, shape: Shape, corner: Shape = (0, 0)) -> Index:
    """The flat index, in a matrix of `shape`, of the entry at each position; -1 for padding.

    Position k of a block holds its entry (k mod rows, k mod columns). So the encoding repeats
    itself past its end, and a matrix and its transpose have the same one.
    """
    rows = corner[0] + positions % block[0]
    columns = corner[1] + positions % block[1]
    return np.where((rows < shape[0]) & (columns < shape[1]), rows * shape[1] + columns, -1)


def strides(block: Sizes) -> tuple[int, int]:
    """How far each term of Algorithm 1 moves the left and the right encoding.

    Each moves by a multiple of its outer size, and both by the same amount modulo m. The larger
    one moves least, so that a long rotation walks through its segments in order.
    """
    n, m, p = block
    if n >= p:
        return n, n * pow(p, -1, m) % m * p
    return p * pow(n, -1, m) % m * n, p


@dataclass(frozen=True)
class BmmOne:
    """Algorithm 5: m products of rotated operands."""

    block: Sizes
    mask_depth = 0
    masks = 0

    @property
    def terms(self) -> int:
        return self.block[1]

    @property
    def fold_rotations(self) -> int:
        return 0

    def span(self, role: Role) -> int:
        """The slots that an operand's repeated encoding must fill."""
        n, m, p = self.block
        return n * (m + p - 1) if role == "left" else p * (m + n - 1)

    def views(self, machine: Machine, x: Packed, role: Role) -> Iterator[Packed]:
        # Each view is rotated from the one before, so all m take three keys between them.
        stride = strides(self.block)[role == "right"]
        rows, columns = face(self.block, role)
        offset = 0
        for term in range(self.terms):
            step = term * stride % (rows * columns) - offset
            x = machine.rotate(x, step)
            offset += step
            yield x

    def fold(self, machine: Machine, x: Packed) -> Packed:
        return x


@dataclass(frozen=True)
class BmmTwo:
    """Algorithm 6: one product that holds all nmp terms, then a sum of its m segments."""

    block: Sizes
    terms = 1

    @property
    def mask_depth(self) -> int:
        return int(self.block[1].bit_count() > 1)

    @property
    def masks(self) -> int:
        return self.mask_depth

    @property
    def fold_rotations(self) -> int:
        return (self.block[1] - 1).bit_length()

    def span(self, role: Role) -> int:
        n, m, p = self.block
        return n * m * p

    def views(self, machine: Machine, x: Packed, role: Role) -> Iterator[Packed]:
        yield x

    def fold(self, machine: Machine, x: Packed) -> Packed:
        """SegSum (Algorithm 4). The slots past the first np are left with partial sums."""
        n, m, p = self.block
        half = (1 << self.fold_rotations) // 2
        if self.masks:
            upper = machine.mask(machine.rotate(x, half * n * p), range((m - half) * n * p))
            x = machine.add(machine.lower(x, masked=False), machine.lower(upper, masked=True))
            return sum_rotations(machine, x, n * p, half)
        return sum_rotations(machine, x, n * p, m)


@dataclass(frozen=True)
class Blocked:
    """A kernel over a grid of blocks, each in one ciphertext.

    A block is rotated once for all the products that it takes part in, and a block of the result
    is relinearised and folded once, after its sum. If `tiled`, the sender repeats each encoding
    before encrypting it; if not, the server does, as in the paper.
    """

    sizes: Sizes
    kernel: BmmOne | BmmTwo
    slots: int
    strassen: bool = False
    tiled: bool = True

    @property
    def block(self) -> Sizes:
        return self.kernel.block

    @property
    def mask_depth(self) -> int:
        return self.kernel.mask_depth

    @cached_property
    def _levels_and_grid(self) -> tuple[int, Sizes]:
        counts = list(map(ceil_div, self.sizes, self.block))
        levels = max(1, min(counts).bit_length() - 1) if self.strassen else 0
        rows, inner, columns = (ceil_div(count, 1 << levels) << levels for count in counts)
        return levels, (rows, inner, columns)

    @property
    def grid(self) -> Sizes:
        return self._levels_and_grid[1]

    def slots_needed(self) -> int:
        if self.tiled:
            return max(self.kernel.span("left"), self.kernel.span("right"))
        return max(self._copies(role) * self._period(role) for role in ("left", "right"))

    def ciphertexts(self, role: Role) -> int:
        rows, columns = face(self.grid, role)
        return rows * columns

    def spare_prime(self, role: Role) -> bool:
        # An untiled matrix may switch its encoding, before the product or after it.
        return self.mask_depth > 0 or not self.tiled

    def layout(self, role: Role) -> Iterator[Index]:
        block, shape = face(self.block, role), face(self.sizes, role)
        repeated = self.tiled and role != "product"
        positions = np.arange(self.kernel.span(role) if repeated else self._period(role))
        for i, j in itertools.product(*map(range, face(self.grid, role))):
            yield bicyclic(positions, block, shape, (i * block[0], j * block[1]))

    def predict(self) -> Cost:
        levels, (rows, inner, columns) = self._levels_and_grid
        left, right, product = rows * inner, inner * columns, rows * columns
        terms = self.kernel.terms
        rotations = (terms - 1) * (left + right) + self.kernel.fold_rotations * product
        if not self.tiled:
            for count, times in ((left, self._copies("left")), (right, self._copies("right"))):
                rotations += count * (times.bit_length() + times.bit_count() - 2)
        return Cost(
            multiplications=terms * left * columns // 8**levels * 7**levels,
            masks=self.kernel.masks * product,
            rotations=rotations,
            mask_depth=self.mask_depth,
            ciphertexts=(left, right, product),
        )

    def run(
        self, machine: Machine, left: Sequence[Packed], right: Sequence[Packed]
    ) -> list[Packed]:
        levels = self._levels_and_grid[0]
        lefts, rights = self._views(machine, left, "left"), self._views(machine, right, "right")
        terms = (_multiply(machine, a, b, levels) for a, b in zip(lefts, rights, strict=True))
        total = reduce(lambda x, y: _entrywise(machine.add, x, y), terms)
        return [self.kernel.fold(machine, machine.relinearize(x)) for row in total for x in row]

    def _period(self, role: Role) -> int:
        rows, columns = face(self.block, role)
        return rows * columns

    def _copies(self, role: Role) -> int:
        return ceil_div(self.kernel.span(role), self._period(role))

    def _views(self, machine: Machine, blocks: Sequence[Packed], role: Role) -> Iterator[_Grid]:
        if not self.tiled:
            step, times = -self._period(role), self._copies(role)
            blocks = [sum_rotations(machine, x, step, times) for x in blocks]
        width = face(self.grid, role)[1]
        for views in zip(*(self.kernel.views(machine, x, role) for x in blocks), strict=True):
            yield [list(views[start : start + width]) for start in range(0, len(views), width)]


def _entrywise(operation: Callable[[Packed, Packed], Packed], a: _Grid, b: _Grid) -> _Grid:
    return [list(map(operation, x, y)) for x, y in zip(a, b, strict=True)]


def _quarters(grid: _Grid) -> list[_Grid]:
    height, width = len(grid) // 2, len(grid[0]) // 2
    return [
        [row[left : left + width] for row in grid[top : top + height]]
        for top in (0, height)
        for left in (0, width)
    ]


def _multiply(machine: Machine, a: _Grid, b: _Grid, levels: int) -> _Grid:
    """The product of two grids: `levels` of Strassen's recursion, then the schoolbook."""
    if levels == 0:
        columns = list(zip(*b, strict=True))
        return [
            [reduce(machine.add, map(machine.multiply, row, column)) for column in columns]
            for row in a
        ]

    def add(x: _Grid, y: _Grid) -> _Grid:
        return _entrywise(machine.add, x, y)

    def subtract(x: _Grid, y: _Grid) -> _Grid:
        return _entrywise(machine.subtract, x, y)

    def multiply(x: _Grid, y: _Grid) -> _Grid:
        return _multiply(machine, x, y, levels - 1)

    a11, a12, a21, a22 = _quarters(a)
    b11, b12, b21, b22 = _quarters(b)
    m1 = multiply(add(a11, a22), add(b11, b22))
    m2 = multiply(add(a21, a22), b11)
    m3 = multiply(a11, subtract(b12, b22))
    m4 = multiply(a22, subtract(b21, b11))
    m5 = multiply(add(a11, a12), b22)
    m6 = multiply(subtract(a21, a11), add(b11, b12))
    m7 = multiply(subtract(a12, a22), add(b21, b22))
    upper = zip(add(subtract(add(m1, m4), m5), m7), add(m3, m5), strict=True)
    lower = zip(add(m2, m4), add(add(subtract(m1, m2), m3), m6), strict=True)
    return [x + y for x, y in (*upper, *lower)]


def giant_step(span: int, slots: int) -> int:
    """About the root of the number of diagonals. A power of two, so that shapes share keys."""
    return 1 << math.isqrt(min(2 * span, slots) - 1).bit_length()


def switch_steps(span: int, slots: int) -> frozenset[int]:
    """The rotation keys that `permute` needs for slots below `span`."""
    giant = giant_step(span, slots)
    return frozenset({1, giant % slots, -giant % slots}) - {0}


def permute(
    machine: Machine, x: Packed, source: Index, target: Index, span: int, slots: int
) -> Packed:
    """Moves slot `source[i]` to `target[i]` and zeroes the rest, with one mask to a diagonal.

    Halevi and Shoup's baby steps and giant steps. Both are taken one after another, the giant
    ones by Horner's rule on each side of zero, so three keys serve any permutation.
    """
    giant = giant_step(span, slots)
    diagonals: defaultdict[int, defaultdict[int, list[int]]]
    diagonals = defaultdict(lambda: defaultdict(list))
    for start, end in zip(source.tolist(), target.tolist(), strict=True):
        distance = (start - end + slots // 2) % slots - slots // 2
        giants, babies = divmod(distance, giant)
        diagonals[babies][giants].append((start - babies) % slots)

    sums: dict[int, Packed] = {}
    for babies in range(max(diagonals) + 1):
        if babies:
            x = machine.rotate(x, 1)
        for giants, keep in diagonals[babies].items():
            sums[giants] = accumulate(machine, sums.get(giants), machine.mask(x, tuple(keep)))

    total = sums.get(0)
    for sign, farthest in ((1, max(sums)), (-1, -min(sums))):
        side = None
        for giants in range(farthest, 0, -1):
            if sign * giants in sums:
                side = accumulate(machine, side, sums[sign * giants])
            side = machine.rotate(side, sign * giant)
        if side is not None:
            total = accumulate(machine, total, side)
    return total
