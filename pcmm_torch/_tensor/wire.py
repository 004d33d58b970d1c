"""The stored form of an `EncryptedTensor`."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import UnsupportedError
from .._io.container import Buffer, Container, peek
from .._io.limits import check_shape
from .._io.plain import Floats
from .._scheme.scheme import EC_ELGAMAL, SCHEMES, Cipher
from .scales import broadcasts_to, compact, is_valid

if TYPE_CHECKING:
    from .._elgamal.keys import BasePublicKey
    from .tensor import EncryptedTensor

FORMAT = "pcmm.tensor"
VERSION = 1

_DTYPES = {"int64": torch.int64, "float32": torch.float32, "float64": torch.float64}


class Header(NamedTuple):
    """What a stored tensor says of itself."""

    scheme: str
    shape: tuple[int, ...]
    bound: int
    key_bits: int


def written_bound(bound: int, max_bound: int) -> int:
    """A computed bound, rounded up to a power of two: exact, it would give away a weight norm."""
    return min(1 << max(bound - 1, 0).bit_length(), max_bound)


def store(x: "EncryptedTensor") -> tuple[dict[str, str], dict[str, NDArray[Any]]]:
    scheme = x._scheme
    fields = {
        "scheme": scheme.name,
        "public_key": scheme.key_bytes.hex(),
        "bound": str(x.bound if x._fresh else written_bound(x.bound, scheme.max_bound)),
        "dtype": str(x.dtype).removeprefix("torch."),
    }
    data = scheme.encode(x._outgoing()).reshape(*x.shape, *scheme.wire_shape)
    return fields, {SCHEMES[scheme.name].array: data, "scale": x._scale}


def screen(container: Container) -> None:
    """Refuse a tensor past the limits. It trusts no field, as the checksum is still unchecked."""
    for entry in SCHEMES.values():
        if entry.array in container.names:
            check_shape(container.shape(entry.array)[: -entry.wire_dims], container.origin)


def _header(container: Container) -> Header:
    scheme = container.text("scheme")
    if scheme not in SCHEMES:
        raise UnsupportedError(
            f"the tensor uses the scheme {scheme[:80]!r}, and this release knows only "
            f"{' and '.join(SCHEMES)}. Upgrade pcmm-torch."
        )
    entry = SCHEMES[scheme]
    key = int.from_bytes(container.hex("public_key"))
    key_bits = 256 if scheme == EC_ELGAMAL else key.bit_length()
    bound = container.integer("bound", 0, 1 << min(key_bits, 8192))
    return Header(scheme, container.shape(entry.array)[: -entry.wire_dims], bound, key_bits)


def read_header(data: Buffer) -> Header:
    """Size up a stored tensor before paying to check and decode it."""
    return header_of(peek(data))


def header_of(container: Container) -> Header:
    """`read_header` for bytes that are already open."""
    container.expect(FORMAT, VERSION)
    screen(container)
    return _header(container)


def restore(
    container: Container,
) -> tuple["BasePublicKey", Cipher, tuple[int, ...], Floats, int, torch.dtype]:
    """The arguments of `EncryptedTensor`."""
    name, shape, _, _ = _header(container)
    entry, key_bytes = SCHEMES[name], container.hex("public_key")
    try:
        key = entry.public_key(key_bytes)
    except ValueError as error:
        raise container.error("public_key", f"is not a key of {name} ({error})") from None
    scheme = key._scheme
    bound = container.integer("bound", 0, scheme.max_bound)
    dtype = _DTYPES[container.choice("dtype", _DTYPES)]
    scale = container.array("scale", np.float64)
    if not broadcasts_to(scale.shape, shape):
        raise container.error("scale", f"has shape {scale.shape}, which does not fit {shape}")
    if not is_valid(scale):
        raise container.error("scale", "is not positive and finite")
    if dtype == torch.int64 and (scale != 1).any():
        raise container.error("scale", "is not 1, though the tensor holds integers")
    data = container.array(entry.array, np.uint8, (*shape, *scheme.wire_shape))
    cipher = scheme.decode(data.reshape(-1, *scheme.wire_shape))
    return key, cipher, shape, compact(scale.copy()), bound, dtype
