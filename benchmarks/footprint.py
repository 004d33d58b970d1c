"""What the commands take in CPU time, memory and disk, each beside its target. For Linux.

The model is the demo's 784-128-10 network, in ONNX. A time or a peak is the least of several runs.
"""

import gzip
import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from packaging.requirements import Requirement
from safetensors.numpy import load_file

import pcmm_torch as pcmm
from pcmm_torch.cli.mnist import DATA

from . import harness

PCMM = ["-c", "import sys; from pcmm_torch.cli import main; sys.exit(main())"]
BARE = """
import os
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime
session = onnxruntime.InferenceSession("net.onnx", providers=["CPUExecutionProvider"])
numpy.save("bare.npy", session.run(None, {"pixels": numpy.load("digit.npy")})[0])
"""
# A child's peak starts from its parent's, so the parent is a Python that imports nothing.
METER = """
import os, sys
child = os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ)
_, status, used = os.wait4(child, 0)
print(used.ru_utime + used.ru_stime, 1024 * used.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def write_model(folder: Path) -> None:
    """net.onnx, and digit.npy as its input."""
    nodes = [
        helper.make_node("Gemm", ["pixels", "hidden.weight", "hidden.bias"], ["h"], transB=1),
        helper.make_node("Relu", ["h"], ["r"]),
        helper.make_node("Gemm", ["r", "scores.weight", "scores.bias"], ["scores"], transB=1),
    ]
    graph = helper.make_graph(
        nodes,
        "mlp",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, [1, 784])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, [1, 10])],
        [numpy_helper.from_array(a, n) for n, a in load_file(DATA / "mlp.safetensors").items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    pixels = gzip.decompress((DATA / "sample-images-idx3-ubyte.gz").read_bytes())
    digit = np.frombuffer(pixels, np.uint8, 784, offset=16)[None] / np.float32(255)
    np.save(folder / "digit.npy", digit)


def usage(folder: Path, *arguments: str) -> list[float]:
    """The CPU seconds and the peak bytes of one run of Python."""
    command = [sys.executable, "-S", "-c", METER, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return [float(word) for word in done.stdout.split()[-2:]]


def idle_server_bytes(folder: Path) -> int:
    command = [sys.executable, *PCMM, "serve", "net.pcmm", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as server:
        try:
            pcmm.Client(server.stdout.readline().split()[-1])  # it is up, and has sent its bundle
            status = Path(f"/proc/{server.pid}/status").read_text()
        finally:
            server.terminate()
    return 1024 * int(re.findall(r"VmRSS:\s*(\d+)", status)[0])


def installed_bytes(*extras: str) -> int:
    """The package and all that it needs but torch, as pip installed them here, with bytecode."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    wanted = [text for extra in extras for text in project["optional-dependencies"][extra]]
    wanted += project["dependencies"]
    files, seen = set(Path(pcmm.__file__).parent.rglob("*")) | set(DATA.iterdir()), {"torch"}
    while wanted:
        needed = Requirement(wanted.pop())
        if needed.name not in seen and (not needed.marker or needed.marker.evaluate()):
            seen.add(needed.name)
            found = importlib.metadata.distribution(needed.name)
            files.update(Path(file.locate()) for file in found.files)
            wanted += found.requires or []
    return sum(file.stat().st_size for file in files if file.is_file())


def row(what: str, figure: float, most: float) -> harness.Row:
    return {"what": what, "figure": figure, "at_most": most, "met": figure <= most}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each command (default: 5)")
    options = parser.parse_args()
    encrypt = "encrypt row.csv --key key.pub.pem --max-abs 60,100,1100 -o row.enc"
    commands = {
        "onnxruntime alone": ["-c", BARE],
        "pcmm infer": [*PCMM, "infer", "net.pcmm", "digit.npy", "-o", "scores.npy"],
        "pcmm encrypt": [*PCMM, *encrypt.split()],
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # pip compiles what it installs. So that a checkout is no slower, the first run does.
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=str(folder / "bytecode"))
        write_model(folder)
        pcmm.export(folder / "net.onnx", folder / "net.pcmm")
        (folder / "row.csv").write_text("temp,humidity,pressure\n21.5,40,1013.2\n")
        usage(folder, *PCMM, "keygen", "-o", "key.pem")
        runs = [[usage(folder, *c) for c in commands.values()] for _ in range(1 + options.runs)]
        np.testing.assert_allclose(
            np.load(folder / "scores.npy"), np.load(folder / "bare.npy"), atol=0.2
        )
        idle = min(idle_server_bytes(folder) for _ in range(2))
    bare, infer, encrypting = least = np.min(runs[1:], axis=0).tolist()
    used = [
        {"command": command, "cpu_seconds": seconds, "peak_bytes": int(peak)}
        for command, (seconds, peak) in zip(commands, least, strict=True)
    ]
    targets = [
        row("pcmm infer over onnxruntime, CPU time", infer[0] / bare[0], 4),
        row("pcmm infer over onnxruntime, peak memory", infer[1] / bare[1], 2.5),
        row("pcmm encrypt on one row, peak MB", encrypting[1] / 1e6, 60),
        row("an idle server, MB", idle / 1e6, 120),
        row("installed with onnx and serve, MB", installed_bytes("onnx", "serve") / 1e6, 400),
    ]
    harness.report(options, {"commands": used, "targets": targets})


if __name__ == "__main__":
    main()
