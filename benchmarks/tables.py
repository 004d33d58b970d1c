"""`pcmm infer` on tables and photographs: agreement with scikit-learn, and how its cost grows.

Run it from the project's root. Each figure of time and memory is from a process of its own.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx.parser
import pandas as pd
from PIL import Image

import pcmm_torch as pcmm
from tests.cli.pipelines import KINDS, as_fitted, customers, fitted

from .harness import Row, parser, report

# Linux counts a parent's memory in its child's ru_maxrss, but not in VmHWM.
_MEASURED = """import sys, pcmm_torch.cli
status = pcmm_torch.cli.main(sys.argv[1:])
print(status, next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])"""
_PHOTO_MODEL = """<ir_version: 9, opset_import: ["": 18]>
g (float[1, 3, 224, 224] x) => (float[1, 1] y) <float[3, 1] w = {1, 2, 3}>
{ p = GlobalAveragePool(x) f = Flatten(p) y = MatMul(f, w) }"""


def infer(*arguments: object, refused: bool = False) -> dict[str, float]:
    command = [sys.executable, "-c", _MEASURED, "infer", *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    status, kilobytes = map(int, done.stdout.split()[-2:])
    if status != refused:
        raise RuntimeError(done.stderr)
    return {"wall_seconds": time.perf_counter() - start, "peak_bytes": 1024 * kilobytes}


def against_first(rows: list[dict[str, float]]) -> list[Row]:
    ratios = {"times_the_time": "wall_seconds", "times_the_memory": "peak_bytes"}
    return [row | {k: row[v] / rows[0][v] for k, v in ratios.items()} for row in rows]


def agreement(folder: Path) -> list[Row]:
    table, rows = customers(2000, seed=1)[0], []
    table.to_csv(folder / "t.csv", index=False)
    for kind in KINDS:
        pipeline, model = fitted(kind)
        pcmm.export(model, folder / kind)
        infer(folder / kind, folder / "t.csv", "-o", folder / "y.csv")
        same = pd.read_csv(folder / "y.csv").iloc[:, 0] == pipeline.predict(as_fitted(kind, table))
        rows.append({"pipeline": kind, "rows": len(table), "equal": f"{same.mean():.2%}"})
    return rows


def growth(folder: Path, counts: list[int]) -> list[Row]:
    rows = []
    for count in counts:
        customers(count)[0].to_csv(folder / "t.csv", index=False)
        cost = infer(folder / "logistic", folder / "t.csv", "--keep", "id", "-o", folder / "y.csv")
        rows.append({"rows": count, **cost})
    return against_first(rows)


def empty_header(folder: Path) -> list[Row]:
    (folder / "t.csv").write_text("," * 10_000 + "age\n" + "," * 10_000 + "1\n")
    return [{"columns": 10_000, **infer(folder / "logistic", folder / "t.csv", refused=True)}]


def photographs(folder: Path) -> list[Row]:
    pcmm.export(onnx.parser.parse_model(_PHOTO_MODEL), folder / "photo", pixels={"resize": True})
    small, rows = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), "u1")), []
    for count, size in ((1, (4000, 3000)), (20, (4000, 3000)), (1, (8000, 6000))):
        small.resize(size).save((album := Path(tempfile.mkdtemp(dir=folder))) / "0.jpg")
        for index in range(1, count):
            os.link(album / "0.jpg", album / f"{index}.jpg")
        megapixels = size[0] * size[1] // 10**6
        rows.append({"files": count, "megapixels": megapixels, **infer(folder / "photo", album)})
    return against_first(rows)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as name:
        tables = {
            "labels equal to scikit-learn's": agreement(folder := Path(name)),
            "rows": growth(folder, options.rows),
            "a header of empty columns": empty_header(folder),
            "photographs": photographs(folder),
        }
    report(options, tables)


if __name__ == "__main__":
    main()
