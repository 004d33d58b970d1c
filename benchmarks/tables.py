"""`pcmm infer` on tables and photographs: agreement with scikit-learn, and what a file may cost.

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
from tests.data import swollen

from .harness import Row, parser, report

# Linux counts a parent's memory in its child's ru_maxrss, but not in VmHWM.
_MEASURED = """import resource, sys, time, pcmm_torch.cli
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
status = pcmm_torch.cli.main(sys.argv[1:])
peak = int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
trial = resource.getrusage(resource.RUSAGE_CHILDREN)  # in which a doubtful ONNX graph is tried
seconds = time.process_time() + trial.ru_utime + trial.ru_stime
print(status, peak + trial.ru_maxrss, round(1000 * seconds))"""
_PAIR_MODEL = """<ir_version: 9, opset_import: ["": 18]>
g (float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {1, 2}> { y = MatMul(x, w) }"""
_PHOTO_MODEL = """<ir_version: 9, opset_import: ["": 18]>
g (float[1, 3, 224, 224] x) => (float[1, 1] y) <float[3, 1] w = {1, 2, 3}>
{ p = GlobalAveragePool(x) f = Flatten(p) y = MatMul(f, w) }"""


def infer(*arguments: object, refused: bool = False) -> dict[str, float]:
    return measured("infer", *arguments, refused=refused)


def measured(*arguments: object, refused: bool) -> dict[str, float]:
    command = [sys.executable, "-c", _MEASURED, *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=600)
    status, kilobytes, milliseconds = map(int, done.stdout.split()[-3:])
    if status != refused or "MemoryError" in done.stderr:
        raise RuntimeError(done.stderr)
    times = {"wall_seconds": time.perf_counter() - start, "cpu_seconds": milliseconds / 1000}
    return {**times, "peak_bytes": 1024 * kilobytes}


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


def swollen_files(folder: Path) -> list[Row]:
    """Each must give a result or a refusal within 3 s and 500 MB."""
    pcmm.export(onnx.parser.parse_model(_PAIR_MODEL), folder / "pair")
    far, text = range(2, 20_002), swollen.repeated_text(4_000_000, 5000)
    delta = {"use_dictionary": False, "column_encoding": {"b": "DELTA_BYTE_ARRAY"}}
    files = {
        "workbook, row 2,000,000,000": (swollen.with_rows([2, 2_000_000_000]), False),
        "workbook, row 1,048,576": (swollen.with_rows([2, 1_048_576]), False),
        "workbook, 20,000 empty cells in XFD": (swollen.with_rows(far, '<c r="XFD{0}"/>'), False),
        "workbook, 20,000 values in XFD": (
            swollen.with_rows(far, '<c r="XFD{0}"><v>1</v></c>'),
            True,
        ),
        "workbook, a row of 50 million cells": (swollen.with_rows([2], "<c/>" * 50_000_000), True),
        "Parquet, a list of 200 million zeros": (swollen.list_of_zeros(200_000_000), True),
        "Parquet, 4 MB of text 5,000 times": (swollen.parquet(text), True),
        "Parquet, the same 100 times, as deltas": (
            swollen.parquet(text[:100].cast("string"), **delta),
            True,
        ),
        "PNG of 1 × 100 million": (swollen.tall_png(100_000_000), True),
    }
    rows, file = [], folder / "file"

    def attempt(what: str, data: bytes, *command: object, refused: bool = True) -> None:
        file.write_bytes(data)
        cost = measured(*command, refused=refused)
        met = cost["cpu_seconds"] <= 3 and cost["peak_bytes"] <= 500e6
        rows.append({"file": what, "file_bytes": len(data), "refused": refused, **cost, "met": met})

    for what, (data, refused) in files.items():
        attempt(what, data, "infer", folder / "pair", file, "--simulate", refused=refused)
    export = "export", file, "-o", folder / "bundle"
    for what, stored in (("a constant", True), ("the input", False)):
        data = swollen.chained_gathers(40, stored=stored).SerializeToString()
        attempt(f"ONNX, 40 times Gather(g, g) on {what}", data, *export)
    data = swollen.padded_convolution(20_000).SerializeToString()
    attempt("ONNX, 20,000 of padding: export", data, *export, refused=False)
    attempt("ONNX, 20,000 of padding: infer", b"1,2,3,4", "infer", folder / "bundle", file)
    return rows


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    arguments.add_argument("--swollen", action="store_true", help="only files that unpack to much")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tables = {"small files that describe much": swollen_files(folder)}
        if not options.swollen:
            tables["labels equal to scikit-learn's"] = agreement(folder)
            tables["rows"] = growth(folder, options.rows)
            tables["a header of empty columns"] = empty_header(folder)
            tables["photographs"] = photographs(folder)
    report(options, tables)


if __name__ == "__main__":
    main()
