"""The requests that a server holds, from their first byte to their reply's last."""

import contextlib
from collections.abc import Callable, Iterator

from .._bundle.protocol import Limits
from .metrics import Metrics
from .refusal import Refusal

Reserve = Callable[[int], None]
"""Sets a number of bytes aside for one request, or refuses it."""


class Queue:
    """Bounds their number and their bytes. Only the event loop's thread changes it."""

    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self._limits = limits
        self._requests = self._bytes = 0
        metrics.queued.set_function(lambda: self._requests)
        metrics.queued_bytes.set_function(lambda: self._bytes)

    @contextlib.contextmanager
    def place(self) -> Iterator[Reserve]:
        """A place for one request."""
        if self._requests >= (most := self._limits.max_queue):
            raise _busy(f"its limit of {most:,} requests (--max-queue)")
        held = 0

        def reserve(size: int) -> None:
            nonlocal held
            # A request that is alone always fits. Otherwise it would be sent again for ever.
            if self._bytes + size > (most := self._limits.max_queue_bytes) and self._bytes > held:
                raise _busy(f"all that fits in {most:,} bytes (--max-queue-bytes)")
            held += size
            self._bytes += size

        self._requests += 1
        try:
            yield reserve
        finally:
            self._requests -= 1
            self._bytes -= held


def _busy(holding: str) -> Refusal:
    return Refusal(503, f"the server is busy: it holds {holding}. Try again shortly.")
