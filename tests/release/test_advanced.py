"""Stored balancing, limbs, commitments, names, compact messages and quotas keep their meaning."""

import contextlib
import pickle
import shutil
import sqlite3

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import pcmm_torch as pcmm

from .advanced import SEQUENCES, UNITS, Mixed, waves
from .golden import FILES

pytest.importorskip("onnxruntime")
pytest.importorskip("fastapi")

from tests.server.parties import in_thread


@pytest.fixture(params=sorted(FILES.glob("*/advanced")), ids=lambda path: path.parent.name)
def folder(request):
    return request.param


def unpickled(folder, name):
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


def test_a_bundle_and_a_pickle_from_pytorch(folder):
    loaded = pcmm.load(folder / "pytorch.pcmm", model=Mixed().to("meta"), verify=True)
    for private in (loaded, unpickled(folder, "converted")):
        torch.testing.assert_close(private(SEQUENCES), Mixed()(SEQUENCES), rtol=0, atol=1e-5)
    assert unpickled(folder, "report").to_dict()["error"] < 1e-5


def test_a_bundle_and_a_pickle_from_onnx_give_the_same_bits(folder):
    x, then = SEQUENCES[0], load_file(folder / "results.safetensors")["onnx"]
    torch.testing.assert_close(then, x / UNITS @ waves(3, 3) @ waves(3, 2), rtol=0, atol=1e-5)
    frame = pd.DataFrame(x.flip(1).numpy(), columns=["income", "age", "dose"])
    for client in (
        pcmm.Client(folder / "onnx.pcmm", verify=True, reveal_path=True),
        unpickled(folder, "client"),
    ):
        assert client(frame).tolist() == then.tolist()


def test_a_model_in_fine_tuning_keeps_its_bits(folder):
    report = pcmm.summary(pcmm.convert(unpickled(folder, "tunable")), SEQUENCES)
    assert [layer.weight_bits for layer in report.layers] == [4]


def test_a_compact_request_gets_the_same_reply_and_adds_to_the_stored_usage(folder, tmp_path):
    usage = shutil.copy(folder / "usage.sqlite", tmp_path)
    with contextlib.closing(sqlite3.connect(usage)) as stored_file:
        stored_file.execute("DROP TABLE IF EXISTS recent")  # or a new file would call it a retry
    request = (folder / "compact.request").read_bytes()
    samples = pcmm.CompactTensor.from_bytes(request).shape[0]
    files = {"clients": folder / "clients.toml", "usage_file": usage}
    with in_thread(folder / "onnx.pcmm", token="golden", **files) as server:
        reply = server.evaluate(0, request).content
        rows = samples // 2  # a row of this layer is two limbs, and 0.2.0 counted each
        stored = samples if folder.parent.name == "0.2.0" else rows
        assert server.get("/v1/limits").json()["samples_left"] == 100 - stored - rows
    now, then = map(pcmm.CompactTensor.from_bytes, (reply, (folder / "compact.reply").read_bytes()))
    assert now._cipher.tolist() == then._cipher.tolist()
