"""Moves the slots of one ciphertext, to switch between row encoding and bicyclic encoding."""

import math
from collections import defaultdict

from ._slots import Index, Machine, Packed, accumulate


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
