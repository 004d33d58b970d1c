"""One integer in signed-binary digits, and all that can be done to it with no bootstrap."""

from collections.abc import Iterable

from ._circuit import ZERO, Digit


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
