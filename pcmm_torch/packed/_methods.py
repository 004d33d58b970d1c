"""Chooses the algorithm and the coprime block for a dense product, by counted cost."""

import itertools
import math
from collections.abc import Iterator

from .._io.limits import limit
from ._bicyclic import Blocked, BmmOne, BmmTwo, Sizes
from ._segmented import BmmThree, SegLks
from ._slots import ROLES, ceil_div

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
