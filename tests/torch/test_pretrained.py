"""Models from the Hugging Face hub, with default bits, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.pretrained import NO_DOWNLOAD, SIMULATED

pytestmark = pytest.mark.slow


def run(model, *packages, flags=("--curve", "gls254")):
    for package in packages:
        pytest.importorskip(package)
    command = [sys.executable, "-m", "benchmarks.pretrained", "--json", "--model", model]
    finished = subprocess.run(
        [*command, *flags], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    if finished.returncode == NO_DOWNLOAD:
        pytest.skip(finished.stderr[-300:])
    assert finished.returncode == 0, finished.stderr
    (row,) = json.loads(finished.stdout)["Pretrained models"]
    print(json.dumps(row))
    assert "--simulate" in flags or row["as_simulated"]
    return row


def test_minilm_gives_floats_embedding():
    row = run("minilm", "transformers", flags=())
    assert row["layers"] == 6 * 6 + 1
    assert row["cosine"] >= 0.9999


def test_distilbert_gives_floats_logits_on_eight_sentences():
    row = run("distilbert", "transformers")
    assert (row["input"][0], row["layers"]) == (8, 6 * 6 + 2)
    assert row["error"] < 0.01


def test_distilgpt2_generates_floats_tokens():
    row = run("distilgpt2", "transformers")
    assert row["layers"] == 6 * 4
    assert row["same_tokens"]
    assert row["converting_peak_bytes"] < 3e9


def test_resnet18_gives_floats_logits_on_a_photograph():
    row = run("resnet18", "timm", "sklearn")
    assert row["layers"] == 21
    assert row["error"] < 0.01
    assert row["peak_bytes"] < 2e9


@pytest.mark.parametrize("model", SIMULATED)
def test_the_default_bits_come_close_with_no_error(model):
    row = run(model, "transformers", "timm", flags=["--simulate"])
    assert row["error"] < (0.02 if model in ("wav2vec2", "whisper") else 0.01)
