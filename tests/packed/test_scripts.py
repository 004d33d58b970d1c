"""The examples and the benchmarks run, and give right results."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import scipy.io
import scipy.sparse

from benchmarks import bicyclic, cssc, schemes

ROOT = Path(__file__).parents[2]


def output_of(example, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [example])
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return capsys.readouterr().out


def test_the_dense_example_is_right(monkeypatch, capsys):
    output = output_of("encrypted_weights.py", monkeypatch, capsys)
    assert "exact: True" in output
    assert float(output.split()[-1]) < 1e-4


def test_the_sparse_example_is_exact(monkeypatch, capsys):
    assert "largest error: 0," in output_of("sparse_product.py", monkeypatch, capsys)


def test_the_dense_benchmark_reports_its_cases(monkeypatch, capsys):
    options = "--groups small --method bmm2 --schemes bfv --no-tenseal --json"
    monkeypatch.setattr(sys, "argv", ["bicyclic", *options.split()])
    monkeypatch.setattr("torch.set_num_threads", lambda threads: None)
    bicyclic.main()
    (row,) = json.loads(capsys.readouterr().out)["BFV"]
    assert (row["sizes"], row["error"], row["rotations"]) == ("(15, 16, 17)", 0, 4)


@pytest.mark.parametrize("size", [50, 4200])
def test_the_diagonal_baseline_is_exact_too(tmp_path, size):
    a = scipy.sparse.diags_array([0.3, -2.0, 1.0], offsets=[-1, 0, 7], shape=(size, size))
    scipy.io.mmwrite(tmp_path / "band.mtx", a)
    row = cssc.measure(tmp_path / "band.mtx", "diagonal")
    assert row["ciphertexts"] == ([3, 1, 1] if size == 50 else [8, 2, 2])


@pytest.mark.parametrize("scheme", ["elgamal", "bfv", "ckks"])
def test_the_comparison_of_schemes_checks_and_sizes_a_round_trip(scheme):
    row = schemes.measure(scheme, 2, 3, 4)
    assert min(row["request_bytes"], row["reply_bytes"]) > 2 * 66
    assert (row["setup_bytes"] > 0) == (scheme != "elgamal")
