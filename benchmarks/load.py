"""A real server on loopback with the MNIST MLP: what HTTP adds, and many clients at once.

overhead  One client, against the same work in its own process with the same serialisation.
load      Clients with keys of their own, each sending one image at a time. Every answer is checked.
ray       One client, against a server with `--ray local`. It is run only when asked for.
"""

import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import numpy as np
import torch

import pcmm_torch as pcmm
from benchmarks import harness
from models.networks import as_input, trained, untrained
from pcmm_torch._convert.surgery import client_layers
from pcmm_torch._display.progress import ProgressBar
from pcmm_torch.cli.mnist import DATA
from pcmm_torch.cli.mnist.idx import load_digits

Model = Callable[[torch.Tensor], torch.Tensor]

GOALS = {1: 40, 64: 5}  # for a batch, the percentage that HTTP may add
ROUNDS = 2  # requests for one image


@contextlib.contextmanager
def serving(bundle: Path, *options: str) -> Iterator[str]:
    command = [sys.executable, "-m", "pcmm_torch", "serve", str(bundle), "--port", "0", *options]
    variables = {name: value for name, value in os.environ.items() if name != "PCMM_TOKEN"}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (line := server.stdout.readline()):
                sys.exit("the server did not start")
            yield line.split()[-1]
        finally:
            server.terminate()
            server.communicate()


def resident_bytes(url: str) -> int | None:
    text = httpx.get(f"{url}/metrics", trust_env=False, timeout=60).text
    found = re.search(r"^process_resident_memory_bytes (\S+)", text, re.MULTILINE)
    return int(float(found[1])) if found else None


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


def overhead(bundle: Path, url: str, images: torch.Tensor, seconds: float) -> list[harness.Row]:
    evaluator, parse = pcmm.Evaluator(bundle), pcmm.EncryptedTensor.from_bytes

    def through_bytes(name: str, x: pcmm.EncryptedTensor) -> pcmm.EncryptedTensor:
        return parse(evaluator(name, parse(x.to_bytes())).to_bytes())

    models = (
        pcmm.load(bundle, model=untrained("mlp"), evaluator=through_bytes),
        pcmm.load(url, model=untrained("mlp")),
    )
    rows: list[harness.Row] = []
    for batch, goal in GOALS.items():
        here, there, ratio = in_turns(models, images[:batch], seconds)
        added = 100 * (ratio - 1)
        rows.append(
            {
                "batch": batch,
                "in_process_seconds": here,
                "http_seconds": there,
                "percent_added": added,
                "goal": goal,
                "met": added < goal,
            }
        )
    return rows


def spread(bundle: Path, url: str, images: torch.Tensor, seconds: float) -> list[harness.Row]:
    rows: list[harness.Row] = []
    with serving(bundle, "--ray", "local") as ray_url:
        models = pcmm.load(url, model=untrained("mlp")), pcmm.load(ray_url, model=untrained("mlp"))
        for batch in (1, 8, 64):
            plain, ray, ratio = in_turns(models, images[:batch], seconds / 4)
            rows.append(
                {"batch": batch, "plain_seconds": plain, "ray_seconds": ray, "ratio": ratio}
            )
    return rows


def timed_client(url: str, latencies: list[float]) -> Model:
    model = pcmm.load(url, model=untrained("mlp"))
    link = client_layers(model)[0].link
    remote = link.transport

    def timed(name: str, request: object) -> object:
        start = time.perf_counter()
        reply = remote(name, request)
        latencies.append(time.perf_counter() - start)
        return reply

    link.transport = timed
    return model


def load(
    bundle: Path, url: str, images: torch.Tensor, clients: int, requests: int
) -> dict[str, list[harness.Row]]:
    expected = pcmm.load(bundle, model=untrained("mlp"), simulate=True)(images)
    latencies: list[float] = []
    models = [timed_client(url, latencies) for _ in range(clients)]

    def wrong_answers(client: int) -> int:
        turns = (turn % len(images) for turn in range(client, requests // ROUNDS, clients))
        return sum(not torch.equal(models[client](images[[i]]), expected[[i]]) for i in turns)

    memory: list[harness.Row] = []
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool, ProgressBar("Sending", requests) as bar:
        results = [pool.submit(wrong_answers, client) for client in range(clients)]
        running = True
        while running:
            running = bool(wait(results, timeout=0.1).not_done)
            bar(len(latencies), requests)
            if len(latencies) >= requests * (len(memory) + 1) / 5 or not running:
                memory.append({"requests": len(latencies), "resident_bytes": resident_bytes(url)})
    summary = {
        "clients": clients,
        "requests": len(latencies),
        "wrong_answers": sum(result.result() for result in results),
        "requests_a_second": len(latencies) / (time.perf_counter() - start),
        "p50_seconds": float(np.percentile(latencies, 50)),
        "p99_seconds": float(np.percentile(latencies, 99)),
    }
    return {"Load": [summary], "The server's memory": memory[:5]}


def main() -> None:
    parser = harness.parser(__doc__)
    sections = ["overhead", "load", "ray"]
    parser.add_argument("--only", nargs="+", choices=sections, default=sections[:2])
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=20, help="for each comparison")
    options = parser.parse_args()
    if options.clients < 1 or options.requests < ROUNDS:
        parser.error(f"it takes at least one client and {ROUNDS} requests")

    images, tables = as_input(load_digits(DATA)[0]), {}
    with tempfile.TemporaryDirectory() as folder:
        pcmm.export(pcmm.convert(trained("mlp")), bundle := Path(folder, "mlp.pcmm"))
        with serving(bundle) as url:
            if "overhead" in options.only:
                tables["What HTTP adds"] = overhead(bundle, url, images, options.seconds)
            if "ray" in options.only:
                tables["Ray on one machine"] = spread(bundle, url, images, options.seconds)
            if "load" in options.only:
                tables |= load(bundle, url, images, options.clients, options.requests)
    harness.report(options, tables)
    if any(row["wrong_answers"] for row in tables.get("Load", ())):
        sys.exit("some answers were wrong")


if __name__ == "__main__":
    main()
