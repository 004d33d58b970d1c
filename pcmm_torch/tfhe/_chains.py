"""Addition-subtraction chains with free shifts (Klemsa and Önen, section 3.2), found by search."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

WINDOW = 12
_LIMIT = 2 << WINDOW  # a chain may overshoot its window on the way


class Step(NamedTuple):
    """`value << drop == (a << shift) * a_sign + b * b_sign`, where a, b and value are odd."""

    value: int
    a: int
    a_sign: int
    shift: int
    b: int
    b_sign: int
    drop: int


Chain = tuple[Step, ...]


def _steps(a: int, b: int) -> Iterator[Step]:
    """Each odd number below the limit that one addition makes from b and a shift of a."""
    for shift in range(WINDOW + 2):
        if (a << shift) - b >= _LIMIT:
            break
        for b_sign in (1, -1):
            if total := (a << shift) + b_sign * b:
                sign = 1 if total > 0 else -1
                drop = (total & -total).bit_length() - 1
                if (value := abs(total) >> drop) < _LIMIT:
                    yield Step(value, a, sign, shift, b, sign * b_sign, drop)


@functools.cache
def _sums(a: int, b: int) -> list[Step]:
    return [*_steps(a, b), *_steps(b, a)]


def _next_steps(chain: Chain) -> Iterator[Step]:
    """The steps that use the chain's last value."""
    values = [1, *(step.value for step in chain)]
    for value in values:
        yield from _sums(values[-1], value)


@functools.cache
def shortest_chains() -> dict[int, Chain]:
    """A chain for each odd number of a window, by a breadth-first search on first use."""
    best: dict[int, Chain] = {1: ()}
    frontier: list[Chain] = [()]
    for _ in range(2):
        frontier = [(*chain, step) for chain in frontier for step in _next_steps(chain)]
        for chain in frontier:
            best.setdefault(chain[-1].value, chain)
    # Two steps that both start from 1 are the only chains whose last step skips the one before.
    singles = [chain for chain in best.values() if len(chain) == 1]
    frontier += [first + second for first in singles for second in singles if first < second]
    # All chains of three steps are tried. For four, extending one chain a value reaches the rest.
    for length in (3, 4):
        for chain in frontier:
            for step in _next_steps(chain):
                if step.value not in best:
                    best[step.value] = (*chain, step)
        frontier = [chain for chain in best.values() if len(chain) == length]
    _sums.cache_clear()
    return {value: best[value] for value in range(1, 1 << WINDOW, 2)}


def windows(scalar: int) -> list[tuple[int, int]]:
    """Odd windows and their shifts, lowest first, that sum to `scalar` in the fewest additions.

    The paper recodes the scalar and then slides a window. This tries every signed cut instead.
    """
    chains = shortest_chains()

    @functools.cache
    def cheapest(rest: int) -> tuple[int, list[tuple[int, int]]]:
        zeros = (rest & -rest).bit_length() - 1
        rest >>= zeros
        options = [(len(chains[abs(rest)]), [(rest, 0)])] if abs(rest) in chains else []
        for width in range(1, min(WINDOW + 1, abs(rest).bit_length())):
            low = rest % (1 << width)
            for window in (low, low - (1 << width)):
                cost, above = cheapest(rest - window)
                options.append((len(chains[abs(window)]) + 1 + cost, [(window, 0), *above]))
        cost, cut = min(options, key=lambda option: option[0])
        return cost, [(window, shift + zeros) for window, shift in cut]

    return cheapest(scalar)[1] if scalar else []
