"""Checks on what callers pass and on what messages claim."""

import hashlib

from .._io.container import Container
from .._io.limits import check_limit
from ._slots import SLOTS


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
