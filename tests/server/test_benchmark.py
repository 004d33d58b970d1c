import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_load_benchmark_runs_at_a_small_size():
    small = ["--clients", "4", "--requests", "40", "--seconds", "0", "--large", "500000"]
    finished = subprocess.run(
        [sys.executable, "-m", "benchmarks.load", "--json", *small],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    tables = json.loads(finished.stdout)
    (load,) = tables["Load"]
    assert (load["requests"], load["wrong_answers"]) == (40, 0)
    assert 0 < load["p50_seconds"] <= load["p99_seconds"]
    assert [row["batch"] for row in tables["What HTTP adds"]] == [1, 64] * 2
    assert [row["bundles"] for row in tables["The server's memory"]] == [1, 10]
    assert tables["The server's memory around a burst"][0]["batch"] == 9
    assert tables["One image beside the largest batches"][0]["large_batch"] == 9
    assert tables["The server's memory under load"][-1]["requests"] == 40


@pytest.mark.slow
def test_a_quota_pays_for_as_many_processes_in_the_benchmark_of_short_runs():
    options = ["--only", "rows", "pipe", "--quota", "2", "--lines", "3", "--json"]
    command = [sys.executable, "-m", "benchmarks.short_runs", *options]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    paid_for, *ratios = (row["figure"] for row in json.loads(printed)["targets"])
    assert (paid_for, len(ratios)) == (2, 2)
