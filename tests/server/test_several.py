"""Several bundles in one server, and reading them again while it answers."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from tests.server.parties import LINEAR, SAMPLE, in_thread, network, wait_until


def load(server, path=""):
    return pcmm.load(server.url + path, model=network())


def replace(folder, bundle):
    shutil.rmtree(folder, ignore_errors=True)
    return shutil.copytree(bundle, folder)


def test_each_bundle_answers_under_its_name(bundle, other_bundle):
    bundles, x = {"one": bundle, "zwölf 2": other_bundle}, torch.randn(2, *SAMPLE)
    with in_thread(bundles) as server:
        for name, folder in bundles.items():
            expected = pcmm.load(folder, model=network(), simulate=True)(x)
            assert torch.equal(load(server, f"/models/{name}/")(x), expected)
        listed = server.get("/models").json()
        assert listed == {name: read_manifest(folder).digest for name, folder in bundles.items()}
        for path, fault in [("", "no model is named"), ("/models/two", "there is no model 'two'")]:
            with pytest.raises(pcmm.ServerError, match=f"404: {fault}.* are: one, zwölf 2.$"):
                load(server, path)
        assert server.get("/models/one").status_code == 404
        # Each of two models has two layers, which are each asked for an image and for a batch.
        assert server.metric("pcmm_requests_total", route="/v1/layers/{index}", status="200") == 8


def test_a_single_bundle_answers_at_the_root_and_under_its_folders_name(server):
    paths = ["/v1/manifest", "/models/net/v1/manifest"]
    assert len({server.get(path).raise_for_status().content for path in paths}) == 1


def test_a_request_in_flight_ends_on_the_bundle_that_it_began_with(
    bundle, other_bundle, key, body, brake, tmp_path
):
    folder = replace(tmp_path / "net.pcmm", bundle)
    with in_thread(folder) as server, ThreadPoolExecutor() as pool:
        before, held = load(server), pool.submit(server.evaluate, LINEAR, body)
        wait_until(lambda: brake.entered)
        replace(folder, other_bundle)
        assert server.service.reload()
        brake.release.set()
        for reply, source in [(held.result(), bundle), (server.evaluate(LINEAR, body), folder)]:
            expected = pcmm.Evaluator(source)("3", pcmm.EncryptedTensor.from_bytes(body))
            got = pcmm.EncryptedTensor.from_bytes(reply.content)
            assert torch.equal(key.decrypt(got), key.decrypt(expected))
            assert reply.headers["pcmm-digest"] == read_manifest(source).digest
        with pytest.raises(pcmm.ServerError, match="has changed"):
            before(torch.randn(1, *SAMPLE))


@pytest.mark.parametrize(
    "spoil",
    [
        shutil.rmtree,
        lambda folder: os.truncate(folder / "server.safetensors", 100),
        lambda folder: os.truncate(folder / "manifest.json", 100),
        lambda folder: (folder / "client.safetensors").unlink(),
    ],
)
def test_a_bad_bundle_leaves_the_old_one_serving_and_holds_up_no_other(
    bundle, other_bundle, body, spoil, tmp_path, caplog
):
    folders = {name: replace(tmp_path / name, bundle) for name in "ab"}
    with in_thread(folders) as server:
        spoil(replace(folders["a"], other_bundle))
        replace(folders["b"], other_bundle)
        assert not server.service.reload()
        digests = [read_manifest(each).digest for each in (bundle, other_bundle)]
        assert list(server.get("/models").json().values()) == digests
        assert server.request("POST", "/models/a/v1/layers/1", content=body).status_code == 200
        assert server.metric("pcmm_reloads_total", outcome="failed") == 1
    assert "The model 'a' stays as it was: " in caplog.text


def test_a_bundle_is_held_once_however_often_it_is_named_or_reloaded(bundle):
    with in_thread({"a": bundle, "b": bundle}) as server:
        before = server.service.models.by_name["a"]
        assert server.service.reload()
        assert all(model is before for model in server.service.models.by_name.values())


def test_a_folder_of_bundles_gains_and_loses_models(bundle, other_bundle, tmp_path):
    replace(tmp_path / "a.pcmm", bundle)
    replace(tmp_path / ".pcmm-draft.tmp", bundle)
    (tmp_path / "notes").mkdir()
    with in_thread(tmp_path) as server:
        assert list(server.get("/models").json()) == ["a"]
        assert server.get("/v1/manifest").status_code == 404  # or a second bundle would move it
        shutil.rmtree(tmp_path / "a.pcmm")
        replace(tmp_path / "b", other_bundle)
        assert server.service.reload()
        assert server.get("/models").json() == {"b": read_manifest(other_bundle).digest}
