"""A skeleton that would compute something else is refused or set right, and an honest one loads."""

import dataclasses
import functools
import logging
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._io.record import Record
from pcmm_torch._torch.architecture import architecture, conform

BITS = {"weight_bits": 14, "activation_bits": 14}


@pytest.fixture
def reloaded(tmp_path):
    def run(model, skeleton, **options):
        private = pcmm.convert(model, simulate=True, **BITS, **options)
        pcmm.export(private, tmp_path / "b", overwrite=True)
        return pcmm.load(tmp_path / "b", model=skeleton, simulate=True)

    return run


def on_meta(make, *args, **kwargs):
    with torch.device("meta"):
        return make(*args, **kwargs)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=0.01, atol=0.005)


class Net(nn.Module):
    """`use` is given the module and the first layer's result."""

    scale = 1

    def __init__(self, use, **attributes):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(8, 8), nn.Linear(8, 2), use
        vars(self).update(attributes)

    def forward(self, x):
        return self.second(self.use(self, self.first(x)))


@dataclasses.dataclass
class Config:
    eps: float
    learning_rate: float = 0.1


class Leaky:
    def __init__(self, slope):
        self.slope, self.calls = slope, 0

    def __call__(self, x):
        self.calls += 1
        return F.leaky_relu(x, self.slope)


def scaled_by(factor):
    return lambda x: x * factor


def activated(net, x):
    return net.value(x)


def normed(net, x):
    return F.layer_norm(x, [8], eps=net.value.eps)


DIFFERENT = {
    "heads": (lambda net, x: x.view(-1, net.value, 8 // net.value).softmax(2).flatten(1), 2, 4),
    "switch": (lambda net, x: x.relu() if net.value else x, True, False),
    "none": (lambda net, x: x if net.value is None else net.value(x), None, torch.relu),
    "name": (lambda net, x: getattr(F, net.value)(x), "relu", "gelu"),
    "function": (activated, torch.relu, torch.tanh),
    "lambda": (activated, lambda x: x.relu(), lambda x: x.tanh()),
    "lambda's number": (activated, lambda x: x * 2, lambda x: x * 3),
    "closure": (activated, scaled_by(2), scaled_by(3)),
    "partial": (activated, *(functools.partial(F.elu, alpha=alpha) for alpha in (1, 2))),
    "callable": (activated, Leaky(0.1), Leaky(0.2)),
    "dataclass": (normed, Config(1e-5), Config(0.1)),
    "namespace": (normed, types.SimpleNamespace(eps=1e-5), types.SimpleNamespace(eps=0.1)),
    "key": (lambda net, x: x * net.value["gain"], {"gain": 2, "seed": 0}, {"gain": 3, "seed": 0}),
    "table": (lambda net, x: x * sum(net.value.values()), {"a": 2}, {"a": 2, "b": 1}),
    "look-up": (
        lambda net, x: x * sum(net.value[key] for key in net.value) * net.value["gain"],
        {"gain": 2, "boost": 1},
        {"gain": 2, "boost": 2},
    ),
    "list": (lambda net, x: x * sum(net.value), [2, 2], [2, 2, 2]),
    "long list": (lambda net, x: x * sum(net.value), [1] * 999 + [2], [1] * 999 + [3]),
    "functions": (lambda net, x: net.value[0](x), [torch.relu], [torch.tanh]),
    "array": (lambda net, x: x[:, net.value], np.arange(8), np.arange(8)[::-1]),
}


@pytest.mark.parametrize(("use", "exported", "other"), DIFFERENT.values(), ids=DIFFERENT)
def test_another_setting_is_refused_by_name_and_the_same_one_loads(reloaded, use, exported, other):
    model, x = Net(use, value=exported), torch.randn(3, 8)
    expected = model(x)
    assert_close(reloaded(model, on_meta(Net, use, value=exported))(x), expected)
    with pytest.raises(ValueError, match=r"the model has value\S*=.*, where the bundle has"):
        reloaded(model, on_meta(Net, use, value=other))


def test_a_default_of_the_class_counts_as_a_setting(reloaded):
    def use(net, x):
        return x * net.scale

    with pytest.raises(ValueError, match="has scale=2, where the bundle has 1"):
        reloaded(Net(use), Net(use, scale=2))


def logged(net, x):
    net.value.debug("%s", net.value.name)
    return x


def noisy(net, x):
    if net.training:
        x = x + net.value * torch.randn_like(x)
    return x


SAME = {
    "unread": (lambda net, x: x, "/home/owner/run7", "run"),
    "spelling": (lambda net, x: x * net.value, 2, np.float32(2)),
    "other fields": (normed, Config(0.1, learning_rate=3), types.SimpleNamespace(eps=0.1)),
    "other keys": (lambda net, x: x * net.value["gain"], {"gain": 2, "seed": 7}, {"gain": 2}),
    "dropout": (lambda net, x: F.dropout(x, net.value, net.training), 0.5, 0.1),
    "noise": (noisy, 0.5, 0),
    "logger": (logged, logging.getLogger("owner"), logging.getLogger("client")),
}


@pytest.mark.parametrize(("use", "exported", "other"), SAME.values(), ids=SAME)
def test_what_changes_no_result_may_differ(reloaded, use, exported, other):
    model, x = Net(use, value=exported).eval(), torch.randn(3, 8)
    assert_close(reloaded(model, on_meta(Net, use, value=other))(x), model(x))


def test_what_the_forward_pass_does_not_read_stays_with_the_owner(tmp_path):
    def use(net, x):
        net.history.append("a sample of the owner's")
        return x * net.options["gain"]

    model = Net(use, history=[], options={"gain": 2, "key": "owner's key"}, path="owner's path")
    model(torch.randn(8))
    pcmm.export(pcmm.convert(model), tmp_path / "b")
    assert b"owner" not in (tmp_path / "b" / "client.safetensors").read_bytes()


def counted(net, x):
    net.calls += 1
    net.sizes[len(x)] = net.sizes.get(len(x), 0) + 1
    return x


def warming_up(net, x):
    net.calls = min(net.calls + 1, 3)
    return x * net.calls


def cached(net, x):
    if len(x) > net.calls:
        net.calls, net.table = len(x), torch.arange(len(x))[:, None]
    return x + net.table[: len(x)]


def cached_in_a_tuple(net, x):
    if len(x) != net.calls:
        net.calls, net.pair = len(x), (torch.ones(len(x), 1), torch.zeros(len(x), 1))
    return x * net.pair[0] + net.pair[1]


def centred_at_the_first_call(net, x):
    if not hasattr(net, "mean"):
        net.mean = x.mean().item()
    return x - net.mean


@pytest.mark.parametrize(
    "use", [counted, warming_up, cached, cached_in_a_tuple, centred_at_the_first_call]
)
def test_a_model_that_has_run_loads_on_one_that_has_not(reloaded, use):
    model, x = Net(use, calls=0, sizes={}), torch.randn(3, 8)
    with torch.no_grad():
        for _ in range(4):
            model(x + 5)
    assert_close(reloaded(model, on_meta(Net, use, calls=0, sizes={}))(x), model(x))


def test_a_bundle_sets_only_what_the_skeletons_own_code_changes():
    model = Net(warming_up, calls=0, address="here")
    records = architecture(model)
    records[0]["state"] = {"calls": "2", "address": "'elsewhere'", "forward": "None", "new": "1"}
    conform(model, [Record(record, "a bundle") for record in records])
    assert (model.calls, model.address) == (2, "here")
    assert not {"forward", "new"} & vars(model).keys()
    records[0]["state"] = {"calls": "print(1)"}
    with pytest.raises(pcmm.FormatError, match="no plain value"):
        conform(model, [Record(record, "a bundle") for record in records])


class Renamed(nn.Module):
    """It has its layer's weight under the name that `nn.RNNCell` has for it, as in Opacus."""

    def __init__(self, hold):
        super().__init__()
        self.gates = nn.Linear(8, 4)
        hold(self, "weight_ih", self.gates.weight)

    def forward(self, x):
        return self.gates(x)


HOLDERS = {
    "parameter": setattr,
    "buffer": lambda module, name, weight: module.register_buffer(name, weight.detach()),
    "attribute": lambda module, name, weight: setattr(module, name, weight.data),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_second_name_that_nothing_reads_is_sealed_too(hold, tmp_path):
    model, x = Renamed(hold), torch.randn(3, 8)
    private = pcmm.convert(model, simulate=True, **BITS)
    assert_close(private.state_dict(), model.state_dict())
    private.load_state_dict(private.state_dict())
    report = pcmm.export(private, tmp_path / "b")
    assert ([layer.name for layer in report.layers], report.exposed) == (["gates"], {})
    assert all(t.dim() < 2 for t in load_file(tmp_path / "b" / "client.safetensors").values())
    for skeleton in (Renamed(hold), on_meta(Renamed, hold)):
        loaded = pcmm.load(tmp_path / "b", model=skeleton, simulate=True)
        assert torch.equal(loaded(x), private(x))
        with pytest.raises(pcmm.UnsupportedError, match="layer 'gates' is encrypted"):
            loaded.weight_ih.sum()


@pytest.mark.parametrize("read", [lambda m: m.weight_ih, lambda m: getattr(m, "hi_thgiew"[::-1])])
def test_a_second_name_that_is_read_keeps_its_values(read, reloaded):
    class Reads(Renamed):
        def forward(self, x):
            return self.gates(x) + read(self).sum(1)

    model, x = Reads(setattr), torch.randn(3, 8)
    assert_close(reloaded(model, on_meta(Reads, setattr), only="gates")(x), model(x))


@pytest.mark.filterwarnings("ignore")
class TestPublicLibraries:
    @staticmethod
    def adapted(*, second=False, **options):
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["0"], r=2, init_lora_weights=False, **options)
        model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 4)), config)
        if second:
            model.add_adapter("second", config)
        return model.eval()

    @pytest.mark.parametrize("options", [{}, {"use_dora": True}])
    @pytest.mark.parametrize("merged", ["model", "skeleton"])
    def test_an_adapter_is_applied_once_whichever_side_has_merged_it(
        self, reloaded, merged, options
    ):
        models = {side: self.adapted(**options) for side in ("model", "skeleton")}
        x = torch.randn(8)
        models[merged].merge_adapter()
        assert_close(reloaded(*models.values(), only="*.1")(x), models["model"](x))

    def test_another_lora_alpha_is_refused(self, reloaded):
        with pytest.raises(ValueError, match=r"has scaling\S*=.*1.*, where the bundle has .*8"):
            reloaded(self.adapted(lora_alpha=16), self.adapted(lora_alpha=2))

    def test_another_active_adapter_is_refused(self, reloaded):
        model, skeleton, x = self.adapted(second=True), self.adapted(second=True), torch.randn(8)
        model.set_adapter("second")
        with pytest.raises(ValueError, match=r"active_adapter='default', where .* 'second'"):
            reloaded(model, skeleton)
        skeleton.set_adapter("second")
        assert_close(reloaded(model, skeleton)(x), model(x))

    def test_an_adapter_loaded_for_inference_fits_one_made_for_training(self, reloaded):
        model, x = self.adapted(lora_dropout=0.2, inference_mode=True), torch.randn(8)
        assert_close(reloaded(model, on_meta(self.adapted, lora_dropout=0.1))(x), model(x))

    def test_dora_is_refused_at_once_unless_its_base_layers_stay_plain(self, reloaded):
        model, x = self.adapted(use_dora=True), torch.randn(3, 8)
        with pytest.raises(pcmm.UnsupportedError, match=r"0\.base_layer.*exclude="):
            pcmm.convert(model)
        loaded = reloaded(model, self.adapted(use_dora=True), exclude="*.base_layer")
        assert_close(loaded(x), model(x))

    @staticmethod
    def gpt2(**options):
        transformers = pytest.importorskip("transformers")
        sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 2}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes | options)).eval()

    @pytest.mark.parametrize(
        "option",
        [
            {"n_head": 4},
            {"layer_norm_epsilon": 0.1},
            {"activation_function": "relu"},
            {"scale_attn_weights": False},
        ],
    )
    def test_a_transformer_of_another_configuration_is_refused(self, reloaded, option):
        with pytest.raises(ValueError, match="not the architecture"):
            reloaded(self.gpt2(), on_meta(self.gpt2, **option))

    def test_a_transformer_as_training_left_it_loads_on_a_fresh_one(self, reloaded, tmp_path):
        self.gpt2(attn_pdrop=0.3, use_cache=False, pad_token_id=0).save_pretrained(tmp_path / "m")
        skeleton, tokens = on_meta(self.gpt2), torch.tensor([[3, 4, 5]])
        model = type(skeleton).from_pretrained(tmp_path / "m", attn_implementation="eager")
        model.gradient_checkpointing_enable()
        model.train()(tokens, labels=tokens).loss.backward()
        assert_close(reloaded(model, skeleton)(tokens).logits, model.eval()(tokens).logits)

    def test_opacus_lstm_leaves_the_client_no_weight(self, reloaded, tmp_path):
        make = functools.partial(pytest.importorskip("opacus.layers").DPLSTM, 4, 3, num_layers=2)
        model, x = make(), torch.randn(5, 2, 4)
        loaded = reloaded(model, on_meta(make))
        assert_close(loaded(x), model(x))
        assert all(t.dim() < 2 for t in load_file(tmp_path / "b" / "client.safetensors").values())
        assert_close(loaded.state_dict(), model.state_dict())


class LazilyHooked(nn.Module):
    """As `transformers` collects hidden states."""

    def __init__(self):
        super().__init__()
        self.layer, self.hooks_installed = nn.Linear(8, 2), False

    def forward(self, x):
        if not self.hooks_installed:
            self.layer.register_forward_hook(lambda _, __, y: -y)
            self.hooks_installed = True
        return self.layer(x)


def test_a_skeleton_installs_the_hooks_that_the_model_got_at_its_first_call(reloaded):
    model, x = LazilyHooked(), torch.randn(3, 8)
    expected = model(x)
    assert_close(reloaded(model, LazilyHooked())(x), expected)
