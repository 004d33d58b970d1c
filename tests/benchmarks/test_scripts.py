"""The benchmarks as commands, on their smallest cases. No time is asserted."""

import json
import os
import re
import sys

import pytest
import torch

import pcmm_torch as pcmm
from benchmarks import targets
from benchmarks.paper import __main__ as paper
from benchmarks.peers import __main__ as peers


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(os, "sched_setaffinity", lambda *_: None, raising=False)

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
        module.main()
        return capsys.readouterr().out

    return run


def test_the_planner_meets_its_targets_for_additions(run):
    tables = json.loads(run(targets, "--json", "--only", "plans", "sparse"))
    rows = tables["plans"] + tables["sparse"]
    assert len(rows) == len(targets.PROTOTYPE_ADDITIONS) + 1
    assert [row["what"] for row in rows if not row["met"]] == []


def test_a_missed_target_is_shown_as_missed():
    limits = [{"least": 3}, {"least": 2}, {"most": 1}, {"most": 2}, {}]
    verdicts = [targets.row("", "any", 2, **limit)["met"] for limit in limits]
    assert verdicts == [False, True, False, True, None]


def test_the_papers_counts_print_as_a_table(run):
    *_, header, _, line = run(paper, "--counts-only", "--sizes", 8, "--bits", 8).splitlines()
    cells = dict(zip(re.split(r"\s\s+", header.strip()), line.split(), strict=True))
    assert (cells["t1 multiplications"], cells["t6 strassen"]) == ("4", "13,394")


def test_absent_peers_are_an_error_that_says_how_to_get_them(run, capsys, tmp_path):
    with pytest.raises(SystemExit):
        run(peers, "--python", tmp_path / "python")
    assert "how to install the peers" in capsys.readouterr().err


def test_a_peer_is_measured_in_another_process_and_plotted(run, tmp_path):
    pytest.importorskip("tenseal")
    plots = pytest.importorskip("benchmarks.plots")
    backend = pcmm.backends()[0]
    results = tmp_path / "peers.json"
    results.write_text(
        run(
            peers,
            *("--json", "--workloads", "layer", "--backends", backend, "--seconds", 0),
            *("--peers", "packed SEAL", "--python", sys.executable),
        )
    )
    ours, theirs = json.loads(results.read_text())["layer"]
    assert (ours["scheme"], theirs["scheme"]) == (f"pcmm {backend}", "packed SEAL")
    assert ours["largest_error"] == theirs["largest_error"] == 0
    assert theirs["times_ours"] == theirs["total_seconds"] / ours["total_seconds"]
    run(plots, results, "--output", tmp_path)
    assert (tmp_path / "peers.png").read_bytes().startswith(b"\x89PNG")
