"""Real servers on loopback with the MNIST MLP: what HTTP adds, and how a server bears load.

overhead  One client, against the same work in its own process with the same serialisation.
memory    A server of one bundle and a server of ten, idle and after a request to each bundle.
burst     A server's memory before 24 batches arrive at once, at its peak, and 5 s after the last.
fairness  A request of one image, alone and while two clients send the largest batches allowed.
load      Clients with keys of their own, each sending one image at a time. Every answer is checked.
          Meanwhile a second bundle is replaced and reloaded every 5 s, and the server is killed
          and restarted once.
ray       One client, against a server with `--ray local`. It is run only when asked for.
"""

import contextlib
import http.client
import itertools
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
import torch

import pcmm_torch as pcmm
from benchmarks import harness
from models.networks import as_input, trained, untrained
from pcmm_torch._bundle.protocol import FRAME_BYTES, Limits
from pcmm_torch._io.container import pack, peek
from pcmm_torch._io.terminal import ProgressBar
from pcmm_torch.cli.mnist import DATA
from pcmm_torch.cli.mnist.digits import load_digits

Model = Callable[[torch.Tensor], torch.Tensor]

ROUNDS = 2  # requests for one image
RELOAD_SECONDS = 5
PATIENCE = 600


class Server:
    """`pcmm serve` as a process. Its log is written, as it would be in use, and thrown away."""

    def __init__(self, *arguments: object) -> None:
        self._arguments, self.port = [str(argument) for argument in arguments], 0
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-m", "pcmm_torch", "serve", *self._arguments]
        variables = {name: value for name, value in os.environ.items() if name != "PCMM_TOKEN"}
        with tempfile.TemporaryFile("w+") as log:
            self.process = subprocess.Popen(
                [*command, "--port", str(self.port)],
                env=variables,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
            if not (line := self.process.stdout.readline()):
                log.seek(0)
                sys.exit(f"the server did not start: {log.read()}")
        self.url, self.port = line.split()[-1], int(line.rpartition(":")[2])

    def close(self, how: int = signal.SIGTERM) -> None:
        self.process.send_signal(how)
        self.process.wait()
        self.process.stdout.close()

    @contextlib.contextmanager
    def connect(self) -> Iterator[Callable[..., bytes]]:
        """A function that GETs a path, or POSTs a body to it."""

        def ask(path: str, body: bytes | None = None) -> bytes:
            connection.request("POST" if body else "GET", path, body)
            data = (reply := connection.getresponse()).read()
            if reply.status != 200:
                sys.exit(f"the server answers {reply.status}: {data!r}")
            return data

        connection = http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE)
        with contextlib.closing(connection):
            yield ask

    def resident_bytes(self) -> int | None:
        with self.connect() as ask:
            found = re.search(rb"^process_resident_memory_bytes (\S+)", ask("/metrics"), re.M)
        return int(float(found[1])) if found else None


def serving(*arguments: object) -> contextlib.closing[Server]:
    return contextlib.closing(Server(*arguments))


def private(source: str | Path, **options: Any) -> Model:
    return pcmm.load(source, model=untrained("mlp"), **options)


def variant(folder: Path, seed: int) -> Path:
    """A bundle of the same size with other weights, so that a server can share nothing."""
    torch.manual_seed(seed)
    model = trained("mlp")
    model.hidden.weight.data = model.hidden.weight.data[:, torch.randperm(784)]
    pcmm.export(pcmm.convert(model), path := folder / f"variant{seed}.pcmm")
    return path


def request_of(images: int) -> bytes:
    """A body for the first layer. Its images are one ciphertext repeated, which costs no less."""
    x = torch.randint(256, (1, 784))
    stored = peek(pcmm.SecretKey.generate().public_key.encrypt(x, max_abs=2047).to_bytes())
    fields = dict(stored.fields)
    arrays = {"points": stored.array("points").repeat(images, 0), "scale": stored.array("scale")}
    return pack(fields.pop("format"), fields.pop("version"), fields, arrays)


def in_turns(models: tuple[Model, Model], x: torch.Tensor, seconds: float) -> list[float]:
    """The median time of each, and the median of the second's time over the first's.

    They alternate, and each ratio is of two neighbours, because a shared machine's speed drifts.
    """
    if not torch.equal(*(model(x) for model in models)):
        sys.exit("the two routes disagree")
    times: tuple[list[float], list[float]] = ([], [])
    deadline = time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < deadline:
        for model, its_times in zip(models, times, strict=True):
            start = time.perf_counter()
            model(x)
            its_times.append(time.perf_counter() - start)
    ratios = [second / first for first, second in zip(*times, strict=True)]
    return [statistics.median(values) for values in (*times, ratios)]


def overhead(bundle: Path, images: torch.Tensor, seconds: float) -> Iterator[harness.Row]:
    evaluator = pcmm.Evaluator(bundle)

    def through_bytes(name: str, x: Any) -> Any:
        parse = type(x).from_bytes
        return parse(evaluator(name, parse(x.to_bytes())).to_bytes())

    with serving(bundle) as server:
        for kind, compact in {"compact": True, "ordinary": False}.items():
            models = (
                private(bundle, evaluator=through_bytes, compact=compact),
                private(server.url, compact=compact),
            )
            for batch in (1, 64):
                yield _overhead_row(kind, batch, *in_turns(models, images[:batch], seconds))


def _overhead_row(kind: str, batch: int, here: float, there: float, ratio: float) -> harness.Row:
    times = {"in_process_seconds": here, "http_seconds": there, "added_seconds": here * (ratio - 1)}
    return {"ciphertexts": kind, "batch": batch, **times}


def spread(bundle: Path, images: torch.Tensor, seconds: float) -> Iterator[harness.Row]:
    with serving(bundle) as alone, serving(bundle, "--ray", "local") as cluster:
        models = private(alone.url, compact=True), private(cluster.url, compact=True)
        for batch in (1, 8, 64):
            plain, ray, ratio = in_turns(models, images[:batch], seconds / 2)
            yield {"batch": batch, "plain_seconds": plain, "ray_seconds": ray, "ratio": ratio}


def memory(bundles: list[Path]) -> Iterator[harness.Row]:
    body = request_of(1)
    for some in (bundles[:1], bundles):
        with serving(*some) as server, server.connect() as ask:
            idle = server.resident_bytes()
            for bundle in some:
                ask(f"/models/{bundle.stem}/v1/layers/0", body)
            yield {"bundles": len(some), "idle_bytes": idle, "used_bytes": server.resident_bytes()}


def burst(bundle: Path, max_body: int) -> harness.Row:
    batch = min((max_body - FRAME_BYTES) // (784 * 66), 128)
    body = request_of(batch)

    def send(body: bytes) -> None:
        with server.connect() as ask:
            ask("/v1/layers/0", body)

    with serving(bundle) as server, ThreadPoolExecutor(24) as pool:
        send(request_of(1))
        sizes, senders = [server.resident_bytes()], [pool.submit(send, body) for _ in range(24)]
        while wait(senders, timeout=0.1).not_done:
            sizes.append(server.resident_bytes())
        for sender in senders:
            sender.result()
        time.sleep(5)
        peak = max(filter(None, sizes), default=None)
        after = server.resident_bytes()
    return {"batch": batch, "before_bytes": sizes[0], "peak_bytes": peak, "after_bytes": after}


def fairness(bundle: Path, max_body: int) -> harness.Row:
    """It lasts until each large sender has had a reply, so it covers every stage of a request."""
    batch = (max_body - FRAME_BYTES) // (784 * 66)
    small, large, answered = request_of(1), request_of(batch), set()

    def send_large(sender: int) -> None:
        with server.connect() as ask:
            while len(answered) < 2:
                ask("/v1/layers/0", large)
                answered.add(sender)

    def time_small() -> float:
        time.sleep(0.01)
        start = time.perf_counter()
        ask("/v1/layers/0", small)
        return time.perf_counter() - start

    with ThreadPoolExecutor() as pool, serving(bundle) as server, server.connect() as ask:
        idle, busy = statistics.median(time_small() for _ in range(100)), []
        senders = [pool.submit(send_large, sender) for sender in range(2)]
        while not (busy and (len(answered) == 2 or any(each.done() for each in senders))):
            busy.append(time_small())
        for sender in senders if len(answered) < 2 else ():
            sender.result()
        server.close(signal.SIGKILL)  # the quicker sender has begun another batch
    p50, p99 = map(float, np.percentile(busy, [50, 99]))
    times = {"idle_seconds": idle, "p50_seconds": p50, "p99_seconds": p99, "max_seconds": max(busy)}
    return {"large_batch": batch, "small_requests": len(busy), **times, "p99_over_idle": p99 / idle}


def load(
    bundles: list[Path], images: torch.Tensor, clients: int, requests: int
) -> dict[str, list[harness.Row]]:
    expected = private(bundles[0], simulate=True)(images)
    spares, link = itertools.cycle(bundles[1:]), bundles[0].with_name("spare.pcmm")
    link.symlink_to(next(spares))
    latencies: list[float] = []
    sizes: list[harness.Row] = []
    reloads, restarted = 0, False

    def wrong_answers(client: int) -> int:
        wrong = 0
        for turn in range(client, requests // ROUNDS, clients):
            index, start = [turn % len(images)], time.perf_counter()
            wrong += not torch.equal(models[client](images[index]), expected[index])
            latencies.append(time.perf_counter() - start)
        return wrong

    with (
        serving(f"mlp={bundles[0]}", link) as server,
        ThreadPoolExecutor(clients) as pool,
        ProgressBar("Sending", requests) as bar,
    ):
        models = [private(f"{server.url}/models/mlp") for _ in range(clients)]
        start, running = time.perf_counter(), True
        results = [pool.submit(wrong_answers, client) for client in range(clients)]
        while running:
            running = bool(wait(results, timeout=0.1).not_done)
            bar(done := ROUNDS * len(latencies), requests)
            if done >= requests * (len(sizes) + 1) / 5 or not running:
                sizes.append({"requests": done, "resident_bytes": server.resident_bytes()})
            if done >= requests / 4 and not restarted:
                server.close(signal.SIGKILL)
                server.start()
                restarted = True
            if time.perf_counter() - start >= RELOAD_SECONDS * (reloads + 1):
                link.unlink()
                link.symlink_to(next(spares))
                server.process.send_signal(signal.SIGHUP)
                reloads += 1
        seconds = time.perf_counter() - start
    summary = {
        "clients": clients,
        "requests": ROUNDS * len(latencies),
        "reloads": reloads,
        "wrong_answers": sum(result.result() for result in results),
        "images_a_second": len(latencies) / seconds,
        "p50_seconds": float(np.percentile(latencies, 50)),
        "p99_seconds": float(np.percentile(latencies, 99)),
    }
    return {"Load": [summary], "The server's memory under load": sizes[:5]}


def main() -> None:
    parser = harness.parser(__doc__)
    sections = ["overhead", "memory", "burst", "fairness", "load", "ray"]
    parser.add_argument("--only", nargs="+", choices=sections, default=sections[:-1])
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=10, help="for each comparison")
    parser.add_argument("--large", type=int, default=Limits.max_body, help="bytes in a large batch")
    options = parser.parse_args()
    if options.clients < 1 or options.requests < ROUNDS:
        parser.error(f"it takes at least one client and {ROUNDS} requests")

    images, tables = as_input(load_digits(DATA)[0]), {}
    with tempfile.TemporaryDirectory() as folder:
        pcmm.export(pcmm.convert(trained("mlp")), bundle := Path(folder, "mlp.pcmm"))
        others = 9 if "memory" in options.only else 2
        bundles = [bundle, *(variant(Path(folder), seed) for seed in range(others))]
        if "overhead" in options.only:
            tables["What HTTP adds"] = [*overhead(bundle, images, options.seconds)]
        if "ray" in options.only:
            tables["Ray on one machine"] = [*spread(bundle, images, options.seconds)]
        if "memory" in options.only:
            tables["The server's memory"] = [*memory(bundles)]
        if "burst" in options.only:
            tables["The server's memory around a burst"] = [burst(bundle, options.large)]
        if "fairness" in options.only:
            tables["One image beside the largest batches"] = [fairness(bundle, options.large)]
        if "load" in options.only:
            tables |= load(bundles, images, options.clients, options.requests)
    harness.report(options, tables)
    if any(row["wrong_answers"] for row in tables.get("Load", ())):
        sys.exit("some answers were wrong")


if __name__ == "__main__":
    main()
