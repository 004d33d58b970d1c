"""The transport to `pcmm serve`: its routes and limits, above the HTTP of http.py."""

import bisect
import contextlib
import json
import math
import time
from collections.abc import Iterator
from typing import Any

from .._bundle import protocol
from .._bundle.manifest import Manifest, check_digest
from .._bundle.protocol import FRAME_BYTES, Cost, Limits, cost, is_compact
from .._display.terminal import inert
from .._errors import FormatError, PcmmError
from .._io.atomic import StrPath
from .._io.container import peek
from .._io.limits import LimitError, limit
from .._plan.geometry import Shape
from .http import Refused, Transport
from .product import BadReply, Resize

_FIRST_WORK = 50_000_000  # about a second for a server, and well under a minute for a Raspberry Pi


class Remote:
    """A server, held to the model that it had at first. It is thread-safe."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        digest: str | None = None,
        ca_file: StrPath | None = None,
        timeout: float = 60,
    ) -> None:
        self._transport = Transport(url, token=token, ca_file=ca_file, timeout=timeout)
        self.url = self._transport.url
        data = self._transport.request(protocol.MANIFEST, most=limit("max_header_bytes"))
        with self.checking("manifest"):
            self.manifest = Manifest.parse(data)
            check_digest(self.manifest, digest)
        self._transport.digest = self.manifest.digest
        numbered = enumerate(self.manifest.layers)
        self._paths = {name: protocol.LAYER.format(index=index) for index, name in numbered}
        self._limits, self.takes_compact = self._get_limits()
        self._work_per_second = 0.0
        # What a proxy on the way allows. It states nothing, so these shrink with its refusals.
        self._proxy_body, self._safe_work, self._patience = math.inf, _FIRST_WORK, timeout

    def __repr__(self) -> str:
        return f"Remote({self.url!r}, digest={self.manifest.digest!r})"

    def client_half(self) -> bytes:
        data = self._transport.request(protocol.CLIENT, most=self.manifest.client.size)
        with self.checking("client half"):
            self.manifest.client.verify(data, "the client half")
        return data

    def __call__(self, name: str, request: Any) -> Any:
        reply = self.post(name, request.to_bytes(), request._shape, request._scheme.key_bits)
        try:
            return type(request).from_bytes(reply)
        except PcmmError as error:  # even one about a limit, as the reply's size was agreed
            raise self._bad(f"reply for layer '{inert(name)}'", error) from None

    def post(self, name: str, request: bytes, shape: Shape, key_bits: int) -> bytes:
        """One request and its reply, as bytes."""
        asked = cost(self.manifest.layer(name), shape, key_bits, is_compact(peek(request)))
        start = time.monotonic()
        try:
            reply = self._transport.request(self._paths[name], request, most=asked.reply)
        except Refused as refusal:
            if self._will_send_less(refusal, asked, shape[0], time.monotonic() - start):
                raise Resize(str(refusal)) from None
            raise
        self._work_per_second = asked.work / max(time.monotonic() - start, 1e-3)
        return reply

    def _will_send_less(self, refusal: Refused, asked: Cost, samples: int, seconds: float) -> bool:
        """Learn from a refusal. If so, `fit` allows no request as large as the one refused."""
        if not refusal.by_proxy:
            if refusal.status == 413:
                self._limits, _ = self._get_limits()  # it may have been restarted with others
            return refusal.status == 413 and bool(self._limits.excess(asked))
        if refusal.status == 413:
            self._proxy_body = min(self._proxy_body, (FRAME_BYTES + asked.body) // 2)
        else:
            self._safe_work = min(self._safe_work, asked.work // 2)
            self._patience, self._work_per_second = min(self._patience, seconds), 0.0
        return samples > 1

    def fit(self, name: str, shape: Shape, key_bits: int, compact: bool = False) -> int:
        """How many of the samples fit the limits and, at the server's last pace, the time-out."""
        layer, limits, (count, *sample) = self.manifest.layer(name), self._limits, shape
        affordable = max(self._safe_work, self._work_per_second * self._patience / 4)

        def asked(count: int) -> Cost:
            return cost(layer, (count, *sample), key_bits, compact)

        def too_many(count: int) -> bool:
            wanted = asked(count)
            unwise = wanted.work > affordable or wanted.body > self._proxy_body
            return unwise or bool(limits.excess(wanted))

        if not too_many(count):
            return count
        if excess := limits.excess(asked(1)):
            raise Refused(
                f"one sample of shape {shape[1:]} for layer '{inert(name)}' asks {self.url} for "
                f"{excess}. Use smaller inputs, or raise that limit on the server.",
                status=413,
            )
        return max(bisect.bisect_left(range(1, count), True, key=too_many), 1)

    def _get_limits(self) -> tuple[Limits, bool]:
        """The limits, and whether the server takes compact ciphertexts."""
        data = self._transport.request(protocol.LIMITS, most=FRAME_BYTES)
        try:
            stated = json.loads(data)
            return Limits.from_json(stated), stated.get(protocol.TAKES_COMPACT) is True
        except (ValueError, RecursionError) as error:
            raise BadReply(f"the limits from {self.url} cannot be read: {error}") from None

    @contextlib.contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """Say where bad data came from."""
        try:
            yield
        except LimitError:
            raise
        except FormatError as error:
            raise self._bad(what, error) from None

    def _bad(self, what: str, error: Exception) -> BadReply:
        return BadReply(f"the {what} from {self.url} is refused: {error}")
