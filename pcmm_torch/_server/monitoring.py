"""The server's log, which never makes a request wait, and what it counts for Prometheus.

No label is text that a client chose.
"""

import contextlib
import dataclasses
import datetime
import json
import logging
import os
import queue
import re
import threading
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from .._io.terminal import escape

logger = logging.getLogger("pcmm_torch.serve")

_STDERR = 2
_HELD_LINES = 10_000
_PARTING_SECONDS = 2.0
_BARE = re.compile(r"[\w./:{}-]+", re.ASCII)


@dataclasses.dataclass
class Entry:
    """What is logged of a request. It has no path and no header, where a token might be."""

    method: str | None = None
    route: str | None = None
    status: int = 500
    client: str | None = None
    peer: str | None = None
    model: str | None = None
    layer: int | None = None
    samples: int | None = None
    samples_left: int | None = None
    received: int | None = None
    sent: int | None = None
    ms: float | None = None
    reason: str | None = None

    def write(self) -> None:
        """A handler of the user's finds the fields in the record's attribute `request`."""
        if logger.isEnabledFor(logging.INFO):
            fields = {name: value for name, value in vars(self).items() if value is not None}
            text = " ".join(f"{name}={_quoted(str(value))}" for name, value in fields.items())
            logger.info("%s", text, extra={"request": fields})


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text, ensure_ascii=False)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        time = moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        level, message = record.levelname.lower(), super().format(record).strip()
        if not self._as_json:
            return f"{time} {level} {escape(message)}"
        fields = getattr(record, "request", {"message": message})
        return json.dumps({"time": time, "level": level, **fields})


class _Writer(logging.Handler):
    """Writes on a thread of its own. While nobody reads standard error, it drops lines."""

    def __init__(self) -> None:
        super().__init__()
        self._records: queue.SimpleQueue[logging.LogRecord | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="pcmm-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._records.qsize() >= _HELD_LINES:
            self._dropped += 1
            return
        if self._dropped:
            text = f"{self._dropped:,} lines of this log were dropped, as it was not being read."
            self._records.put(logging.makeLogRecord({"levelname": "WARNING", "msg": text}))
            self._dropped = 0
        self._records.put(record)

    def _write(self) -> None:
        for record in iter(self._records.get, None):
            # Not through sys.stderr, whose lock a stuck thread would hold when Python exits.
            line = f"{self.format(record)}\n".encode()
            with contextlib.suppress(OSError):
                while line:
                    line = line[os.write(_STDERR, line) :]

    def finish(self) -> None:
        self._records.put(None)
        self._thread.join(_PARTING_SECONDS)


@contextlib.contextmanager
def logging_to_stderr(*, as_json: bool) -> Iterator[None]:
    """Write this log, and the errors of uvicorn and asyncio in the same form."""
    writer = _Writer()
    writer.setFormatter(_Formatter(as_json))
    with contextlib.ExitStack() as stack:
        stack.callback(writer.finish)
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        for source in (logger, logging.getLogger("uvicorn.error"), logging.getLogger("asyncio")):
            source.addHandler(writer)
            stack.callback(source.removeHandler, writer)
        yield


_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests answered", "route", "status")
        self.received = self._counter("received_bytes", "Bytes of ciphertext evaluated")
        self.sent = self._counter("sent_bytes", "Bytes of ciphertext made in reply")
        self.work = self._counter("work", "Work done, in the units of --max-work")
        self.slow_peers = self._counter("slow_peers", "Connections dropped for being slow")
        self.shards = self._counter("ray_shards", "Parts of requests, by their fate", "outcome")
        self.reloads = self._counter("reloads", "Reloads, complete or failed", "outcome")
        self.connections = self._gauge("connections", "Connections that are open")
        self.queued = self._gauge("queue_requests", "Requests arriving, waiting or being answered")
        self.queued_bytes = self._gauge("queue_bytes", "Bytes set aside for those requests")
        self.workers = self._gauge("ray_workers", "Ray workers that have their plans loaded")
        self.request_seconds = self._histogram("request", "From a head to its reply", "route")
        self.evaluation_seconds = self._histogram("evaluation", "Computing one reply")

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"pcmm_{name}", text, labels, registry=self.registry)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(f"pcmm_{name}", text, registry=self.registry)

    def _histogram(self, name: str, text: str, *labels: str) -> Histogram:
        return Histogram(
            f"pcmm_{name}_seconds", text, labels, buckets=_SECONDS, registry=self.registry
        )
