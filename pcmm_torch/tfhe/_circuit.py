"""Circuits of weighted sums and table lookups on digits, and integers in signed-binary digits.

Arithmetic is first traced into a graph of wires, one wire a bootstrap. Tracing folds what is known,
shares what repeats and tracks the noise. Evaluation then runs only the wires that a result needs.
"""

import functools
import itertools
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

MODULUS = 32
"""Messages are residues modulo this."""

MAX_QUADRATIC_WEIGHT = 225
"""The largest sum of squared weights that the parameter set allows before a bootstrap."""

Table = tuple[int, ...]
Job = tuple[list[tuple[bytes, int]], int, Table]
Bootstrap = Callable[[list[Job]], list[bytes]]
"""For each (terms, constant, table), a ciphertext of `table[constant + the weighted sum]`."""

_ANY_DIGIT = frozenset({-1, 0, 1})
_serials = itertools.count()


class Wire:
    """A ciphertext of -1, 0 or 1, or the bootstrap that is still to give it."""

    __slots__ = ("ciphertext", "deferred", "level", "selector", "serial", "table", "values")

    def __init__(self, ciphertext: bytes = b"", values: frozenset[int] = _ANY_DIGIT) -> None:
        self.ciphertext = ciphertext
        self.values = values
        self.serial = next(_serials)
        self.level = 0
        self.selector = _Sum((), 0)
        self.table: Table = ()
        # A deferred wire equals its selector, so its bootstrap would only lower the noise. Its
        # users take the selector in its place for as long as their own noise allows.
        self.deferred = False


class Digit(NamedTuple):
    """`sign` times a wire, or the known value `sign` if there is none."""

    sign: int
    wire: Wire | None = None

    def __neg__(self) -> "Digit":
        return Digit(-self.sign, self.wire)


ZERO = Digit(0)
Terms = Sequence[tuple[int, Digit]]


class _Sum(NamedTuple):
    """Distinct wires in order of creation, each with a weight that is not zero, and a constant."""

    weights: tuple[tuple[Wire, int], ...]
    constant: int

    @staticmethod
    def merge(terms: Iterable[tuple[Wire | None, int]]) -> "_Sum":
        totals: Counter[Wire | None] = Counter()
        for wire, weight in terms:
            totals[wire] += weight
        weights = [(wire, weight) for wire, weight in totals.items() if wire and weight]
        return _Sum(tuple(sorted(weights, key=lambda pair: pair[0].serial)), totals[None])

    @staticmethod
    def of(terms: Terms) -> "_Sum":
        return _Sum.merge((digit.wire, weight * digit.sign) for weight, digit in terms)

    def times(self, factor: int) -> "_Sum":
        weights = tuple((wire, factor * weight) for wire, weight in self.weights)
        return _Sum(weights, factor * self.constant)

    def inlined(self) -> "_Sum":
        """The same sum, with each deferred wire replaced by its selector."""
        terms: list[tuple[Wire | None, int]] = [(None, self.constant)]
        for wire, weight in self.weights:
            if wire.deferred:
                inner = wire.selector.times(weight)
                terms += [*inner.weights, (None, inner.constant)]
            else:
                terms.append((wire, weight))
        return _Sum.merge(terms)

    def values(self) -> frozenset[int]:
        """All that the sum can come to."""
        sums = {self.constant}
        for wire, weight in self.weights:
            sums = {total + weight * value for total in sums for value in wire.values}
        return frozenset(sums)

    def quadratic_weight(self) -> int:
        return sum(weight * weight for _, weight in self.weights)


@functools.lru_cache(maxsize=4096)
def _table(points: frozenset[tuple[int, int]]) -> Table:
    """A table through the points (selector, output) that one bootstrap can apply.

    Entries half the modulus apart must have one sum (Klemsa and Önen, section 2.2.2).
    """
    known = {selector % MODULUS: output for selector, output in points}
    opposite = {(index + MODULUS // 2) % MODULUS: output for index, output in known.items()}
    sums = {known[index] + opposite[index] for index in known.keys() & opposite.keys()} or {0}
    if len(known) < len(points) or len(sums) > 1:
        raise AssertionError(f"no bootstrap gives {sorted(points)}")
    total = sums.pop()
    unused = [0] * (MODULUS // 2) + [total] * (MODULUS // 2)
    return tuple(
        known.get(index, total - opposite[index] if index in opposite else unused[index])
        for index in range(MODULUS)
    )


def is_digit(terms: Terms) -> bool:
    """Whether a sum is -1, 0 or 1 whatever its wires hold."""
    return _Sum.of(terms).values() <= _ANY_DIGIT


class Circuit:
    """The bootstraps of one operation on whole tensors.

    Noise adds up by squares only between different ciphertexts, so equal ones must be one wire.
    Hence inputs are matched by content and, as a bootstrap is deterministic, wires by their recipe.
    """

    def __init__(self) -> None:
        self._inputs: dict[bytes, Wire] = {}
        self._wires: dict[tuple[_Sum, Table], Wire] = {}

    def input(self, digit: Digit) -> Digit:
        """An evaluated digit, as a digit of this circuit."""
        if digit.wire is None:
            return digit
        return Digit(digit.sign, self._inputs.setdefault(digit.wire.ciphertext, digit.wire))

    def lookup(self, function: Callable[[int], int], terms: Terms) -> Digit:
        """`function` of a weighted sum of digits: one bootstrap, unless the result is known."""
        total = _Sum.of(terms)
        return self._apply({value: function(value) for value in total.values()}, total)

    def combine(self, terms: Terms) -> Digit:
        """A weighted sum that the caller knows to be -1, 0 or 1. Its bootstrap is deferred."""
        total = _Sum.of(terms)
        return self._apply({value: value for value in total.values() & _ANY_DIGIT}, total)

    def _apply(self, outputs: dict[int, int], total: _Sum) -> Digit:
        values = frozenset(outputs.values())
        if len(values) == 1:
            return Digit(min(values))
        if copy := _copy_of_wire(outputs, total):
            return copy
        selector = _within_noise(total)
        if not selector.weights:
            return Digit(outputs[selector.constant])

        # Of the four forms that differ only in signs, keep the one that leads with plus twice.
        turn = 1 if selector.weights[0][1] > 0 else -1
        points = {turn * value: output for value, output in outputs.items()}
        sign = 1 if points[max(value for value in points if points[value])] > 0 else -1
        linear = all(sign * output == value for value, output in points.items())
        table = _table(frozenset((value, sign * output) for value, output in points.items()))
        recipe = selector.times(turn), table
        if recipe not in self._wires:
            wire = self._wires[recipe] = Wire(values=frozenset(sign * value for value in values))
            wire.selector, wire.table = recipe
            wire.level = 1 + max(source.level for source, _ in selector.weights)
            wire.deferred = linear
        return Digit(sign, self._wires[recipe])

    def evaluate(self, results: Iterable[Digit], bootstrap: Bootstrap) -> None:
        """Give each result its ciphertext, with one call of `bootstrap` for each level."""
        self._wires.clear()
        levels = _pending_levels(results)
        for level in sorted(levels):
            wires = levels.pop(level)
            jobs = [_job(wire, bootstrap) for wire in wires]
            for wire, ciphertext in zip(wires, bootstrap(jobs), strict=True):
                # Dropping the selector frees each ciphertext after its last use.
                wire.ciphertext, wire.selector = ciphertext, _Sum((), 0)
                wire.level, wire.deferred = 0, False


def _copy_of_wire(outputs: dict[int, int], total: _Sum) -> Digit | None:
    """The sum's only wire or its negative, if that is what the lookup gives."""
    if len(total.weights) == 1:
        [(wire, weight)] = total.weights
        for sign in (1, -1):
            if all(outputs.get(total.constant + weight * v) == sign * v for v in wire.values):
                return Digit(sign, wire)
    return None


def _within_noise(total: _Sum) -> _Sum:
    """Inline as many deferred wires as the noise allows. The noisiest get their bootstrap."""
    while (selector := total.inlined()).quadratic_weight() > MAX_QUADRATIC_WEIGHT:
        noise = {
            wire: weight * weight * wire.selector.quadratic_weight()
            for wire, weight in total.weights
            if wire.deferred
        }
        if not noise:
            raise AssertionError(f"a sum has quadratic weight {selector.quadratic_weight()}")
        max(noise, key=noise.__getitem__).deferred = False
    return selector


def _pending_levels(results: Iterable[Digit]) -> dict[int, list[Wire]]:
    levels: dict[int, list[Wire]] = defaultdict(list)
    seen = set()
    stack = [digit.wire for digit in results if digit.wire]
    while stack:
        wire = stack.pop()
        if not wire.ciphertext and wire not in seen:
            seen.add(wire)
            levels[wire.level].append(wire)
            stack += [source for source, _ in wire.selector.weights]
    return levels


def refreshing(digit: Digit, carrier: bytes) -> Job:
    """A bootstrap that gives a ciphertext of `digit` which looks like no other.

    A known digit is looked up from `carrier`, which is a ciphertext of any digit. The entries that
    no digit selects are random, so that a guess at the circuit cannot be checked by running it.
    """
    half = [secrets.randbelow(MODULUS) - MODULUS // 2 for _ in range(MODULUS // 2)]
    outputs = {value: digit.sign * value if digit.wire else digit.sign for value in _ANY_DIGIT}
    half[0], half[1], half[-1] = outputs[0], outputs[1], -outputs[-1]
    source = digit.wire.ciphertext if digit.wire else carrier
    return [(source, 1)], 0, (*half, *(-entry for entry in half))


def _job(wire: Wire, bootstrap: Bootstrap) -> Job:
    """A wire's bootstrap, with its noise checked again on the ciphertexts themselves.

    Tracing cannot see that a wire will repeat a bootstrap of an earlier operation, and so equal an
    input. If that makes a sum too noisy, one of the two is given noise of its own.
    """
    terms = [(source.ciphertext, weight) for source, weight in wire.selector.weights]
    while True:
        merged: Counter[bytes] = Counter()
        repeat = None
        for index, (ciphertext, weight) in enumerate(terms):
            repeat = index if ciphertext in merged else repeat
            merged[ciphertext] += weight
        if repeat is None or sum(w * w for w in merged.values()) <= MAX_QUADRATIC_WEIGHT:
            return terms, wire.selector.constant, wire.table
        ciphertext, weight = terms[repeat]
        identity = _table(frozenset((value, value) for value in _ANY_DIGIT))
        terms[repeat] = bootstrap([([(ciphertext, 1)], 0, identity)])[0], weight


class Number:
    """Digits of -1, 0 or 1, the least significant first, and a public bound on the magnitude.

    The top digit is never a known zero, so a known zero has no digits at all. Immutable.
    """

    __slots__ = ("bound", "digits")

    def __init__(self, digits: Iterable[Digit] = (), bound: int | None = None) -> None:
        kept = [] if bound == 0 else list(digits)
        while kept and kept[-1] == ZERO:
            kept.pop()
        self.digits = tuple(kept)
        reach = sum(1 << place for place, digit in enumerate(kept) if digit != ZERO)
        self.bound = reach if bound is None else min(bound, reach)

    @staticmethod
    def known(value: int) -> "Number":
        """A public integer."""
        sign, size = (1 if value > 0 else -1), abs(value)
        return Number(Digit(sign * (size >> place & 1)) for place in range(size.bit_length()))

    @property
    def width(self) -> int:
        return len(self.digits)

    @property
    def trailing_zeros(self) -> int:
        """How many of the lowest digits are known to be zero."""
        return next((place for place, digit in enumerate(self.digits) if digit != ZERO), 0)

    def digit(self, place: int) -> Digit:
        return self.digits[place] if place < self.width else ZERO

    def low(self, count: int) -> "Number":
        """The number in the `count` lowest digits."""
        return Number(self.digits[:count])

    def high(self, count: int) -> "Number":
        """The number in the other digits. The low ones may cancel it in part, so it rounds up."""
        return Number(self.digits[count:], -(-self.bound >> count))

    def __lshift__(self, count: int) -> "Number":
        if not self.digits:
            return self
        return Number((ZERO,) * count + self.digits, self.bound << count)

    def __neg__(self) -> "Number":
        return Number((-digit for digit in self.digits), self.bound)
