"""The requests that a server holds, from first byte to last, and the threads that compute replies.

A peer cannot hold room that it does not use. Bytes count once they have come, a request takes one
of the `max_queue` turns only once it is whole, and a transfer that stalls gives way to others.
"""

import asyncio
import bisect
import contextlib
import ctypes
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from .._bundle.protocol import CHUNK_BYTES, Limits
from .admission import Refusal
from .monitoring import Metrics

_EDGES = (2**20, 2**24, 2**28)  # in units of work: some 20 ms, 0.3 s and 5 s
_BYTES_FOR_A_UNIT = 2  # reading a point takes about as long as 16 additions


def size_class(work: int, body: int) -> int:
    """From 0, for the smallest requests. Each class is for requests 16 times as large."""
    return bisect.bisect_left(_EDGES, work + body // _BYTES_FOR_A_UNIT)


class Scheduler:
    """Each class has threads of its own, so no request waits for a much larger one to end."""

    def __init__(self, concurrency: int) -> None:
        classes = range(len(_EDGES) + 1)
        self._pools = [ThreadPoolExecutor(concurrency, f"pcmm-evaluate-{n}") for n in classes]

    def threads(self, size: int) -> Executor:
        return self._pools[size]

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown()


_STALLED_SECONDS = 2.0  # without moving a chunk
_KEPT_SHARE = 8  # the last eighth of the queue is for the smallest class of requests
_TIDYING_SECONDS = 2.0


def _give_memory_back() -> None:
    """glibc keeps what each thread has freed, so a server would stay as large as at its peak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Queue:
    """Bounds their number and their bytes. Only the event loop's thread changes it."""

    def __init__(self, limits: Limits, metrics: Metrics) -> None:
        self.limits = limits
        self.places: set[Place] = set()
        self.turns = self.bytes = 0
        self._tidying_at = 0.0
        metrics.queued.set_function(lambda: len(self.places))
        metrics.queued_bytes.set_function(lambda: self.bytes)

    @contextlib.contextmanager
    def place(self) -> Iterator["Place"]:
        """A place for one request."""
        self.places.add(place := Place(self))
        try:
            yield place
        finally:
            self.places.remove(place)
            self.bytes -= place.held
            self._tidy_soon()

    def _tidy_soon(self) -> None:
        if (now := time.monotonic()) >= self._tidying_at:
            self._tidying_at, loop = now + _TIDYING_SECONDS, asyncio.get_running_loop()
            loop.call_later(_TIDYING_SECONDS, loop.run_in_executor, None, _give_memory_back)


class Place:
    """One request's share of the queue. `size` is its class, as far as it is known."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.held = self.size = 0
        self._interruption: asyncio.Timeout | None = None  # during a transfer
        self._moved, self._moved_at, self._evicted = 0, 0.0, False

    def expect(self, body: int) -> None:
        """Refuse a request that could not be held now, before its body is read."""
        self.size = size_class(0, body)
        self._check_turns()
        self._make_room(body)

    def hold(self, count: int) -> None:
        self.size = max(self.size, size_class(0, self.held + count))
        self._make_room(count)
        self.held += count
        self._queue.bytes += count

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """While the request waits for a thread, and is computed."""
        self._check_turns()
        self._queue.turns += 1
        try:
            yield
        finally:
            self._queue.turns -= 1

    @contextlib.asynccontextmanager
    async def transfer(self) -> AsyncIterator[None]:
        """While the peer sends or reads, which is reported to `moved`. It may be cut short."""
        self._moved, self._moved_at = 0, time.monotonic()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as self._interruption:
                    yield
        finally:
            self._interruption = None
        if self._evicted:
            raise Refusal(408, "the transfer stalled while other requests needed its memory")

    def moved(self, count: int) -> None:
        if (total := self._moved + count) >= CHUNK_BYTES:
            self._moved_at = time.monotonic()
        self._moved = total % CHUNK_BYTES

    def _share(self, most: int) -> int:
        return most - most // _KEPT_SHARE if self.size else most

    def _check_turns(self) -> None:
        if self._queue.turns >= self._share(most := self._queue.limits.max_queue):
            raise _busy(f"its limit of {most:,} requests (--max-queue)")

    def _make_room(self, count: int) -> None:
        queue, most = self._queue, self._queue.limits.max_queue_bytes
        # A request that is alone always fits. Otherwise it would be sent again for ever.
        while queue.bytes + count > self._share(most) and queue.bytes > self.held:
            long_ago = time.monotonic() - _STALLED_SECONDS
            others = (place for place in queue.places if place is not self and place.held)
            stalled = [p for p in others if p._interruption and p._moved_at < long_ago]
            if not stalled:
                raise _busy(f"all that fits in {most:,} bytes (--max-queue-bytes)")
            max(stalled, key=lambda place: place.held)._evict()

    def _evict(self) -> None:
        assert self._interruption is not None
        self._interruption.reschedule(0)
        self._queue.bytes -= self.held
        self.held, self._interruption, self._evicted = 0, None, True


def _busy(holding: str) -> Refusal:
    return Refusal(503, f"the server is busy: it holds {holding}. Try again shortly.")
