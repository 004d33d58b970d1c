"""Bundles of earlier releases gain the hashes of their images."""

import json
import shutil

import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch.cli import main
from tests.client.servers import STOPPED, Server
from tests.release.golden import FILES, SAMPLES, torch_model


@pytest.fixture(params=["0.1.0", "0.2.0"])
def old(request):
    return FILES / request.param / "bundles" / "pytorch.pcmm"


def digest_of(folder):
    return json.loads((folder / "manifest.json").read_text())["digest"]


def load(source, **options):
    return pcmm.load(source, model=torch_model(), **options)


def test_an_old_bundle_is_checked_with_no_option(old):
    server = Server(old)
    assert torch.equal(load(old, evaluator=server)(SAMPLES), load(old, simulate=True)(SAMPLES))
    assert "o" not in server.kinds()
    server.change_a_weight(next(iter(server.evaluator._kernels)))
    with pytest.raises(pcmm.ServerError, match=STOPPED):
        load(old, evaluator=server, cache=False)(SAMPLES)


def test_export_inspect_and_serve_give_one_new_digest(old, tmp_path, capsys):
    parties = pytest.importorskip("tests.server.parties")
    pcmm.export(old, new := tmp_path / "new.pcmm")
    assert digest_of(new) != digest_of(old)
    assert main(["export", str(old), "-o", str(tmp_path / "again.pcmm")]) == 0
    assert digest_of(tmp_path / "again.pcmm") == digest_of(new)
    capsys.readouterr()
    assert main(["inspect", str(old)]) == 0
    assert digest_of(new) in capsys.readouterr().out
    with parties.in_thread(old) as server:
        served = load(server.url, digest=digest_of(new))
        assert torch.equal(served(SAMPLES), load(new, simulate=True)(SAMPLES))
        with pytest.raises(pcmm.FormatError, match="not the expected"):
            load(server.url, digest=digest_of(old))


@pytest.mark.parametrize("simulate", [False, True])
def test_a_folder_answers_to_both_digests_and_to_no_other(old, tmp_path, simulate):
    pcmm.export(old, new := tmp_path / "new.pcmm")
    results = [load(old, digest=digest_of(f), simulate=simulate)(SAMPLES) for f in (old, new)]
    assert torch.equal(*results)
    with pytest.raises(pcmm.FormatError, match="not the expected"):
        load(old, digest="0" * 64, simulate=simulate)


def test_an_old_client_half_alone_needs_verify_off(old, tmp_path):
    shutil.copytree(old, half := tmp_path / "half.pcmm")
    (half / "server.safetensors").unlink()
    with pytest.raises(pcmm.UnsupportedError, match=r"earlier release.*pcmm export.*verify=False"):
        load(half, evaluator=Server(old))
    private = load(half, evaluator=Server(old), verify=False)
    assert torch.equal(private(SAMPLES), load(old, simulate=True)(SAMPLES))
    with pytest.raises(pcmm.FormatError, match=r"has no server\.safetensors"):
        pcmm.export(half, tmp_path / "new.pcmm")


def test_a_bundle_is_written_anew_in_its_own_place_only_when_told(old, tmp_path):
    shutil.copytree(old, own := tmp_path / "own.pcmm")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pcmm.export(own, own)
    with pytest.raises(ValueError, match="weight_bits"):
        pcmm.export(own, own, overwrite=True, weight_bits=4)
    pcmm.export(own, own, overwrite=True)
    assert (own / "server.safetensors").stat().st_mode & 0o777 == 0o600
    (own / "server.safetensors").unlink()
    assert torch.equal(load(own, evaluator=Server(old))(SAMPLES), load(old, simulate=True)(SAMPLES))
