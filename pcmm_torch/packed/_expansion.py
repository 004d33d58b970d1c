"""Decompresses SEAL's objects within a cap, so that SEAL is never given compressed data.

SEAL would expand a few bytes without end. It would do so for any object nested in another, too,
so each is visited. The layouts are those of SEAL 4's `save_members`.
"""

import struct

import zstandard

from .._io.atomic import Buffer
from ._slots import SLOTS

# The magic number, the header's size and the major version; the compression; the object's size.
_HEADER = struct.Struct("<4sxBxxQ")
_SIGNATURE = b"\x5e\xa1\x10\x04"
_COMPRESSION_AT, _PLAIN, _ZSTD = 5, 0, 2
_COUNT = struct.Struct("<Q")

_MOST_GROWTH = 2  # real data is uniform in 50 or more bits of each 64, and grows by under 1.3
_READ_BYTES = 2**20
_FIELD_BYTES = {"Ciphertext": 73, "PublicKey": 73, "SecretKey": 48}  # before the coefficients
_PARAMETERS_BYTES = 32


def expanded(kind: str, data: Buffer) -> bytearray:
    """One of SEAL's objects with no compression in it, or a `ValueError` that says why not."""
    view = memoryview(data).cast("B")
    compression, members = _split(view)
    if _HEADER.size + len(members) != len(view) or compression not in (_PLAIN, _ZSTD):
        raise ValueError("its header does not fit it")
    plain = bytearray(view[: _HEADER.size])
    if compression == _ZSTD:
        _decompress(members, plain, _MOST_GROWTH * len(view))
        plain[_COMPRESSION_AT] = _PLAIN
        _COUNT.pack_into(plain, _HEADER.size - _COUNT.size, len(plain))
    else:
        plain += members
    _visit(kind, memoryview(plain))
    return plain


def _decompress(frames: memoryview, plain: bytearray, most: int) -> None:
    try:
        with zstandard.ZstdDecompressor().stream_reader(frames, read_across_frames=True) as reader:
            while chunk := reader.read(_READ_BYTES):
                plain += chunk
                if len(plain) > most:
                    raise ValueError(f"it expands to over {most:,} bytes, as no real one does")
    except zstandard.ZstdError as error:
        raise ValueError(f"it cannot be decompressed: {error}") from None


def _split(view: memoryview) -> tuple[int, memoryview]:
    """The compression and the members of the object with which `view` begins."""
    if len(view) >= _HEADER.size:
        signature, compression, size = _HEADER.unpack_from(view)
        if signature == _SIGNATURE and _HEADER.size <= size <= len(view):
            return compression, view[_HEADER.size : size]
    raise ValueError("it has no header of SEAL 4")


def _visit(kind: str, view: memoryview) -> memoryview:
    """Check the object with which `view` begins, and return what follows it."""
    compression, members = _split(view)
    if compression != _PLAIN:
        raise ValueError("a part of it is compressed a second time")
    if kind in _FIELD_BYTES:
        if rest := _visit("coefficients", members[_FIELD_BYTES[kind] :]):
            _visit("seed", rest)
    elif kind in ("RelinKeys", "GaloisKeys"):
        keys, rest = _count(members[_PARAMETERS_BYTES:])
        for _ in range(keys):
            parts, rest = _count(rest)
            for _ in range(parts):
                rest = _visit("PublicKey", rest)
    return view[_HEADER.size + len(members) :]


def _count(view: memoryview) -> tuple[int, memoryview]:
    """SEAL sets memory aside for a count before it reads what is counted."""
    if len(view) < _COUNT.size or (count := _COUNT.unpack_from(view)[0]) > 2 * SLOTS:
        raise ValueError("it has an impossible count of keys")
    return count, view[_COUNT.size :]
