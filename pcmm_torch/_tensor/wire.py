"""The stored form of an `EncryptedTensor`."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import UnsupportedError
from .._io.atomic import Buffer
from .._io.container import Container, peek
from .._io.limits import check_shape
from .._io.plain import Dtype, Floats
from .._scheme.public import Public
from .._scheme.scheme import EC_ELGAMAL, SCHEMES, Cipher
from .scales import broadcasts_to, compact, is_valid

FORMAT = "pcmm.tensor"
VERSION = 1

_DTYPES: dict[str, Dtype] = {"int64": "int64", "float32": "float32", "float64": "float64"}


class Stored(NamedTuple):
    """The arguments of `EncryptedTensor`, with the ciphertexts as they may leave the process."""

    key: Public
    cipher: Cipher
    shape: tuple[int, ...]
    scale: Floats
    bound: int
    dtype: Dtype
    exact: bool = False


class Header(NamedTuple):
    """What a stored tensor says of itself."""

    scheme: str
    shape: tuple[int, ...]
    bound: int
    key_bits: int


def store(x: Stored) -> tuple[dict[str, str], dict[str, NDArray[Any]]]:
    scheme = x.key._scheme
    fields = {
        "scheme": scheme.name,
        "public_key": scheme.key_bytes.hex(),
        "bound": str(x.bound),
        "dtype": x.dtype,
    }
    if x.exact and x.dtype != "int64":
        fields["exact"] = "true"
    data = scheme.encode(x.cipher).reshape(*x.shape, *scheme.wire_shape)
    return fields, {SCHEMES[scheme.name].array: data, "scale": x.scale}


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


def restore(container: Container) -> Stored:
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
    if dtype == "int64" and (scale != 1).any():
        raise container.error("scale", "is not 1, though the tensor holds integers")
    data = container.array(entry.array, np.uint8, (*shape, *scheme.wire_shape))
    cipher = scheme.decode(data.reshape(-1, *scheme.wire_shape))
    return Stored(
        key, cipher, shape, compact(scale.copy()), bound, dtype, "exact" in container.fields
    )
