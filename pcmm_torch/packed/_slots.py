"""The operations on packed slots that every algorithm here is written against, and their costs."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from .._io.container import Container
from .._io.limits import check_limit
from .._pickles import pickled

SLOTS = 4096
"""The slots that one rotation cycles through: all of CKKS's, and one of BFV's two rows."""

# A rotation key is 0.7 MB on the wire. Past the first limit, only the commonest steps keep one.
_MOST_KEYS = 32
_COMMONEST_STEPS = 8

Role = Literal["left", "right", "product"]
ROLES: tuple[Role, Role, Role] = ("left", "right", "product")
Packed = Any
"""A machine's own form of one vector of slots."""
Index = NDArray[np.int64]


class Machine(Protocol):
    """Arithmetic on vectors of slots. No operation changes its arguments."""

    def add(self, x: Packed, y: Packed) -> Packed: ...

    def subtract(self, x: Packed, y: Packed) -> Packed: ...

    def multiply(self, x: Packed, y: Packed) -> Packed:
        """Slot by slot. Products can be added, but only rotated once relinearised."""

    def relinearize(self, x: Packed) -> Packed: ...

    def rotate(self, x: Packed, step: int) -> Packed:
        """Slot i takes the value of slot i + step."""

    def mask(self, x: Packed, keep: Sequence[int]) -> Packed:
        """Zeroes all slots but `keep`, which is hashable and not empty."""

    def lower(self, x: Packed, *, masked: bool) -> Packed:
        """Gives up the prime that pays for masks, which makes all later steps cheaper."""


class Circuit(Protocol):
    """One algorithm at one size: where the entries go, and what the server does with them."""

    @property
    def slots(self) -> int: ...

    @property
    def mask_depth(self) -> int:
        """The most masks on any path through `run`."""

    def ciphertexts(self, role: Role) -> int: ...

    def spare_prime(self, role: Role) -> bool:
        """Whether this operand must arrive with the prime that pays for masks."""

    def run(
        self, machine: Machine, left: Sequence[Packed], right: Sequence[Packed]
    ) -> list[Packed]: ...


@pickled
@dataclass(frozen=True)
class Cost:
    """What one product takes. `ciphertexts` counts the left operand, the right and the product."""

    multiplications: int
    masks: int
    rotations: int
    mask_depth: int
    ciphertexts: tuple[int, int, int]


class Tally:
    """A machine that only counts. Its vectors are their own depth in masks."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.multiplications = 0
        self.masks = 0
        self.steps: Counter[int] = Counter()

    def add(self, x: int, y: int) -> int:
        return max(x, y)

    subtract = add

    def multiply(self, x: int, y: int) -> int:
        self.multiplications += 1
        return max(x, y)

    def relinearize(self, x: int) -> int:
        return x

    def rotate(self, x: int, step: int) -> int:
        if step % self.slots:
            self.steps[step % self.slots] += 1
        return x

    def mask(self, x: int, keep: Sequence[int]) -> int:
        self.masks += 1
        return x + 1

    def lower(self, x: int, *, masked: bool) -> int:
        return x


def rehearse(circuit: Circuit) -> tuple[Cost, frozenset[int]]:
    """Runs a circuit without data. Returns its cost, and the steps that need a rotation key."""
    tally = Tally(circuit.slots)
    left, right = ([0] * circuit.ciphertexts(role) for role in ("left", "right"))
    depths = circuit.run(tally, left, right)
    own = len(tally.steps) if len(tally.steps) <= _MOST_KEYS else _COMMONEST_STEPS
    keyed = frozenset(step for step, _ in tally.steps.most_common(own))
    keyed = keyed.union(*(route(step, keyed, circuit.slots) for step in tally.steps))
    rotations = sum(
        len(route(step, keyed, circuit.slots)) * times for step, times in tally.steps.items()
    )
    sizes = (len(left), len(right), len(depths))
    return Cost(tally.multiplications, tally.masks, rotations, max(depths, default=0), sizes), keyed


def route(step: int, keyed: frozenset[int], slots: int) -> list[int]:
    """The rotations that add up to `step`: itself if it has a key, else signed powers of two."""
    step %= slots
    if step in keyed:
        return [step]
    parts, power = [], 1
    while step and power < slots:
        if step % 2:
            digit = 2 - step % 4
            parts.append(digit * power % slots)
            step -= digit
        step //= 2
        power *= 2
    return parts


def accumulate(machine: Machine, total: Packed | None, term: Packed) -> Packed:
    """Adds to a sum that starts as None, because SEAL has no free encryption of zero."""
    return term if total is None else machine.add(total, term)


def sum_rotations(machine: Machine, x: Packed, step: int, times: int) -> Packed:
    """Sums `x` rotated by 0, step, ..., (times - 1) * step.

    It takes floor(log2(times)) + popcount(times) - 1 rotations. With a negative step this is
    Chen et al.'s Repeat (Algorithm 3); with a positive one, lines 3 to 12 of Gao et al.'s
    Algorithm 4, whose line 9 must add the rotated sum to the input, not to itself.
    """
    total, summed = x, 1
    for bit in f"{times:b}"[1:]:
        total = machine.add(total, machine.rotate(total, summed * step))
        summed *= 2
        if bit == "1":
            total = machine.add(x, machine.rotate(total, step))
            summed += 1
    return total


def segments(length: int, slots: int) -> Iterator[Index]:
    """Cuts the positions 0 to length - 1 into runs that each fill one ciphertext."""
    for start in range(0, length, slots):
        yield np.arange(start, min(start + slots, length))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def require(value: object, kind: type, name: str, hint: str) -> None:
    if not isinstance(value, kind):
        found = f"{type(value).__module__.split('._')[0]}.{type(value).__name__}"
        raise TypeError(f"{name} must be a packed.{kind.__name__}, not a {found}; {hint}")


def check_ciphertexts(count: int, what: str, remedy: str = "") -> None:
    """Every slot counts as an element, used or not, for it takes the same memory."""
    claim = f"{what} takes {count} ciphertexts of {SLOTS} values"
    check_limit("max_elements", count * SLOTS, claim, remedy)


def read_sizes(container: Container, name: str, *, least: int = 1) -> tuple[int, ...]:
    """A field that holds a short list of sizes."""
    sizes = container.json(name)
    if not (
        isinstance(sizes, list)
        and len(sizes) <= 32
        and all(type(size) is int and least <= size < 2**32 for size in sizes)
    ):
        raise container.error(name, "is not a list of sizes")
    return tuple(sizes)


def read_digest(container: Container, name: str) -> str:
    if len(digest := container.hex(name)) != hashlib.sha256().digest_size:
        raise container.error(name, "is not a SHA-256 digest")
    return digest.hex()
