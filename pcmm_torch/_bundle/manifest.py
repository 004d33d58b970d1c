"""A bundle's manifest: the public facts about its layers, and the hashes that bind its halves."""

import dataclasses
import functools
import hashlib
import json
import math
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

from .._errors import FormatError, UnsupportedError
from .._io.limits import check_limit, power_of_two
from .._io.record import REMEDY, Record
from .._io.terminal import escape
from .._pickles import pickled
from .._plan.geometry import Geometry, Shape, geometry_from_json
from .._plan.scheme import EC_ELGAMAL, SCHEMES, is_elgamal

FORMAT = "pcmm.bundle"
VERSION = 2

MANIFEST_NAME = "manifest.json"
SERVER_NAME = "server.safetensors"
CLIENT_NAMES = {"onnx": "client.onnx", "pytorch": "client.safetensors"}

COMPILING_COLUMNS = 5
"""Compiling a plan takes about as long as this many products with one column."""

_SHA256 = re.compile("[0-9a-f]{64}")


@pickled
class Half(NamedTuple):
    """The file of the server half or of the client half.

    `header` is the start of a PyTorch model's client half, which describes all the rest. With its
    own hash, a client can trust it before it has fetched any tensor.
    """

    name: str
    size: int
    sha256: str
    header: "Half | None" = None

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"size": self.size, "sha256": self.sha256}
        if self.header is not None:
            fields["header"] = self.header.to_json()
        return fields

    def verify(self, data: bytes, origin: str) -> None:
        """Refuse bytes that are not this file's."""
        if len(data) != self.size:
            raise FormatError(
                f"{origin} has {len(data)} bytes, where its manifest says {self.size}: it is cut, "
                f"altered or from another bundle. {REMEDY}"
            )
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise FormatError(
                f"{origin} does not match the checksum in its manifest: it is altered or from "
                f"another bundle. {REMEDY}"
            )


@pickled
@dataclasses.dataclass(frozen=True)
class LayerFacts:
    """What both parties know of an encrypted layer.

    A client's request has `input_bound`, and the reply to it is written with `output_bound`.
    `plan` is a position in the server half, which tied layers share, and `additions` is that
    plan's count for one row or patch.
    """

    name: str
    geometry: Geometry
    weight_bits: int
    activation_bits: int
    input_bound: int
    output_bound: int
    plan: int
    method: str
    additions: int

    @property
    def gain(self) -> int:
        """An upper limit of the weights' largest L1 norm, which itself is not published."""
        return self.output_bound // self.input_bound

    def reply_bound(self, request_bound: int) -> int:
        return power_of_two(self.gain * request_bound)

    def output_shape(self, shape: Sequence[int]) -> Shape:
        try:
            return self.geometry.for_request(shape).output_shape(shape)
        except ValueError as error:
            raise ValueError(f"layer '{escape(self.name)}': {error}") from None

    def is_set_up(self, shape: Sequence[int]) -> bool:
        """Whether a request sets a convolution up. A linear layer's set-up is a usual request."""
        return self.geometry.for_request(shape) is not self.geometry

    def reply_values(self, shape: Sequence[int]) -> int:
        return math.prod(self.output_shape(shape))

    def footprint(self, shape: Sequence[int]) -> int:
        """The ciphertexts that an input of `shape` causes to be made, the reply included."""
        return self.geometry.for_request(shape).footprint(shape)

    def work(self, shape: Sequence[int]) -> int:
        """An upper limit of the ciphertext additions for an input of `shape`."""
        geometry, per_column = self.geometry, self.additions
        if self.is_set_up(shape):
            return per_column * (shape[0] + COMPILING_COLUMNS)
        if geometry.transposed:  # overlaps are summed
            per_column += geometry.image_size
        return per_column * geometry.columns(shape)

    def row_blocks(self, count: int) -> list[range]:
        """The output features in at most `count` even blocks, none of which splits a group."""
        features = self.geometry.output_features
        groups = self.geometry.groups
        units = groups if groups > 1 else features
        count = min(max(count, 1), units)
        edges = (units * part // count * (features // units) for part in range(count + 1))
        return [range(start, stop) for start, stop in pairwise(edges)]

    @classmethod
    def parse(cls, record: Record) -> Self:
        fields = record.get("geometry", dict)
        try:
            geometry = geometry_from_json(fields)
        except FormatError as error:
            raise record.error("geometry", f"is refused ({escape(error, limit=300)})") from None
        output_bound = record.integer("output_bound", 1, 2**63)
        if output_bound != power_of_two(output_bound):
            raise record.error("output_bound", f"is {output_bound}, not a power of two")
        return cls(
            record.get("name", str),
            geometry,
            record.integer("weight_bits", 2, 64),
            record.integer("activation_bits", 2, 32),
            record.integer("input_bound", 1, 2**32),
            output_bound,
            record.integer("plan", 0, 2**31),
            record.get("method", str),
            record.integer("additions", 0, 2**63),
        )


@pickled
@dataclasses.dataclass(frozen=True)
class Manifest:
    """`plain` gives the kind of each part that keeps its weights at the client, and `exposed` the
    client's tensor for each encrypted layer whose weight the client needs as well.

    `images` has, for each layer, the SHA-256 of its image on each curve that the owner committed
    to. It is None in a manifest of version 1. One that has gained them in memory remembers its
    `former_digest`, which is no part of its content.
    """

    source: str
    schemes: tuple[str, ...]
    layers: Mapping[str, LayerFacts]
    plain: Mapping[str, str]
    exposed: Mapping[str, str]
    server: Half
    client: Half
    images: Mapping[str, Mapping[str, str]] | None = None
    former_digest: str | None = dataclasses.field(default=None, compare=False)

    def with_images(self, images: Mapping[str, Mapping[str, str]]) -> Self:
        """The same bundle in today's version. A layer that `images` lacks gets no hashes."""
        every = {name: dict(images.get(name, {})) for name in self.layers}
        return dataclasses.replace(
            self, schemes=self._served(), images=every, former_digest=self.digest
        )

    def image_hashes(self, curve: str) -> dict[str, str]:
        """By layer, for those that have one."""
        return {name: by[curve] for name, by in (self.images or {}).items() if curve in by}

    def checked_curves(self) -> list[str]:
        """Those on which every layer has a hash."""
        return [name for name in EC_ELGAMAL if self.image_hashes(name).keys() == self.layers.keys()]

    def layer(self, name: str) -> LayerFacts:
        if not isinstance(name, str):
            raise TypeError(f"a layer's name is a str, not a {type(name).__name__}.")
        if name not in self.layers:
            some = ", ".join(f"'{escape(known, limit=80)}'" for known in [*self.layers][:3])
            raise ValueError(
                f"the bundle has no layer '{escape(name, limit=200)}'. Its layers are {some}"
                f"{' and others' if len(self.layers) > 3 else ''}."
            )
        return self.layers[name]

    def _served(self) -> tuple[str, ...]:
        """A layer that fits one curve fits the other, which version 1 did not know of."""
        curves = EC_ELGAMAL.values() if any(map(is_elgamal, self.schemes)) else ()
        return tuple(dict.fromkeys([*curves, *self.schemes]))

    def check_scheme(self, scheme: str) -> None:
        if scheme not in self._served():
            raise UnsupportedError(
                f"the bundle serves {escape(' and '.join(self._served()), limit=200)}, not "
                f"{escape(scheme, limit=80)}. Use a key of a scheme that it serves, or export it "
                "with fewer bits."
            )

    def _content(self) -> dict[str, Any]:
        layers = []
        for name, layer in self.layers.items():
            layers.append(vars(layer) | {"geometry": layer.geometry.to_json()})
            if self.images is not None:
                layers[-1]["images"] = dict(self.images[name])
        return {
            "format": FORMAT,
            "version": 1 if self.images is None else VERSION,
            "source": self.source,
            "schemes": list(self.schemes),
            "server": self.server.to_json(),
            "client": self.client.to_json(),
            "layers": layers,
            "plain": [{"name": name, "kind": kind} for name, kind in self.plain.items()],
            "exposed": dict(self.exposed),
        }

    @functools.cached_property
    def digest(self) -> str:
        """The bundle's identity. It covers the manifest and, through their hashes, both halves."""
        return _digest(self._content())

    def has_digest(self, digest: str) -> bool:
        return _plain(digest) in (self.digest, self.former_digest)

    def to_bytes(self) -> bytes:
        return json.dumps(self._content() | {"digest": self.digest}, indent=1).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes, *, origin: str = "the manifest") -> Self:
        check_limit("max_header_bytes", len(data), f"{origin} has {len(data)} bytes")
        record = Record.parse(bytes(data), origin)
        record.choice("format", [FORMAT])
        record.check_version(FORMAT, VERSION)
        schemes = tuple(record.list_of("schemes", str))
        if not SCHEMES.keys() & schemes:
            raise UnsupportedError(
                f"{origin} lists the schemes {reprlib.repr(list(schemes))}, and this release knows "
                f"only {' and '.join(SCHEMES)}. Upgrade pcmm-torch."
            )
        source = record.choice("source", CLIENT_NAMES)
        manifest = cls(
            source,
            schemes,
            _parse_layers(record, origin),
            {part.get("name", str): part.get("kind", str) for part in record.records("plain")},
            record.map_of("exposed", str),
            _parse_half(record.record("server"), SERVER_NAME, "the server half"),
            _parse_client_half(record.record("client"), CLIENT_NAMES[source]),
            None if record.get("version", int) == 1 else _parse_images(record),
        )
        if record.get("digest", str) != manifest.digest:
            raise record.error("digest", "does not match the content, which has been altered")
        if record.fields != manifest._content() | {"digest": manifest.digest}:
            raise FormatError(f"{origin} has fields that its digest does not cover. {REMEDY}")
        return manifest


AtHand = Callable[[Manifest, bytes], Iterable[tuple[int, memoryview]]]
"""Given a client half's header, the tensors that the client has, each with its offset, in order."""


def _digest(content: Mapping[str, Any]) -> str:
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _parse_layers(record: Record, origin: str) -> dict[str, LayerFacts]:
    count = len(record.get("layers", list))
    check_limit("max_layers", count, f"{origin} has {count} layers")
    layers = {layer.name: layer for layer in map(LayerFacts.parse, record.records("layers"))}
    if not layers or len(layers) < count:
        raise record.error("layers", "has two layers of one name" if layers else "is empty")
    return layers


def _parse_images(record: Record) -> dict[str, dict[str, str]]:
    images = {}
    for layer in record.records("layers"):
        hashes = images[layer.get("name", str)] = layer.map_of("images", str)
        if not all(map(_SHA256.fullmatch, hashes.values())):
            raise layer.error("images", "has a hash that is not 64 hexadecimal digits")
    return images


def _parse_half(record: Record, name: str, what: str) -> Half:
    size = record.integer("size", 1, 2**63)
    check_limit("max_file_bytes", size, f"{what} has {size} bytes")
    if not _SHA256.fullmatch(sha256 := record.get("sha256", str)):
        raise record.error("sha256", "is not 64 hexadecimal digits")
    return Half(name, size, sha256)


def _parse_client_half(record: Record, name: str) -> Half:
    half = _parse_half(record, name, "the client half")
    if "header" not in record.fields:
        return half
    header = _parse_half(record.record("header"), name, "the client half's header")
    if header.size > half.size:
        raise record.error("header", "is longer than the file")
    return half._replace(header=header)


def check_digest(manifest: Manifest, digest: str | None) -> None:
    """Refuse a bundle that is not the one that `digest` names, if one is given."""
    if digest is not None and not manifest.has_digest(digest):
        raise FormatError(
            f"the bundle has the digest {manifest.digest}, not the expected {_plain(digest)}. It "
            "is another model, or has been changed; ask its owner which one is right."
        )


def _plain(digest: str) -> str:
    """A digest as a user may type it, as 64 hexadecimal digits."""
    if not isinstance(digest, str):
        raise TypeError(f"digest must be a str, not a {type(digest).__name__}.")
    if not _SHA256.fullmatch(plain := digest.strip().lower().removeprefix("sha256:")):
        raise ValueError(
            f"the digest must be 64 hexadecimal digits, not {reprlib.repr(digest)}. `pcmm inspect` "
            "prints a bundle's."
        )
    return plain
