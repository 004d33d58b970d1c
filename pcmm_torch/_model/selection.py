"""Which layers `only` and `exclude` choose, and the bits that a `{glob: bits}` mapping gives."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any, Literal

from .._io.plain import check_integer
from .._io.terminal import escape

Only = str | Iterable[str] | Callable[[str, Any], bool] | None
Bits = int | Literal["auto"] | Mapping[str, int | Literal["auto"]]
Names = Sequence[str]
"""All the names of one layer. It has several if a model holds it in several places."""


MOST_BITS = {"weight_bits": 24, "activation_bits": 32}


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
                f"name such as {', '.join(repr(escape(hint, limit=80)) for hint in hints)}."
            )


def _marked(
    option: str, rule: Only, layers: Sequence[Names], owners: Iterable[tuple[Names, Any]]
) -> list[bool]:
    if callable(rule) and not isinstance(rule, type) and not hasattr(rule, "forward"):
        return [any(rule(name, module) for name in names) for names, module in owners]
    if not isinstance(rule, Iterable):
        raise TypeError(
            f"{option} takes a list of module names or glob patterns, or a function (name, module) "
            f"-> bool, not a {type(rule).__name__}."
        )
    patterns = [rule] if isinstance(rule, str) else list(rule)
    _check_patterns(option, patterns, layers)
    return [any(_matches(pattern, names) for pattern in patterns) for names in layers]


def choose(
    only: Only,
    layers: Sequence[Names],
    modules: Sequence[Any],
    exclude: Only = None,
    *,
    paths: Sequence[Names] | None = None,
) -> list[bool]:
    """For each layer, whether `only` chooses it and `exclude` does not.

    A function is given a name and the layer's entry in `modules`. The name is the layer's, or the
    module's own if `paths` has those.
    """
    owners = list(zip(paths or layers, modules, strict=False))
    chosen = [True] * len(layers) if only is None else _marked("only=", only, layers, owners)
    if not any(chosen):
        raise ValueError(
            f"only= chooses none of the model's {len(layers)} linear and convolution layers, so "
            "nothing would be encrypted. Widen it, or leave it out."
        )
    if exclude is None:
        return chosen
    barred = _marked("exclude=", exclude, layers, owners)
    left = [wanted and not out for wanted, out in zip(chosen, barred, strict=True)]
    if not any(left):
        raise ValueError(
            f"exclude= leaves out every layer{'' if only is None else ' that only= chooses'}, so "
            "nothing would be encrypted. Narrow it, or leave it out."
        )
    return left


def _specificity(pattern: str, names: Names) -> tuple[bool, int]:
    return pattern in names, len(re.sub(r"[*?]|\[.*?\]", "", pattern))


def bits_for(option: str, bits: Bits, layers: Sequence[Names]) -> list[int | None]:
    """Each layer's value of the option `weight_bits` or `activation_bits`, or None for "auto".

    Of several matching patterns the most specific wins: the layer's own name, then the one with
    the most literal characters, then the later. A layer that none matches has "auto".
    """

    def checked(name: str, value: object) -> int | None:
        if not isinstance(value, str):
            return check_integer(name, value, 2, MOST_BITS[option])
        if value != "auto":
            raise TypeError(f'{name} must be an integer or "auto", not {value!r}.')
        return None

    if not isinstance(bits, Mapping):
        return [checked(option, bits)] * len(layers)
    _check_patterns(f"{option}=", bits, layers)
    values = {pattern: checked(f"{option}[{pattern!r}]", bits[pattern]) for pattern in bits}

    def of(names: Names) -> int | None:
        matching = [pattern for pattern in reversed(values) if _matches(pattern, names)]
        return values[max(matching, key=lambda p: _specificity(p, names))] if matching else None

    return [of(names) for names in layers]
