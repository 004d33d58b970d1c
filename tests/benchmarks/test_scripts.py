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
    monkeypatch.setattr(peers, "set_threads", lambda _: None)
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
        run(peers, "--all", "--python", tmp_path / "python")
    assert "how to install the peers" in capsys.readouterr().err


def test_peers_are_measured_here_and_in_another_process_and_plotted(run, tmp_path):
    for package in ("tenseal", "phe"):
        pytest.importorskip(package)
    plots = pytest.importorskip("benchmarks.plots")
    names = ["packed SEAL", "sound SEAL", "phe"]
    results = tmp_path / "peers.json"
    arguments = "--json", "--workloads", "layer", "--seconds", 0, "--python", sys.executable
    backends = [pcmm.backends(curve=curve)[0] for curve in ("p256", "gls254")]
    results.write_text(run(peers, *arguments, "--peers", *names, "--backends", *backends))
    tables = json.loads(results.read_text())
    ours, _, _, sound, _ = rows = tables["layer"]
    assert [row["scheme"] for row in rows] == [f"pcmm {name}" for name in backends] + names
    assert [row["largest_error"] for row in rows] == [0, 0, 0, 0, 0]
    assert [row["set_up_seconds"] > 0 for row in rows] == [True, True, False, False, False]
    assert sound["times_ours"] == sound["total_seconds"] / ours["total_seconds"]
    assert tables["our time"][0]["over_sound SEAL"] == pytest.approx(1 / sound["times_ours"])
    converted, by_hand, *on_gls254 = tables["each way to call it"]
    assert (converted["way"], by_hand["way"]) == ("convert", "EncryptedLinear")
    assert [row["curve"] for row in on_gls254] == ["gls254", "gls254"]
    assert converted["traffic_bytes"] == pytest.approx(33 * (784 + 128), rel=0.05)
    assert by_hand["traffic_bytes"] == pytest.approx(66 * (784 + 128), rel=0.05)
    run(plots, results, "--output", tmp_path)
    assert (tmp_path / "peers.png").read_bytes().startswith(b"\x89PNG")
