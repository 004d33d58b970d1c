"""What a server counts for Prometheus. No label is text that a client chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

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
