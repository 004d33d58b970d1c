"""Clients that live for one row, each figure beside its target. For Linux, from the project's root.

rows      How many runs of `pcmm infer` on one row a quota pays for, and the CPU time of such a run
          over that of a script that runs the model in onnxruntime. The model is a small network
          over a table's 20 columns.
digit     That time again, for the demo's 784-128-10 network and a digit.
pipe      A line that is piped to `pcmm infer`, over a call of a live `Client`.
download  What a client fetches of a private head on DistilBERT, which it has at hand. It needs the
          group `pretrained`, and fetches DistilBERT on the first run.
hosts     Ray on three hosts in network namespaces, one of which is cut off. It needs the extra
          `ray`, `unshare` and `ip`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

import pcmm_torch as pcmm
from tests.server import three_hosts
from tests.server.parties import TOKEN, Address, in_process, in_thread
from tests.server.relay import relay_to

from . import footprint, harness
from .footprint import METER, PCMM, row, usage

COLUMNS = [f"x{index}" for index in range(20)]
NETWORK = """<ir_version: 8, opset_import: ["": 17]> net (float[n, 20] x) => (float[n, 2] y) {
    h = MatMul(x, first)  r = Relu(h)  y = MatMul(r, second) }"""
BARE = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime
session = onnxruntime.InferenceSession("table.onnx", providers=["CPUExecutionProvider"])
x = numpy.loadtxt("row.csv", "float32", delimiter=",", skiprows=1, ndmin=2)
numpy.savetxt(sys.stdout, session.run(None, {"x": x})[0], delimiter=",")
"""
BACKBONE = "distilbert/distilbert-base-uncased"


def line_of(values: np.ndarray | list[str]) -> str:
    return ",".join(map(str, values)) + "\n"


def write_table_model(folder: Path) -> None:
    """table.onnx, its bundle, and row.csv as its input."""
    model, random = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for name, shape in {"first": (20, 32), "second": (32, 2)}.items():
        weights = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    onnx.save(model, folder / "table.onnx")
    pcmm.export(folder / "table.onnx", folder / "table.pcmm", features=COLUMNS)
    (folder / "row.csv").write_text(line_of(COLUMNS) + line_of(random.random(20).round(3)))


def serving(bundle: Path, *options: object) -> AbstractContextManager[Address]:
    return in_process("serve", bundle, "--port", 0, *options)


def time_row(what: str, ours: list[float], bare: list[float]) -> harness.Row:
    times = {"our_seconds": statistics.median(ours), "other_seconds": statistics.median(bare)}
    return {**row(what, times["our_seconds"] / times["other_seconds"], 1.5), **times}


def rows(folder: Path, quota: int) -> Iterator[harness.Row]:
    """Runs go on until one is refused. Each has the default options, so its results are checked."""
    (clients := folder / "clients.toml").write_text(f'[a]\ntoken = "{TOKEN}"\nquota = {quota}')
    ours, bare, counting = [], [], ["--clients", clients, "--usage-file", folder / "usage.db"]
    with serving(folder / "table.pcmm", *counting) as server:
        command = [sys.executable, "-S", "-c", METER, *PCMM, "infer", server.url, "row.csv"]
        while len(ours) <= quota:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if "quota" in done.stderr:
                break
            if done.returncode:
                sys.exit(done.stderr)
            if len(ours) % 5 == 0:
                bare.append(usage(folder, "-c", BARE)[0])
            ours.append(float(done.stdout.split()[-2]))
    what = f"checked rows that a quota of {quota} pays for, one process each"
    yield {"what": what, "figure": len(ours), "at_most": None, "met": len(ours) == quota}
    yield time_row("CPU time of such a run, over onnxruntime's", ours, bare)


def digit(folder: Path, runs: int) -> harness.Row:
    footprint.write_model(folder)
    pcmm.export(folder / "net.onnx", folder / "net.pcmm")
    with serving(folder / "net.pcmm") as server:
        commands = [*PCMM, "infer", server.url, "digit.npy"], ["-c", footprint.BARE]
        times = [[usage(folder, *command)[0] for command in commands] for _ in range(1 + runs)]
    return time_row(
        "CPU time of a run on one digit, over onnxruntime's", *zip(*times[1:], strict=True)
    )


def pipe(folder: Path, lines: int) -> harness.Row:
    """The two take turns, and each line waits for the answer to the one before."""
    samples = np.random.default_rng(1).random((lines, 1, 20), np.float32).round(3)
    piped, called, pipes = [], [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with serving(folder / "table.pcmm") as server:
        client = pcmm.Client(server.url, token=TOKEN)
        command = [sys.executable, *PCMM, "infer", server.url, "-", "--quiet"]
        with subprocess.Popen(command, text=True, bufsize=1, **pipes) as infer:
            infer.stdin.write(line_of(COLUMNS))
            for x in samples:
                line, start = line_of(x[0]), time.perf_counter()
                infer.stdin.write(line)
                answer = infer.stdout.readline()
                middle = time.perf_counter()
                y = client(x)
                called.append(time.perf_counter() - middle)
                piped.append(middle - start)
                np.testing.assert_allclose(np.array(answer.split(","), float), y[0], rtol=1e-5)
    return time_row("a line of a pipe, over a call of a live Client", piped, called)


def download(folder: Path) -> Iterator[harness.Row]:
    from transformers import AutoModelForSequenceClassification

    def classifier() -> object:
        """Its head is new, and so differs each time."""
        return AutoModelForSequenceClassification.from_pretrained(BACKBONE)

    pcmm.export(pcmm.convert(classifier(), only="*classifier"), folder / "head.pcmm")
    loads = {"with the backbone at hand": "cpu", "on a second load, without it": "meta"}
    with in_thread(folder / "head.pcmm") as server, relay_to(server) as relay:
        for when, device in loads.items():
            relay.exchanges.clear()
            pcmm.load(relay.url, model=classifier().to(device))
            size = sum(len(exchange.reply) for exchange in relay.exchanges)
            yield row(f"kB fetched for DistilBERT's head, {when}", size / 1000, 200)


def hosts(folder: Path) -> harness.Row:
    private = pcmm.convert(three_hosts.network(), weight_bits=8, activation_bits=12)
    pcmm.export(private, folder / "wide.pcmm")
    seen = three_hosts.in_namespaces(three_hosts.cut_off_a_worker, folder / "wide.pcmm")
    what = f"answers wrong or lost, of {three_hosts.CALLS} on three hosts with one cut off"
    return row(what, three_hosts.CALLS - seen["right"], 0)


def main() -> None:
    parser = harness.parser(__doc__)
    sections = ["rows", "digit", "pipe", "download", "hosts"]
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--quota", type=int, default=100, help="rows, and so runs (default: 100)")
    parser.add_argument("--runs", type=int, default=7, help="on a digit (default: 7)")
    parser.add_argument("--lines", type=int, default=300, help="in the pipe (default: 300)")
    options = parser.parse_args()
    targets: list[harness.Row] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(PCMM_TOKEN=TOKEN, PCMM_CACHE=str(folder / "cache"))
        # pip compiles what it installs. So that a checkout is no slower, the first run does.
        os.environ["PYTHONDONTWRITEBYTECODE"] = ""
        write_table_model(folder)
        if "rows" in options.only:
            targets += rows(folder, options.quota)
        if "digit" in options.only:
            targets.append(digit(folder, options.runs))
        if "pipe" in options.only:
            targets.append(pipe(folder, options.lines))
        if "download" in options.only:
            targets += download(folder)
        if "hosts" in options.only:
            targets.append(hosts(folder))
    harness.report(options, {"targets": targets})


if __name__ == "__main__":
    main()
