"""Hashing to points between which nobody knows a relation: RFC 9380's P256_XMD:SHA-256_SSWU_RO_."""

from collections.abc import Iterable
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .points import job

_PRIME = 2**256 - 2**224 + 2**192 + 2**96 - 1
_MAX_TAG_BYTES = 255
_UNIFORM_BYTES = 48  # for one element of the field, so that reducing it leaves no bias


def _expand(message: bytes, tag: bytes) -> bytes:
    """The bytes for two elements, by `expand_message_xmd` of section 5.3.1."""
    suffix = tag + bytes([len(tag)])
    length = (2 * _UNIFORM_BYTES).to_bytes(2, "big")
    seed = int.from_bytes(sha256(bytes(64) + message + length + b"\0" + suffix).digest(), "big")
    blocks = [b""]
    for index in (b"\1", b"\2", b"\3"):
        chained = seed ^ int.from_bytes(blocks[-1], "big")
        blocks.append(sha256(chained.to_bytes(32, "big") + index + suffix).digest())
    return b"".join(blocks)


def hash_to_curve(messages: Iterable[bytes], tag: bytes) -> NDArray[np.uint64]:
    """One point for each public message, as (count, 8). `tag` separates one use from another."""
    if not 0 < len(tag) <= _MAX_TAG_BYTES:
        raise ValueError(f"a tag has 1 to {_MAX_TAG_BYTES} bytes, not {len(tag)}")
    elements = bytearray()
    for message in messages:
        uniform = _expand(message, tag)
        for half in (uniform[:_UNIFORM_BYTES], uniform[_UNIFORM_BYTES:]):
            elements += (int.from_bytes(half, "big") % _PRIME).to_bytes(32, "big")
    return _native.map_to_curve(job(), np.frombuffer(elements, np.uint8).reshape(-1, 2, 32))
