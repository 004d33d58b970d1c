"""What client and server agree on: the routes, the limits, and how a request is weighed."""

from __future__ import annotations

import dataclasses
import functools
import ipaddress
import math
import reprlib
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:
    from .manifest import LayerFacts

HEALTH = "/healthz"
METRICS = "/metrics"
DOCS = "/docs"
OPENAPI = "/openapi.json"
MODELS = "/models"
MANIFEST = "/v1/manifest"
CLIENT = "/v1/client"
LIMITS = "/v1/limits"
LAYER = "/v1/layers/{index}"

DIGEST_HEADER = "pcmm-digest"
LEFT_HEADER = "pcmm-samples-left"
RETRY_HEADER = "pcmm-retry"
BINARY = "application/octet-stream"

FRAME_BYTES = 8192
"""The most that a stored tensor may have besides its ciphertexts."""

CHUNK_BYTES = 2**18
"""A transfer that has not moved this much within its time-out is given up."""

MAX_CONNECTIONS = 1000
"""What a server takes by default. A client need not know, as it only waits its turn."""

PAILLIER_BITS = range(2048, 4096 + 1)
"""A smaller key does not protect the client, and a larger one costs the server too much."""

CURVE_BITS = 256

ROW_TOLERANCE = 1e-6
"""A limb counts as a fraction of a row, and a sum of such fractions is this near the truth."""


def is_loopback(host: str) -> bool:
    """Whether a name or an address is surely this machine's own. No resolver is asked."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"
    if isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped.is_loopback
    return address.is_loopback


def is_token(text: str) -> bool:
    """Whether `text` can go in an HTTP header as it is."""
    return bool(text) and all("!" <= character <= "~" for character in text)


def checked_token(token: str) -> str:
    if not isinstance(token, str):
        raise TypeError(f"token must be a str, not {type(token).__name__}")
    if not is_token(token := token.strip()):
        raise ValueError("token must be printable ASCII with no spaces, and not empty")
    return token


def whole_rows(rows: float) -> int:
    return math.floor(rows + ROW_TOLERANCE)


class Allowance(NamedTuple):
    """A client's quota, and the rows that are left of it for each of a model's layers."""

    client: str
    quota: int
    left: list[float]

    def to_json(self) -> dict[str, Any]:
        return {
            "client": self.client,
            "quota": self.quota,
            "samples_left": whole_rows(min(self.left)),
            "samples_left_by_layer": self.left,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any], layers: int) -> Self | None:
        """From the limits that a server states, if they have a quota."""
        if (quota := fields.get("quota")) is None:
            return None
        left = fields.get("samples_left_by_layer")
        if type(quota) is not int or not isinstance(left, list) or len(left) != layers:
            raise ValueError("the quota is not a whole number, with what is left for each layer")
        if not all(type(rows) in (int, float) and 0 <= rows < 2**63 for rows in left):
            raise ValueError("what is left of the quota is not a count of rows")
        return cls(str(fields.get("client")), quota, left)


class Cost(NamedTuple):
    """What one request asks of a server. The sizes are upper bounds, within `FRAME_BYTES`."""

    body: int
    reply: int
    work: int


@functools.lru_cache(maxsize=1024)
def cost(layer: LayerFacts, shape: tuple[int, ...], key_bits: int, compact: bool = False) -> Cost:
    """The cost of a layer on an input of `shape`, which a client can tell without the weights.

    Work is counted in additions of EC-ElGamal ciphertexts: those of the plan, and `key_bits` more
    for each ciphertext made, which pays for re-randomising it. Paillier's addition is a modular
    product, about 128 times as dear at 2048 bits and growing with the square of the key's size. A
    compact ciphertext is one point of the two, and counts half.
    """
    if key_bits == CURVE_BITS:
        size, weight = 66, 1
    else:
        size, weight = 2 * math.ceil(key_bits / 8), key_bits**2 // 2**15
    work = weight * (layer.work(shape) + key_bits * layer.footprint(shape))
    if compact:
        size, work = size // 2, work // 2
    return Cost(
        body=FRAME_BYTES + size * math.prod(shape),
        reply=FRAME_BYTES + size * layer.reply_values(shape),
        work=work,
    )


@dataclasses.dataclass(frozen=True)
class Limits:
    """A server's limits. Each is an option of `pcmm serve`, with hyphens for underscores."""

    max_body: int = 128_000_000
    max_reply: int = 256_000_000
    max_work: int = 2_000_000_000
    max_queue: int = 64
    max_queue_bytes: int = 512_000_000
    upload_timeout: float = 30

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, not {reprlib.repr(value)}")

    @classmethod
    def from_json(cls, fields: object) -> Self:
        """Limits as a server states them. A later release may state more, which are ignored."""
        if not isinstance(fields, dict):
            raise ValueError("they are not a JSON object")
        known = {field.name: fields.get(field.name) for field in dataclasses.fields(cls)}
        return cls(**known)  # type: ignore[arg-type]

    def excess(self, asked: Cost) -> str | None:
        """The first limit that `asked` is past, in words."""
        for amount, most, claim, option in (
            (asked.body, self.max_body, "a body of {:,} bytes", "--max-body"),
            (asked.reply, self.max_reply, "a reply of {:,} bytes", "--max-reply"),
            (asked.work, self.max_work, "{:,} units of work", "--max-work"),
        ):
            if amount > most:
                return f"{claim.format(amount)}, past the server's limit of {most:,} ({option})"
        return None
