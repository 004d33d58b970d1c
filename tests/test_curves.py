"""GLS254 through the whole product, and the wall between the two curves."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._io.container import peek
from pcmm_torch.cli import main
from tests.release.golden import FILES, SAMPLES, torch_model
from tests.server.parties import SAMPLE, altered, in_thread, network

BITS = {"weight_bits": 8, "activation_bits": 12}
KEYS = {curve: pcmm.SecretKey.generate(curve=curve) for curve in ("p256", "gls254")}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("curves") / "model.pcmm"
    torch.manual_seed(0)
    pcmm.export(pcmm.convert(network(), **BITS), path)
    return path


def curve_of(request):
    return request.curve if isinstance(request, pcmm.CompactTensor) else request.public_key.curve


def test_p256_is_the_default_and_an_unknown_curve_is_refused():
    assert pcmm.SecretKey.generate().public_key.curve == "p256"
    for make in (pcmm.SecretKey.generate, pcmm.backends):
        with pytest.raises(ValueError, match='"p256" or "gls254", not \'P-256\''):
            make(curve="P-256")


@pytest.mark.parametrize("name", pcmm.backends(curve="gls254"))
def test_tensors_and_plans_are_exact_on_every_backend(name):
    key, x, weights = (
        KEYS["gls254"],
        torch.randint(-9, 10, (20, 11)),
        torch.randint(-99, 99, (7, 20)),
    )
    with pcmm.use_backend(name):
        enc = pcmm.EncryptedTensor.from_bytes(key.public_key.encrypt(x, max_abs=9).to_bytes())
        result = pcmm.Plan.compile(weights) @ (3 * enc - enc + 5) - (weights @ -enc)
        received = pcmm.EncryptedTensor.from_bytes(result.to_bytes())
        assert torch.equal(key.decrypt(received), weights @ (3 * x + 5))
    assert peek(result.to_bytes()).shape("points") == (7, 11, 2, 32)


@pytest.mark.parametrize("compact", ["auto", True, False])
def test_each_kind_of_layer_gives_the_simulated_bits(each_layer, compact, requests_of):
    layer, shape = each_layer
    model, x = nn.Sequential(layer), torch.randn(shape, dtype=torch.float64)
    private = pcmm.convert(model, curve="gls254", compact=compact, **BITS)
    requests = requests_of(private)
    for _ in range(2):  # the second has tables
        assert torch.equal(private(x), pcmm.convert(model, simulate=True, **BITS)(x))
    assert {curve_of(request) for _, request in requests} == {"gls254"}


def test_a_key_brings_its_own_curve_and_copies_keep_it(requests_of):
    private = pcmm.convert(nn.Sequential(nn.Linear(3, 2)), key=KEYS["gls254"])
    for twin in (copy.deepcopy(private), pickle.loads(pickle.dumps(private)), private):
        requests = requests_of(twin)
        twin(torch.ones(3))
        assert {curve_of(request) for _, request in requests} == {"gls254"}


@pytest.mark.parametrize(("curve", "other"), [("p256", "gls254"), ("gls254", "p256")])
def test_nothing_of_one_curve_passes_for_the_other(curve, other):
    ours, theirs = (KEYS[name].public_key.encrypt([1, 2], max_abs=9) for name in (curve, other))
    with pytest.raises(pcmm.KeyMismatchError):
        ours + theirs
    with pytest.raises(pcmm.KeyMismatchError, match=other):
        KEYS[curve].decrypt(theirs)
    fields = peek(theirs.to_bytes()).fields
    for names in (["scheme"], ["public_key"], ["scheme", "public_key"]):
        forged = altered(ours.to_bytes(), **{name: fields[name] for name in names})
        with pytest.raises(pcmm.FormatError):
            pcmm.EncryptedTensor.from_bytes(forged)
    with pytest.raises(ValueError, match="A key brings its own curve"):
        pcmm.convert(nn.Linear(3, 2), key=KEYS[curve], curve=other)


def test_a_compact_tensor_says_its_curve_and_cannot_be_relabelled(requests_of):
    for curve, other in (("p256", "gls254"), ("gls254", "p256")):
        requests = requests_of(private := pcmm.convert(nn.Sequential(nn.Linear(3, 2)), curve=curve))
        private(torch.ones(3))
        stored = requests[-1][1].to_bytes()
        assert pcmm.EncryptedTensor.from_bytes(stored).curve == curve
        for label in (other, "p384"):
            with pytest.raises(pcmm.FormatError):
                pcmm.CompactTensor.from_bytes(altered(stored, curve=label))


def test_a_reply_on_the_other_curve_stops_the_model(bundle):
    evaluator, images = pcmm.Evaluator(bundle), {}

    def recorded(name, request):
        reply = evaluator(name, request)
        images.setdefault((name, request.shape), reply)
        return reply

    x = torch.randn(2, *SAMPLE)
    pcmm.load(bundle, model=network(), evaluator=recorded, cache=False)(x)

    def replayed(name, request):
        return images.get((name, request.shape)) or evaluator(name, request)

    private = pcmm.load(bundle, model=network(), evaluator=replayed, curve="gls254", cache=False)
    with pytest.raises(pcmm.DecryptionError, match="stopped for good"):
        private(x)


@pytest.mark.parametrize("compact", ["auto", True, False])
def test_one_server_and_one_cache_serve_both_curves(bundle, compact):
    x = torch.randn(3, *SAMPLE)
    expected = pcmm.load(bundle, model=network(), simulate=True)(x)
    with in_thread(bundle) as server:
        for curve in ("p256", "gls254", "gls254"):
            private = pcmm.load(server.url, model=network(), curve=curve, compact=compact)
            assert torch.equal(private(x), expected)


def test_each_curve_is_held_to_its_own_hash(bundle):
    layers = json.loads((bundle / "manifest.json").read_text())["layers"]
    assert all(len(set(layer["images"].values())) == 2 for layer in layers)
    torch.manual_seed(1)
    other = bundle.with_name("other.pcmm")
    pcmm.export(pcmm.convert(network(), **BITS), other)
    private = pcmm.load(bundle, model=network(), evaluator=pcmm.Evaluator(other), curve="gls254")
    with pytest.raises(pcmm.DecryptionError, match="stopped for good"):
        private(torch.randn(1, *SAMPLE))


def test_a_bundle_with_one_curves_hashes_names_that_curve(bundle, tmp_path, capsys):
    shutil.copytree(bundle, own := tmp_path / "own.pcmm")
    manifest = read_manifest(own)
    images = {name: {"p256": by["p256"]} for name, by in manifest.images.items()}
    (own / "manifest.json").write_bytes(manifest.with_images(images).to_bytes())
    with pytest.raises(pcmm.UnsupportedError, match=r'not on gls254\. Pass curve="p256"'):
        pcmm.load(own, model=network(), curve="gls254")
    for folder, checked in ((bundle, True), (own, False)):
        assert main(["inspect", str(folder), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["checked"] is checked


@pytest.mark.parametrize("compact", ["auto", False])
def test_a_bundle_of_an_earlier_release_serves_the_second_curve_too(compact):
    old = FILES / "0.2.0" / "bundles" / "pytorch.pcmm"
    options = {"evaluator": pcmm.Evaluator(old), "curve": "gls254", "compact": compact}
    expected = pcmm.load(old, model=torch_model(), simulate=True)(SAMPLES)
    assert torch.equal(pcmm.load(old, model=torch_model(), **options)(SAMPLES), expected)
