"""An engine that spreads each large request over Ray actors, which keep their plans loaded.

Both happen on the bytes. Checking the points and re-randomising cost as much as a small layer does,
so they are left to the workers too.
"""

import contextlib
import copy
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from .._bundle.evaluator import Evaluator
from .._bundle.manifest import LayerFacts
from .._errors import PcmmError, ServerError
from .._io.container import Container, pack, peek
from .._io.limits import set_threads
from .._io.terminal import escape
from .._plan.kernel import Kernel
from .._tensor import tensor
from .._tensor.products import Plan
from . import ray_node
from .models import Heed, LocalEngine
from .monitoring import Metrics, logger


class Shard(NamedTuple):
    request: bytes
    rows: range | None = None  # the output features wanted, if not all


class _Tensor(NamedTuple):
    """A stored tensor, opened but not decoded."""

    container: Container
    array: str  # the name of its ciphertexts
    shape: tuple[int, ...]

    @classmethod
    def of(cls, stored: bytes) -> "_Tensor":
        (container := peek(stored)).verify()
        header = tensor.header_of(container)
        return cls(container, header.array, header.shape)

    @property
    def data(self) -> NDArray[np.uint8]:
        return self.container.array(self.array, np.uint8)

    def packed(self, data: NDArray[np.uint8]) -> bytes:
        """The same tensor with other ciphertexts."""
        container = self.container
        arrays = {name: container.raw(name) for name in container.names}
        version = container.integer("version", 1, 2**31)
        return pack(
            container.text("format"), version, container.fields, {**arrays, self.array: data}
        )


class Split:
    """A request in at most `parts` shards.

    It is split by samples, which are the columns of the product, if there is one for each part.
    Otherwise every shard has all the samples and a block of the weights' rows. That is the second
    choice, as a block needs a plan of its own, which finds fewer sums to share. A
    convolution's set-up stays whole, as each worker would have to compile a plan for it.
    """

    def __init__(self, layer: LayerFacts, request: bytes, parts: int) -> None:
        x = _Tensor.of(request)
        self._shape = layer.output_shape(x.shape)
        leading = len(x.shape) - layer.geometry.sample_dims
        count = math.prod(x.shape[:leading])
        if layer.is_set_up(x.shape):
            self.shards, self._axis = [Shard(request)], 0
        elif count >= parts:
            samples = x.data.reshape(count, *x.data.shape[leading:])
            spans = itertools.pairwise(count * index // parts for index in range(parts + 1))
            self.shards = [Shard(x.packed(samples[start:stop])) for start, stop in spans]
            self._axis = 0
        else:
            self.shards = [Shard(request, rows) for rows in layer.row_blocks(parts)]
            self._axis = leading

    def join(self, replies: Sequence[bytes]) -> bytes:
        """The reply that one machine would have given, but for its randomness."""
        parts = [_Tensor.of(reply) for reply in replies]
        data = np.concatenate([part.data for part in parts], self._axis)
        return parts[0].packed(data.reshape(*self._shape, *data.shape[len(parts[0].shape) :]))


_LEAST_WORK = 1_000_000  # some 20 ms, below which the trip to a worker is not worth making
_TRIES = 3  # workers that may die with one shard before it is computed here
_POLL_SECONDS = 0.2
_MUSTER_SECONDS = 2.0
_START_SECONDS = 600.0
_SILENT_SECONDS = 10.0  # Ray takes a minute to miss a host, by when a client has given up


class Worker:
    """The actor."""

    def __init__(self, threads: int) -> None:
        set_threads(threads)  # Ray sets OMP_NUM_THREADS=1
        self._engines: dict[str, LocalEngine] = {}

    def load(self, parcels: dict[str, Any]) -> None:
        """Hold these models and no others. Each is a reference to a `_Parcel`, by its digest."""
        import ray

        self._engines = {
            digest: self._engines.get(digest) or ray.get(parcel).unpacked()
            for digest, parcel in parcels.items()
        }

    def pulse(self) -> None:
        """Returns at once, on a thread of its own, however busy the worker is."""

    def answer(self, digest: str, name: str, shard: Shard) -> bytes | Exception:
        """A fault in the request is returned, so that whatever is raised is the worker's own."""
        try:
            return self._engines[digest].answer(name, *shard)
        except (PcmmError, ValueError, MemoryError) as error:
            return error


class _Parcel:
    """A kernel travels without its program, and a plan with it, so no worker has to compile."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._emptied = copy.copy(evaluator)
        self._emptied._kernels = {}
        self._plans = {name: Plan(kernel.matrix) for name, kernel in evaluator._kernels.items()}

    def unpacked(self) -> LocalEngine:
        evaluator = self._emptied
        for name, layer in evaluator._manifest.layers.items():
            evaluator._kernels[name] = Kernel.from_matrix(layer.geometry, self._plans[name]._matrix)
        return LocalEngine(evaluator)


@dataclass(eq=False)
class _Member:
    """An actor, as the server knows it."""

    actor: Any
    loading: Any = None  # the reference to a `load` call that has not ended
    sent: frozenset[str] = frozenset()  # the digests in the last such call
    holds: frozenset[str] = frozenset()
    failed: bool = False
    pulse: Any = None  # the reference to the last `pulse` call
    pulse_sent_at: float = 0.0

    def take_pulse(self) -> None:
        """Count it as failed if it has been silent for too long, as when its host is cut off."""
        import ray

        if self.pulse is None or ray.wait([self.pulse], timeout=0)[0]:
            self.pulse = self.actor.pulse.options(concurrency_group="pulse").remote()
            self.pulse_sent_at = time.monotonic()
        elif time.monotonic() > self.pulse_sent_at + _SILENT_SECONDS:
            logger.warning("A Ray worker has been silent for %g s.", _SILENT_SECONDS)
            self.failed = True


class _Pool:
    """Keeps `per_node` workers on every node that has CPUs, as nodes, workers and models change."""

    def __init__(self, per_node: int, metrics: Metrics) -> None:
        import ray

        self._per_node, self._metrics = per_node, metrics
        options: dict[str, Any] = {"concurrency_groups": {"pulse": 1}}
        self._actor_class: Any = ray.remote(**options)(Worker)
        self._members: dict[tuple[str, int], _Member] = {}  # replaced whole, so threads may read it
        # A model leaves the workers once the last request that uses its engine has ended.
        self._engines: WeakValueDictionary[str, ClusterEngine] = WeakValueDictionary()
        self._lock = threading.Lock()
        metrics.workers.set_function(
            lambda: sum(bool(each.holds) and not each.failed for each in self._members.values())
        )

    @property
    def size(self) -> int:
        return len(self._members)

    def holding(self, digest: str) -> list[_Member]:
        members = self._members.values()
        return [member for member in members if digest in member.holds and not member.failed]

    def engine(self, evaluator: Evaluator) -> "ClusterEngine":
        """The engine for a bundle, once every worker has its plans."""
        digest = evaluator._manifest.digest
        with self._lock:
            engine = self._engines.setdefault(digest, ClusterEngine(evaluator, self, self._metrics))
            self._await_all(digest)
        logger.info("Ray has %d worker%s ready.", self.size, "s" * (self.size != 1))
        return engine

    def _muster(self) -> list[Exception]:
        """Start the workers that are missing, hand out the models, and return why any failed."""
        import ray

        faults: list[Exception] = []
        for member in self._members.values():
            if member.loading is None:
                member.take_pulse()
            elif ray.wait([member.loading], timeout=0)[0]:
                try:
                    ray.get(member.loading)
                    member.loading, member.pulse, member.holds = None, None, member.sent
                except ray.exceptions.RayError as error:
                    member.failed = True
                    faults.append(error)
        members = {}
        for node in ray.nodes():
            if node["Alive"] and (cpus := int(node["Resources"].get("CPU", 0))):
                for place in ((node["NodeID"], index) for index in range(self._per_node)):
                    known = self._members.get(place)
                    members[place] = (
                        known if known and not known.failed else self._start(place[0], cpus)
                    )
        before, self._members = self._members, members
        for member in set(before.values()) - set(members.values()):
            member.failed = True
            ray.kill(member.actor)
        parcels = {digest: engine.parcel for digest, engine in self._engines.items()}
        for member in members.values():
            if member.loading is None and member.sent != parcels.keys():
                member.sent, member.holds = frozenset(parcels), member.holds.intersection(parcels)
                member.loading = member.actor.load.remote(parcels)
        return faults

    def _start(self, node: str, cpus: int) -> _Member:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # It reserves no CPU, or it would wait for ever on a node that other jobs have filled.
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        placed = self._actor_class.options(num_cpus=0, scheduling_strategy=there)
        return _Member(placed.remote(max(cpus // self._per_node, 1)))

    def _await_all(self, digest: str) -> None:
        """A worker that had died unnoticed is a fault too, so each gets some tries."""
        deadline = time.monotonic() + _START_SECONDS
        faults = self._muster()
        while len(self.holding(digest)) < self.size:
            if len(faults) >= _TRIES * self.size:
                raise ServerError(
                    f"a Ray worker could not load the model ({_last_line(faults[-1])}). Every node "
                    "needs this version of pcmm-torch."
                )
            if time.monotonic() > deadline:
                raise ServerError(f"Ray's workers did not start within {_START_SECONDS:g} s")
            time.sleep(_POLL_SECONDS)
            faults += self._muster()
        if not self.size:
            raise ServerError("the Ray cluster has no node with a CPU. Add one with `ray start`.")

    def keep(self, closing: threading.Event) -> None:
        while not closing.wait(_MUSTER_SECONDS):
            try:
                with self._lock:
                    faults = self._muster()
            except Exception as error:  # the head may be away for a while
                faults = [error]
            for fault in faults:
                logger.warning("A Ray worker could not be started: %s", _last_line(fault))


class ClusterEngine:
    """A shard whose worker dies or falls silent goes to another.

    With none left, it is computed here.
    """

    def __init__(self, evaluator: Evaluator, pool: _Pool, metrics: Metrics) -> None:
        import ray

        self.parcel = ray.put(_Parcel(evaluator))
        self._manifest, self._local = evaluator._manifest, LocalEngine(evaluator)
        self._pool, self._outcomes = pool, metrics.shards

    def __call__(self, name: str, request: bytes, work: int, heed: Heed) -> bytes:
        if work < _LEAST_WORK:
            return self._local(name, request, work, heed)
        # By the pool's size and not by who is ready, so that a death changes no block of rows.
        split = Split(self._manifest.layer(name), request, max(self._pool.size, 1))
        replies: dict[int, bytes] = {}
        missing = dict(enumerate(split.shards))
        for _ in range(_TRIES):
            if missing and (members := self._pool.holding(self._manifest.digest)):
                replies |= self._dispatch(name, missing, members, heed)
                missing = {index: shard for index, shard in missing.items() if index not in replies}
        for index, shard in missing.items():
            replies[index] = self._local.answer(name, *shard, heed=heed)
            self._outcomes.labels("local").inc()
        return split.join([replies[index] for index in range(len(split.shards))])

    def _dispatch(
        self, name: str, shards: dict[int, Shard], members: list[_Member], heed: Heed
    ) -> dict[int, bytes]:
        """The replies of the workers that live to give one. A shard's place picks its worker."""
        import ray

        calls, replies = {}, {}
        for index, shard in shards.items():
            member = members[index % len(members)]
            calls[member.actor.answer.remote(self._manifest.digest, name, shard)] = index, member
        try:
            while calls:
                heed()
                for call in ray.wait(list(calls), timeout=_POLL_SECONDS)[0]:
                    index, member = calls.pop(call)
                    if (reply := self._collect(call, member)) is not None:
                        replies[index] = reply
                for call, (_, member) in list(calls.items()):
                    if member.failed:
                        del calls[call]
                        self._outcomes.labels("lost").inc()
        finally:
            for call in calls:  # or requests that were given up would pile up at the workers
                ray.cancel(call)
        return replies

    def _collect(self, call: Any, member: _Member) -> bytes | None:
        import ray

        try:
            reply: bytes | Exception = ray.get(call)
        except ray.exceptions.RayError as error:
            member.failed = True
            self._outcomes.labels("lost").inc()
            logger.warning("A Ray worker was lost: %s", _last_line(error))
            return None
        if isinstance(reply, Exception):
            raise reply
        self._outcomes.labels("answered").inc()
        return reply


def _last_line(error: Exception) -> str:
    return escape(str(error).strip().rpartition("\n")[2], limit=200)


@contextlib.contextmanager
def cluster(
    address: str, per_node: int | None, metrics: Metrics
) -> Iterator[Callable[[Evaluator], ClusterEngine]]:
    """Joins the cluster, and yields what makes each bundle's engine."""
    with ray_node.connected(address):
        pool = _Pool(per_node or (2 if address == ray_node.LOCAL else 1), metrics)
        closing = threading.Event()
        keeper = threading.Thread(target=pool.keep, args=[closing], daemon=True)
        keeper.start()
        try:
            yield pool.engine
        finally:
            closing.set()
            keeper.join(_MUSTER_SECONDS)
