"""Bundles made from converted PyTorch models."""

import copy
import dataclasses
import hashlib
import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch import paillier
from pcmm_torch._bundle.folder import CLIENT_VERSION, read_manifest
from pcmm_torch._bundle.manifest import Half
from pcmm_torch._client.links import Link
from pcmm_torch._export import bundle_report
from pcmm_torch._io.container import pack, read_container
from pcmm_torch._plan.matrix import DenseMatrix
from pcmm_torch._torch.client_half import restore_module
from pcmm_torch._torch.surgery import client_layers


def on_meta(make):
    with torch.device("meta"):
        return make()


def round_trip(make, tmp_path, **options):
    private = pcmm.convert(make(), **options)
    report = pcmm.export(private, tmp_path / "b")
    return private, pcmm.load(tmp_path / "b", model=on_meta(make)), report


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("positions", torch.randn(6, 8), persistent=False)
        self.offset = torch.randn(8)

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions[: tokens.shape[1]] + self.offset
        return self.head(self.block(x))


def test_a_bundle_is_three_files_and_its_report_lists_what_is_where(private, tmp_path):
    report = pcmm.export(private, tmp_path / "b")
    files = sorted(path.name for path in (tmp_path / "b").iterdir())
    assert files == ["client.safetensors", "manifest.json", "server.safetensors"]
    assert report.to_dict() == pcmm.summary(private).to_dict()
    assert json.loads(json.dumps(report.to_dict()))["plain"] == ["1"]
    assert str(bundle_report(tmp_path / "b", read_manifest(tmp_path / "b"))) == str(report)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize("meta", [False, True])
def test_a_loaded_model_equals_the_converted_one(bundle, private, make_net, images, meta, simulate):
    skeleton = on_meta(make_net) if meta else make_net()
    loaded = pcmm.load(bundle, model=skeleton, simulate=simulate)
    assert torch.equal(loaded(images), private(images))
    assert type(loaded) is nn.Sequential
    assert not loaded.training
    assert skeleton.training
    assert type(skeleton[0].weight) is nn.Parameter


def test_the_client_half_has_no_encrypted_weight(bundle):
    tensors = load_file(bundle / "client.safetensors")
    assert not {"0.weight", "4.weight"} & tensors.keys()
    assert max(tensor.numel() for tensor in tensors.values()) == 4


def test_unsaved_buffers_and_attributes_travel_and_a_needed_tie_is_reported(tmp_path):
    private, loaded, report = round_trip(Language, tmp_path, only="*")
    tokens = torch.randint(11, (2, 5))
    assert torch.equal(loaded(tokens), private(tokens))
    assert report.exposed == {"head": "embed.weight"}
    assert "head: the client needs its weights too, as embed.weight" in str(report)
    assert "offset" in report.plain
    assert "head.weight" not in load_file(tmp_path / "b" / "client.safetensors")


def tied_pair():
    net = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    net[2].weight, net[2].bias = net[0].weight, net[0].bias
    return net


def test_tied_layers_share_one_plan_and_leave_the_client_nothing(tmp_path):
    private, loaded, report = round_trip(tied_pair, tmp_path)
    x = torch.randn(2, 6)
    assert torch.equal(loaded(x), private(x))
    assert not report.exposed
    assert loaded[0].bias is loaded[2].bias
    assert [layer.plan for layer in read_manifest(tmp_path / "b").layers.values()] == [0, 0]
    assert all(t.dim() == 1 for t in load_file(tmp_path / "b" / "client.safetensors").values())


def test_a_tie_to_a_layer_that_stays_plain_is_reported(tmp_path):
    assert round_trip(tied_pair, tmp_path, only=["0"])[2].exposed == {"0": "2.weight"}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 4)
        self.out = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.gate = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.again = self.out

    def forward(self, x):
        return self.again(self.gate(self.out(self.rnn(x)[0])))


def test_recurrent_parametrised_and_reused_modules_load(tmp_path):
    private, loaded, _ = round_trip(Recurrent, tmp_path, only=["out"])
    x = torch.randn(3, 4)
    assert torch.equal(loaded(x), private(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_bundle_sets_the_dtype(make_net, images, tmp_path, dtype):
    private = pcmm.convert(make_net().to(dtype))
    pcmm.export(private, tmp_path / "b")
    loaded = pcmm.load(tmp_path / "b", model=make_net())
    assert loaded[0].weight.dtype == dtype
    assert torch.equal(loaded(images.to(dtype)), private(images.to(dtype)))


def test_a_hugging_face_model_generates_from_a_skeleton(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    private, loaded, report = round_trip(lambda: transformers.LlamaForCausalLM(config), tmp_path)
    prompt = torch.tensor([[3, 4, 5]])
    assert torch.equal(loaded(prompt).logits, private(prompt).logits)
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(loaded.generate(prompt, **options), private.generate(prompt, **options))
    assert ("lm_head" in report.plain, report.exposed) == (True, {})


@pytest.mark.parametrize(
    ("index", "module", "message"),
    [
        (0, nn.Conv2d(2, 4, 5, padding=2), r"'0.weight' has shape \(4, 2, 5, 5\).*\(4, 2, 3, 3\)"),
        (0, nn.Conv2d(2, 4, 3, padding=1, bias=False), "no tensor '0.bias'"),
        (0, nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), "padding_mode='reflect'"),
        (1, nn.BatchNorm2d(4, eps=0.1), "'1' has eps=0.1, where the bundle has 1e-05"),
        (2, nn.GELU(), "'2' is a GELU, where the bundle has a ReLU"),
        (4, nn.Sequential(nn.Linear(100, 3)), "'4' is a Sequential"),
        (5, nn.Softmax(1), "a module '5', which the bundle lacks"),
    ],
)
def test_a_skeleton_that_differs_is_refused_at_its_first_difference(
    bundle, make_net, index, module, message
):
    skeleton = make_net()
    skeleton.add_module(str(index), module)
    with pytest.raises(ValueError, match=message):
        pcmm.load(bundle, model=skeleton)


@pytest.mark.parametrize("bias", [torch.zeros(1), torch.zeros(3, dtype=torch.int32)])
def test_a_client_half_that_contradicts_its_outline_is_refused(bundle, make_net, bias):
    stored = read_container(bundle / "client.safetensors", "pcmm.client", CLIENT_VERSION)
    arrays = {name: stored.raw(name) for name in stored.names} | {"4.bias": bias.numpy()}
    data = pack("pcmm.client", CLIENT_VERSION, {"model": stored.text("model")}, arrays)
    half = Half("client.safetensors", len(data), hashlib.sha256(data).hexdigest())
    manifest = dataclasses.replace(read_manifest(bundle), client=half)
    with pytest.raises(pcmm.FormatError, match=r"'4\.bias' holds .* floats of shape \(3,\)"):
        restore_module(make_net(), manifest, data, Link(transport=print))


def test_settings_that_change_no_result_may_differ(bundle, private, make_net, images):
    skeleton = make_net()
    skeleton[1], skeleton[2] = nn.BatchNorm2d(4, momentum=0.5), nn.ReLU(inplace=True)
    assert torch.equal(pcmm.load(bundle, model=skeleton)(images), private(images))


def test_a_simulation_compiles_no_plan(bundle, private, make_net, images, monkeypatch):
    expected = private(images)
    monkeypatch.setattr(DenseMatrix, "_compile", None)
    loaded = pcmm.load(bundle, model=make_net(), simulate=True)
    assert torch.equal(loaded(images), expected)
    assert not any(k.matrix.is_compiled for k in client_layers(loaded)[0].link.kernels.values())


def test_loading_compiles_nothing_again(bundle, private, make_net, images, monkeypatch):
    """Only a convolution's image and set-up, which ordinary ciphertexts lack, need other plans."""
    expected = private(images)
    monkeypatch.setattr(DenseMatrix, "_compile", None)
    assert torch.equal(pcmm.load(bundle, model=make_net(), compact=False)(images), expected)


def test_simulated_and_loaded_models_export_the_same_bundle(make_net, tmp_path):
    net = make_net()
    pcmm.export(pcmm.convert(net), tmp_path / "a")
    pcmm.export(pcmm.convert(net, simulate=True), tmp_path / "b")
    pcmm.export(pcmm.load(tmp_path / "a", model=make_net()), tmp_path / "c")
    assert len({read_manifest(tmp_path / name).digest for name in "abc"}) == 1


def test_each_party_needs_its_own_half_only(bundle, private, make_net, images):
    (bundle / "client.safetensors").rename(bundle.parent / "aside")
    evaluator = pcmm.Evaluator(bundle)
    (bundle.parent / "aside").rename(bundle / "client.safetensors")
    (bundle / "server.safetensors").unlink()

    def over_the_wire(name, enc):
        reply = evaluator(name, pcmm.EncryptedTensor.from_bytes(enc.to_bytes()))
        return pcmm.EncryptedTensor.from_bytes(reply.to_bytes())

    client = pcmm.load(bundle, model=make_net(), evaluator=over_the_wire)
    assert torch.equal(client(images), private(images))
    with pytest.raises(pcmm.UnsupportedError, match="only the evaluator has"):
        pcmm.export(client, bundle.parent / "again")
    with pytest.raises(pcmm.FormatError, match=r"no server\.safetensors.*evaluator="):
        pcmm.load(bundle, model=make_net())


def test_a_paillier_key_runs_the_same_bundle(bundle, private, make_net, images):
    loaded = pcmm.load(bundle, model=make_net(), key=paillier.SecretKey.generate(bits=2048))
    assert read_manifest(bundle).schemes == ("ec-elgamal-p256", "ec-elgamal-gls254", "paillier")
    assert torch.equal(loaded(images[:1]), private(images[:1]))


def test_a_bundle_too_wide_for_the_curve_serves_paillier_alone(tmp_path):
    key, x = paillier.SecretKey.generate(bits=2048), torch.randn(4)
    private = pcmm.convert(nn.Linear(4, 2), weight_bits=16, activation_bits=32, key=key)
    pcmm.export(private, tmp_path / "b")
    assert torch.equal(pcmm.load(tmp_path / "b", model=nn.Linear(4, 2), key=key)(x), private(x))
    with pytest.raises(pcmm.UnsupportedError, match="serves paillier, not ec-elgamal-p256"):
        pcmm.load(tmp_path / "b", model=nn.Linear(4, 2))


def test_no_file_holds_the_secret_key(make_net, tmp_path):
    key = pcmm.SecretKey.generate()
    pcmm.export(pcmm.convert(make_net(), key=key), tmp_path / "b")
    data = b"".join(path.read_bytes() for path in (tmp_path / "b").iterdir())
    scalar = bytes(key._scalar)
    assert not any(form in data for form in (scalar, scalar[::-1], scalar.hex().encode()))


def test_a_model_loaded_under_inference_mode_works_outside_it(bundle, private, make_net, images):
    with torch.inference_mode():
        loaded = pcmm.load(bundle, model=make_net())
    assert torch.equal(copy.deepcopy(loaded)(images), private(images))


class Stateful(nn.Linear):
    def get_extra_state(self):
        return {"mode": "fast"}


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: nn.Linear(2, 2), {}, ValueError, "no encrypted layer.*convert"),
        (lambda: pcmm.convert(nn.Linear(2, 2)), {"weight_bits": 4}, ValueError, "to convert"),
        (lambda: pcmm.convert(Stateful(2, 2)), {}, pcmm.UnsupportedError, "not a tensor"),
        (
            lambda: nn.Sequential(*(pcmm.convert(nn.Linear(2, 2)) for _ in "ab")),
            {},
            ValueError,
            "two layers named 'model'",
        ),
        (dict, {}, TypeError, "not a dict"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, make, options, error, message):
    with pytest.raises(error, match=message):
        pcmm.export(make(), tmp_path / "b", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": None}, ValueError, "Pass model="),
        ({"model": {}}, TypeError, "nn.Module"),
        ({"simulate": True, "evaluator": print}, ValueError, "weights at hand"),
        ({"evaluator": "net.pcmm"}, TypeError, "takes a function"),
        ({"token": "secret"}, ValueError, "for a server"),
        ({"key": "key.pem"}, TypeError, "SecretKey.load"),
    ],
)
def test_options_that_do_not_fit_are_refused(bundle, make_net, options, error, message):
    with pytest.raises(error, match=message):
        pcmm.load(bundle, **{"model": make_net()} | options)
