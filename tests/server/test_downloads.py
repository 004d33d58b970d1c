"""`load(url, model=m)` fetches only the tensors that `m` lacks."""

import copy
import re

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from tests.server.parties import in_thread
from tests.server.relay import relay_to

TOKENS = torch.tensor([[3, 1, 4]])
TABLE_BYTES = 4000 * 16 * 4


def network(eps=1e-5, classes=3):
    torch.manual_seed(0)
    backbone = nn.Embedding(4000, 16), nn.LayerNorm(16, eps), nn.Linear(16, 16), nn.Tanh()
    return nn.Sequential(*backbone, nn.Linear(16, classes))


@pytest.fixture(scope="module")
def private():
    model = network()
    for parameter in (model[1].weight, *model[4].parameters()):
        parameter.data.normal_()
    return pcmm.convert(model, only="4", simulate=True)


@pytest.fixture(scope="module")
def served(private, tmp_path_factory):
    bundle = tmp_path_factory.mktemp("served") / "head.pcmm"
    pcmm.export(private, bundle)
    with in_thread(bundle) as address:
        address.half = read_manifest(bundle).client
        yield address


@pytest.fixture
def relay(served):
    with relay_to(served) as relay:
        yield relay


def fetched(relay):
    """The sizes of the parts of the client half that were sent since the last call."""
    sizes = [len(each.reply) for each in relay.exchanges if each.path.endswith("/client")]
    relay.exchanges.clear()
    return sizes


def test_tensors_at_hand_are_not_fetched_and_changed_ones_are(served, relay, private):
    skeleton = network()
    loaded = pcmm.load(relay.url, model=skeleton, cache=False)
    assert sum(fetched(relay)) == served.half.size - TABLE_BYTES - 4 * (16 + 16 * 16 + 16)
    assert torch.equal(loaded(TOKENS), private(TOKENS))
    assert loaded[0].weight.data_ptr() != skeleton[0].weight.data_ptr()
    skeleton[0].weight.data[-1, -1] += 1e-3
    assert torch.equal(pcmm.load(relay.url, model=skeleton)[0].weight, private[0].weight)
    assert sum(fetched(relay)) > TABLE_BYTES


def test_a_skeleton_on_the_meta_device_fetches_each_byte_once(served, relay, private):
    loaded = pcmm.load(relay.url, model=network().to("meta"), cache=False)
    assert fetched(relay) == [served.half.header.size, served.half.size - served.half.header.size]
    assert torch.equal(loaded(TOKENS), private(TOKENS))


def test_a_backbone_in_another_precision_serves_too(relay, private):
    loaded = pcmm.load(relay.url, model=network().double(), cache=False)
    assert sum(fetched(relay)) < TABLE_BYTES / 10
    assert torch.equal(loaded(TOKENS), private(TOKENS))


def test_a_second_load_fetches_nothing_whatever_its_skeleton(relay, private, tmp_path):
    pcmm.load(relay.url, model=network(), cache=tmp_path)
    assert fetched(relay)
    loaded = pcmm.load(relay.url, model=network().to("meta"), cache=tmp_path)
    assert not fetched(relay)
    assert torch.equal(loaded(TOKENS), private(TOKENS))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: network(eps=0.1), "eps=0.1"),
        (lambda: network(classes=4), r"'4.weight' has shape \(4, 16\)"),
        (lambda: nn.Sequential(network()), "'0' is a Sequential"),
    ],
)
def test_another_skeleton_is_refused_before_any_tensor_is_fetched(served, relay, make, message):
    with pytest.raises(ValueError, match=message):
        pcmm.load(relay.url, model=make().to("meta"), cache=False)
    assert fetched(relay) == [served.half.header.size]


def test_an_altered_header_learns_nothing_of_the_skeleton(served, relay):
    def other_hash(path, body):
        if path.endswith("/client"):
            return {"body": re.sub(rb"[0-9a-f]{64}", b"0" * 64, body, count=1)}
        return None

    relay.tamper = other_hash
    with pytest.raises(pcmm.ServerError, match="header does not match"):
        pcmm.load(relay.url, model=network(), cache=False)
    assert fetched(relay) == [served.half.header.size]


def test_an_altered_tensor_is_refused(served, relay):
    def flipped(path, body):
        is_tensor = path.endswith("/client") and len(body) != served.half.header.size
        return {"body": bytes([body[0] ^ 1]) + body[1:]} if is_tensor else None

    relay.tamper = flipped
    with pytest.raises(pcmm.ServerError, match="client half does not match"):
        pcmm.load(relay.url, model=network(), cache=False)


def test_a_proxy_that_drops_ranges_costs_one_whole_download(served, relay, private):
    def without_range(method, path, headers, **options):
        kept = {name: value for name, value in headers.items() if name != "range"}
        return served.request(method, path, headers=kept, **options)

    relay.target = copy.copy(served)
    relay.target.request = without_range
    loaded = pcmm.load(relay.url, model=network(), cache=False)
    assert fetched(relay) == [served.half.size]
    assert torch.equal(loaded(TOKENS), private(TOKENS))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", ["head", "adapter"])
def test_a_part_of_distilbert_costs_kilobytes(part, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def classifier():
        name = "distilbert/distilbert-base-uncased"
        try:
            model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
        except OSError as error:
            pytest.skip(f"the model cannot be downloaded: {error}")
        targets = {"target_modules": ["q_lin", "v_lin"], "init_lora_weights": False}
        config = peft.LoraConfig(task_type="SEQ_CLS", r=8, **targets)
        return model if part == "head" else peft.get_peft_model(model, config)

    only = ["*classifier"] if part == "head" else ["*classifier", "*.lora_*"]
    private = pcmm.convert(classifier(), only=only, simulate=True)
    pcmm.export(private, tmp_path / "b")
    with in_thread(tmp_path / "b") as address, relay_to(address) as relay:
        for load, device in (("first", "cpu"), ("second", "meta")):
            relay.exchanges.clear()
            loaded = pcmm.load(relay.url, model=classifier().to(device), cache=tmp_path / "cache")
            size = sum(len(exchange.reply) for exchange in relay.exchanges)
            print(f"{part}, {load} load: {size:,} bytes in {len(relay.exchanges)} requests")
            assert size < 200_000
        assert torch.equal(loaded(TOKENS).logits, private(TOKENS).logits)
