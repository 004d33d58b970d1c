"""Which layers the option `only` chooses, and the bits that a `{glob: bits}` mapping gives each."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

from .._display.terminal import inert
from .._io.plain import check_integer

Only = str | Iterable[str] | Callable[[str, Any], bool] | None
Bits = int | Mapping[str, int]
Names = Sequence[str]
"""All the names of one layer. It has several if a model holds it in several places."""

DEFAULT_WEIGHT_BITS = 8
DEFAULT_ACTIVATION_BITS = 12
_MOST_BITS = {"weight_bits": 16, "activation_bits": 32}


def _matches(pattern: str, names: Names) -> bool:
    """Whether the pattern names the layer, or a module that contains it."""
    paths = (path for name in names for path in accumulate(name.split("."), "{}.{}".format))
    return any(path == pattern or fnmatchcase(path, pattern) for path in paths)


def _check_patterns(option: str, patterns: Iterable[object], layers: Sequence[Names]) -> None:
    """Refuse each idle pattern: a typing slip would otherwise leave a layer in the clear."""
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                f"{option} takes module names or glob patterns, not a {type(pattern).__name__}."
            )
        if not any(_matches(pattern, names) for names in layers):
            known = [names[0] for names in layers]
            hints = difflib.get_close_matches(pattern, known) or known[:3]
            raise ValueError(
                f"{option} has {pattern!r}, which matches no linear or convolution layer. Use a "
                f"name such as {', '.join(repr(inert(hint, limit=80)) for hint in hints)}."
            )


def choose(only: Only, layers: Sequence[Names], modules: Sequence[Any]) -> list[bool]:
    """For each layer, whether `only` chooses it. A function is given a name and a module."""
    if only is None:
        return [True] * len(layers)
    if callable(only) and not isinstance(only, type) and not hasattr(only, "forward"):
        pairs = zip(layers, modules, strict=True)
        chosen = [any(only(name, module) for name in names) for names, module in pairs]
    elif isinstance(only, Iterable):
        patterns = [only] if isinstance(only, str) else list(only)
        _check_patterns("only=", patterns, layers)
        chosen = [any(_matches(pattern, names) for pattern in patterns) for names in layers]
    else:
        raise TypeError(
            "only= takes a list of module names or glob patterns, or a function (name, module) "
            f"-> bool, not a {type(only).__name__}."
        )
    if not any(chosen):
        raise ValueError(
            f"only= chooses none of the model's {len(layers)} linear and convolution layers, so "
            "nothing would be encrypted. Widen it, or leave it out."
        )
    return chosen


def _specificity(pattern: str, names: Names) -> tuple[bool, int]:
    return pattern in names, len(re.sub(r"[*?]|\[.*?\]", "", pattern))


def bits_for(option: str, bits: Bits, layers: Sequence[Names], *, default: int) -> list[int]:
    """Each layer's value of the option `weight_bits` or `activation_bits`.

    Of several matching patterns the most specific wins: the layer's own name, then the one with
    the most literal characters, then the later. A layer that none matches has `default`.
    """
    most = _MOST_BITS[option]
    if not isinstance(bits, Mapping):
        return [check_integer(option, bits, 2, most)] * len(layers)
    _check_patterns(f"{option}=", bits, layers)
    checked = {p: check_integer(f"{option}[{p!r}]", bits[p], 2, most) for p in reversed([*bits])}

    def of(names: Names) -> int:
        matching = [pattern for pattern in checked if _matches(pattern, names)]
        return checked[max(matching, key=lambda p: _specificity(p, names))] if matching else default

    return [of(names) for names in layers]
