"""Where rounding drowns some rows, `pcmm infer` writes the others, names those, and fails."""

import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pcmm_torch as pcmm
from pcmm_torch._client.links import InProcess
from tests.onnx.models import normal, parse

W = normal(8, 6).astype(float)
W -= W.mean(0)  # so that an offset in the input cancels, and leaves only its rounding
BAD = [2, 6, 7, 8]
X = normal(12, 8).astype(float)
X[BAD] += 1e9
GOOD = np.delete(np.arange(len(X)), BAD)
NAMED = "no result for rows 3, 7-9, as rounding noise drowns the result of layer 'dense'"


def export(batch="n", last="Identity", **options):
    text = f"""(double[{batch}, 8] x) => (double[{batch}, 6] y)
        {{ [dense] h = MatMul(x, w)  y = {last}(h) }}"""
    pcmm.export(parse(text, w=W), "m.pcmm", **options)
    np.save("x.npy", X)


def assert_only_the_bad_are_blank(y):
    assert np.isnan(y[BAD]).all()
    np.testing.assert_allclose(y[GOOD], X[GOOD] @ W, atol=1e-4)


@pytest.mark.parametrize("batch", ["n", 1])
def test_the_good_rows_are_written_in_their_places(sh, batch):
    export(batch)
    status, _, error = sh._run("infer m.pcmm x.npy -o y.npy --simulate --quiet")
    assert (status, error.count("\n")) == (1, 1)
    assert NAMED in error
    assert_only_the_bad_are_blank(np.load("y.npy"))


def test_the_server_is_asked_no_more_than_for_good_rows(sh, monkeypatch):
    evaluate, shapes = InProcess.__call__, []

    def watched(self, layer, x):
        shapes.append(x.shape)
        return evaluate(self, layer, x)

    monkeypatch.setattr(InProcess, "__call__", watched)
    export()
    np.save("good.npy", normal(*X.shape))
    sh("infer m.pcmm good.npy --no-compact")
    usual = shapes.copy()
    assert sh._run("infer m.pcmm x.npy --no-compact")[0] == 1
    assert shapes == usual * 2


def test_a_bad_row_keeps_its_id_and_gets_no_class(sh):
    export(features=list("abcdefgh"), classes=list("uvwxyz"))
    pd.DataFrame(X, columns=list("abcdefgh")).to_csv("t.csv", index_label="id")
    status, out, _ = sh._run("infer m.pcmm t.csv --keep id --top 1 --simulate")
    table = pd.read_csv(io.StringIO(out))
    assert (status, table["id"].tolist()) == (1, list(range(len(X))))
    assert table.loc[BAD, ["class_1", "score_1"]].isna().all(axis=None)
    assert table["class_1"][GOOD].tolist() == ["uvwxyz"[i] for i in (X[GOOD] @ W).argmax(1)]
    facts = json.loads(sh._run("infer m.pcmm t.csv --json --simulate")[1])
    assert facts["failed_rows"] == [3, 7, 8, 9]
    assert_only_the_bad_are_blank(np.array(facts["outputs"][0]["values"], float))


def test_a_model_that_mixes_its_rows_has_no_good_ones(sh):
    export(last="Softmax<axis = 0>")
    status, _, error = sh._run("infer m.pcmm x.npy -o y.npy --simulate")
    assert status == 1
    assert "rows 1-12," in error
    assert np.isnan(np.load("y.npy")).all()


def test_a_pipe_goes_on_after_a_bad_line(sh, monkeypatch):
    export()
    np.savetxt("t.csv", X, delimiter=",")
    reader, writer = os.pipe()
    os.write(writer, Path("t.csv").read_bytes())
    os.close(writer)
    monkeypatch.setattr("pcmm_torch.cli._inputs._CHUNK_BYTES", 100)  # less than a line
    with os.fdopen(reader) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        status, out, error = sh._run("infer m.pcmm - --simulate")
    assert status == 1
    assert [line.split(",")[0][-5:] for line in error.splitlines()] == [f"row {i + 1}" for i in BAD]
    assert_only_the_bad_are_blank(np.loadtxt(io.StringIO(out), delimiter=","))
