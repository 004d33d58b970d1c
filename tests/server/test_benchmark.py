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
