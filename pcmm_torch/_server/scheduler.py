"""The threads that compute replies, kept apart by the size of the request."""

import bisect
from concurrent.futures import Executor, ThreadPoolExecutor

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
