"""Export puts a bundle in place whole or not at all, and destroys nothing else."""

import errno
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._bundle import folder
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._model import writing


def contents(root):
    return {path: path.is_dir() or path.read_bytes() for path in root.rglob("*")}


@pytest.fixture
def other():
    return pcmm.convert(nn.Linear(2, 2))


@pytest.mark.parametrize("in_one_step", [True, False])
def test_a_bundle_is_replaced_only_on_request(bundle, other, monkeypatch, in_one_step):
    if not in_one_step:
        monkeypatch.setattr(folder, "_exchange_at_once", lambda a, b: False)
    before = contents(bundle.parent)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pcmm.export(other, bundle)
    assert contents(bundle.parent) == before
    pcmm.export(other, bundle, overwrite=True)
    assert list(read_manifest(bundle).layers) == ["model"]
    assert contents(bundle.parent).keys() == before.keys()


def test_a_server_half_is_for_its_owner_alone_and_a_new_bundle_widens_no_mode(bundle, other):
    assert (bundle / "server.safetensors").stat().st_mode & 0o777 == 0o600
    modes = {"server.safetensors": 0o644, "client.safetensors": 0o400, "": 0o700}
    for name, mode in modes.items():
        (bundle / name).chmod(mode)
    pcmm.export(other, bundle, overwrite=True)
    assert [(bundle / name).stat().st_mode & 0o777 for name in modes] == [0o600, 0o400, 0o700]


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file")
def test_a_server_half_that_cannot_be_read_says_whom_to_run_as(bundle):
    (bundle / "server.safetensors").chmod(0)
    with pytest.raises(PermissionError, match="with --user"):
        pcmm.Evaluator(bundle)


def test_a_damaged_bundle_and_an_empty_folder_can_be_replaced(bundle, other, tmp_path):
    (bundle / "manifest.json").write_text("{")
    (tmp_path / "empty").mkdir()
    pcmm.export(other, bundle, overwrite=True)
    pcmm.export(other, tmp_path / "empty")
    assert read_manifest(bundle) == read_manifest(tmp_path / "empty")


@pytest.mark.parametrize("name", ["file", "site", "net.pcmm"])
def test_nothing_but_a_bundle_is_ever_overwritten(bundle, other, tmp_path, name):
    (tmp_path / "file").write_text("notes")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "manifest.json").write_text('{"name": "a web app"}')
    (bundle / "key.pem").write_text("a key")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"not a bundle|holds 'key\.pem'"):
        pcmm.export(other, tmp_path / name, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
@pytest.mark.parametrize("name", ["net.pcmm", "new.pcmm"])
def test_a_failed_export_leaves_everything_as_it_was(bundle, other, monkeypatch, failure, name):
    def fail(*_):
        raise failure

    before = contents(bundle.parent)
    monkeypatch.setattr(writing, "write_atomically", fail)
    with pytest.raises(type(failure)):
        pcmm.export(other, bundle.parent / name, overwrite=True)
    assert contents(bundle.parent) == before


def test_a_swap_that_fails_halfway_is_undone(bundle, other, monkeypatch):
    before, rename = contents(bundle.parent), Path.rename

    def refuse_the_draft(source, target):
        if source.suffix == ".tmp":
            raise OSError(errno.EIO, "Input/output error")
        return rename(source, target)

    monkeypatch.setattr(folder, "_exchange_at_once", lambda a, b: False)
    monkeypatch.setattr(Path, "rename", refuse_the_draft)
    with pytest.raises(OSError, match=r"net\.pcmm"):
        pcmm.export(other, bundle, overwrite=True)
    assert contents(bundle.parent) == before


def test_a_link_to_a_bundle_stays_a_link(bundle, other, tmp_path):
    (tmp_path / "current").symlink_to(bundle)
    pcmm.export(other, tmp_path / "current", overwrite=True)
    assert (tmp_path / "current").is_symlink()
    assert list(read_manifest(bundle).layers) == ["model"]


def test_layer_names_are_never_paths(tmp_path):
    def make():
        net = nn.Sequential()
        net.add_module("/tmp/x\x1b[2J", nn.Linear(2, 2))
        return net

    private, x = pcmm.convert(make()), torch.randn(2)
    assert "\x1b" not in str(pcmm.export(private, tmp_path / "b"))
    assert len(contents(tmp_path)) == 4
    assert torch.equal(pcmm.load(tmp_path / "b", model=make())(x), private(x))


def test_paths_that_hold_no_bundle_are_named(tmp_path, other, monkeypatch):
    with pytest.raises(FileNotFoundError, match="absent"):
        pcmm.load(tmp_path / "absent")
    with pytest.raises(pcmm.FormatError, match="is not a bundle"):
        pcmm.Evaluator(tmp_path)
    with pytest.raises(FileNotFoundError, match="folder that does not exist"):
        pcmm.export(other, tmp_path / "absent" / "b")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileExistsError, match="working directory"):
        pcmm.export(other, "", overwrite=True)
