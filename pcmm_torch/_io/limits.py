"""Limits on the memory, the work and the threads that a file, a message or one call may ask for."""

import math
import operator
import os
import re
import stat
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, Literal, SupportsIndex, cast

from .._errors import FormatError, RangeError
from .extras import loaded_torch
from .machine import cores

Name = Literal[
    "max_elements",
    "max_dimensions",
    "max_plan_side",
    "max_layers",
    "max_file_bytes",
    "max_header_bytes",
    "max_giant_steps",
    "max_cache_bytes",
]

_DEFAULTS: dict[Name, int] = {
    "max_elements": 2**27,
    "max_dimensions": 16,
    "max_plan_side": 2**24,
    "max_layers": 10_000,
    "max_file_bytes": 2**34,
    "max_header_bytes": 2**24,
    "max_giant_steps": 2**32,
    "max_cache_bytes": 2**31,
}
_MOST_DIMENSIONS = 30  # numpy broadcasts up to 32 axes, and the stored points take two
_READ_BYTES = 2**20

_chosen: dict[Name, int] = {}
_threads: int | None = None


class LimitError(RangeError, FormatError):
    """Something is past a limit. It is both kinds of error, as a call or a file may be at fault."""


def _variable(name: Name) -> str:
    return f"PCMM_{name.upper()}"


def limit(name: Name) -> int:
    """The value from `set_limits`, or else from the environment, or else the default."""
    if chosen := _chosen.get(name):
        return chosen
    text = os.environ.get(_variable(name), "").strip()
    if not text:
        return _DEFAULTS[name]
    if power := re.fullmatch(r"2\*\*([0-9]{1,2})", text):
        return 1 << int(power[1])
    if re.fullmatch(r"[1-9][0-9]{0,29}", text):
        return int(text)
    raise ValueError(
        f"{_variable(name)} must be a positive integer, such as 1000000 or 2**20, not {text!r}"
    )


def get_limits() -> dict[str, int]:
    """Every limit's name and present value."""
    return {name: limit(name) for name in _DEFAULTS}


def set_limits(**limits: int | None) -> None:
    """Change the named limits for every thread of this process.

    `None` goes back to the limit's environment variable, such as `PCMM_MAX_ELEMENTS`, or without
    one to its default.
    """
    for name, value in limits.items():
        if name not in _DEFAULTS:
            raise TypeError(f"there is no limit {name!r}; choose from {', '.join(_DEFAULTS)}")
        if isinstance(value, bool) or not isinstance(value, SupportsIndex | None):
            raise TypeError(f"{name} must be a positive integer or None, not {value!r}")
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
    for name, value in cast(dict[Name, int | None], limits).items():
        if value is None:
            _chosen.pop(name, None)
        else:
            _chosen[name] = operator.index(value)


def check_limit(name: Name, amount: int, claim: str, remedy: str = "") -> None:
    """Refuse an `amount` past a limit. `claim` states it, as in "the bundle has 12 layers"."""
    if amount > (most := limit(name)):
        raise LimitError(
            f"{claim}, past the limit {name}={most}. {remedy or 'Check that this is meant'}, or "
            f"raise the limit with {_variable(name)} or pcmm_torch.set_limits({name}=...)."
        )


def check_shape(shape: Sequence[int], what: str) -> None:
    """Refuse a tensor that is too large. An empty axis counts as 1, as the rest are indexed."""
    check_limit("max_dimensions", len(shape), f"{what} has {len(shape)} axes", "Reshape it")
    if len(shape) > _MOST_DIMENSIONS:
        raise LimitError(
            f"{what} has {len(shape)} axes. Reshape it to {_MOST_DIMENSIONS} or fewer."
        )
    claim = f"{what} has the shape {tuple(shape)}"
    check_limit("max_elements", math.prod(filter(None, shape)), claim, "Work in smaller batches")


def power_of_two(bound: int) -> int:
    """A bound as it is published, rounded up: exact, it would give away a norm of the weights."""
    return 1 << max(bound - 1, 0).bit_length()


def describe_integer(value: int) -> str:
    """A magnitude for a message: in full when short, otherwise as a power of two."""
    if value < 2**32:
        return str(value)
    exponent = f"{math.log2(value):.1f}" if value & (value - 1) else value.bit_length() - 1
    return f"{value} (2**{exponent})" if value < 2**64 else f"2**{exponent}"


def check_bound(bound: int, max_bound: int, operation: str) -> int:
    """Return `bound` if a result that large could be decrypted."""
    if bound > max_bound:
        excess = ((bound - 1) // max_bound).bit_length()
        raise RangeError(
            f"{operation} could give integers up to {describe_integer(bound)}, but only those up "
            f"to {describe_integer(max_bound)} can be decrypted. Lower weight_bits or the input's "
            f"bits (max_abs, for integers) by {excess} in all, decrypt and encrypt again before "
            "this step, or use a scheme or key with more range (pcmm_torch.paillier)."
        )
    return bound


def set_threads(count: int) -> None:
    """For the commands, which may run with torch or without."""
    global _threads
    _threads = count
    if torch := loaded_torch():
        torch.set_num_threads(count)


def thread_count() -> int:
    """For one call: torch's count once torch is imported, or else one for each usable core."""
    try:
        return int(sys.modules["torch"].get_num_threads())
    except (KeyError, AttributeError):
        named = os.environ.get("OMP_NUM_THREADS", "")  # which torch would have obeyed
        return _threads or (int(named) if re.fullmatch("[1-9][0-9]{0,3}", named) else cores())


def known_size(file: BinaryIO) -> int | None:
    """The bytes in a file. A pipe or a device does not tell."""
    status = os.fstat(file.fileno())
    return status.st_size if stat.S_ISREG(status.st_mode) and status.st_size else None


def read_rest(file: BinaryIO, name: Name, origin: str, start: bytes = b"") -> bytes:
    """All of `file`, of which `start` has been read, within a limit on bytes."""
    if size := known_size(file):
        check_limit(name, size, f"{origin} has {size} bytes")
        file.seek(0)
        return file.read(size)
    chunks, size = [start], len(start)
    while chunk := file.read(_READ_BYTES):
        size += len(chunk)
        check_limit(name, size, f"{origin} has at least {size} bytes")
        chunks.append(chunk)
    return b"".join(chunks)


def read_file(path: str | os.PathLike[str], name: Name = "max_file_bytes") -> bytes:
    """A whole file, within a limit on bytes."""
    with Path(path).open("rb") as file:
        return read_rest(file, name, repr(os.fspath(path)))
