"""`convert` on models as people have them, and its options."""

import copy
import dataclasses
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import pcmm_torch as pcmm
from pcmm_torch._client.links import Link
from pcmm_torch._torch.sites import find_sites
from pcmm_torch._torch.surgery import client_layers, install, plain_tensors, prepare


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(inplace=True))
        self.blocks = nn.ModuleList([nn.ModuleDict({"fc": nn.Linear(8, 8)}) for _ in range(2)])
        self.drop = nn.Dropout()
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.features(x).flatten(1)
        for block in self.blocks:
            x = block["fc"](x).relu_()
        return self.head(self.drop(x))


LAYERS = ["features.0", "blocks.0.fc", "blocks.1.fc", "head"]


def images():
    return torch.randn(2, 1, 4, 4)


def names(private):
    return [layer.name for layer in pcmm.summary(private).layers]


def test_nested_containers_are_converted(check):
    assert check(Net(), images()) == LAYERS


def test_the_original_is_left_alone_and_the_copy_is_in_eval_mode():
    model = Net()
    before = copy.deepcopy(model.state_dict())
    private = pcmm.convert(model)
    result = private(x := images())
    assert type(private) is Net
    assert all(module.training for module in model.modules())
    assert not any(module.training for module in private.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(private(x), result)


def test_a_bare_layer_is_a_model(check):
    assert check(nn.Linear(3, 2, bias=False), torch.randn(3)) == ["model"]


def test_a_layer_used_twice_is_one_layer_under_either_name(check):
    layer = nn.Linear(3, 3)
    model = nn.Sequential(layer, nn.Tanh(), layer)
    assert check(model, torch.randn(2, 3), only=["2"]) == ["0", "0"]


def test_an_embedding_keeps_the_weight_that_it_shared_with_the_head(check):
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    assert check(model, torch.tensor([1, 5]), only="1") == ["1"]
    assert pcmm.summary(pcmm.convert(model, only="1")).plain == ["0"]


def test_tied_layers_share_a_kernel_and_keep_their_own_biases(check):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    assert check(model, torch.randn(3)) == ["0", "1"]
    assert check(model, torch.randn(3), only=["1"]) == ["1"]
    kernels = client_layers(pcmm.convert(model))[0].link.kernels
    assert kernels["0"] is kernels["1"]


def test_a_subclass_keeps_its_own_forward(check):
    class LowRankAdapted(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.down = nn.Linear(4, 1, bias=False)
            self.up = nn.Parameter(torch.randn(1, 4))

        def forward(self, x, gate):
            return gate * super().forward(x.tanh()) + self.down(x) @ self.up

    assert check(LowRankAdapted(), torch.randn(2, 4), gate=3) == ["model", "down", "up"]
    assert pcmm.summary(pcmm.convert(LowRankAdapted())).plain == []


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


def prune_weight_and_bias(layer):
    prune.l1_unstructured(layer, "weight", 0.3)
    prune.random_unstructured(layer, "weight", 0.3)
    prune.l1_unstructured(layer, "bias", 0.5)


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "derive",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()),
        prune_weight_and_bias,
    ],
)
def test_derived_weights_are_encrypted_at_their_present_value(derive, check):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(2, 4)
    for layer in model:
        derive(layer)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()  # leaves any cached weight stale
    keys = list(model.state_dict())
    assert check(model, x, only=["0"]) == ["0"]
    assert list(model.state_dict()) == keys
    assert pcmm.summary(pcmm.convert(model, only=["0"])).plain == ["1"]
    private = pickle.loads(pickle.dumps(pcmm.convert(model)))
    assert sorted(private.state_dict()) == ["0.bias", "0.weight", "1.bias", "1.weight"]
    private.load_state_dict(private.state_dict())


def test_hooks_go_on_working(check):
    model, seen = nn.Sequential(nn.Linear(3, 3)), []
    model[0].register_forward_pre_hook(lambda module, args: args[0] * 2)
    model[0].register_forward_hook(lambda module, args, y: seen.append(module) or y + 1)
    check(model, torch.randn(3))
    assert len(set(seen)) == 3


def test_a_closure_over_the_model_does_not_reach_the_original(check):
    class Closes(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.d = (nn.Linear(3, 3) for _ in range(4))
            self.c.register_forward_hook(lambda module, args, y: self.d(y))
            self.first = lambda x: self.a(x)
            self.second = lambda x, layer=self.b: layer(x)
            inner = self.c.forward
            self.c.forward = lambda x: inner(x) * 2

        def forward(self, x):
            return self.c(self.second(self.first(x)))

    assert check(Closes(), torch.randn(3)) == ["a", "b", "c", "d"]


def test_hugging_faces_transposed_linear_layer(check):
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(5, 3)
    layer.weight.data.normal_(), layer.bias.data.normal_()
    assert check(layer, torch.randn(2, 4, 3)) == ["model"]
    assert pcmm.convert(layer).weight.shape == (3, 5)


PROJECTIONS = ["q_proj", "k_proj", "v_proj", "out_proj"]
PADDING = torch.tensor([[False, False, True], [False, False, False]])


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("sources", ["xxx", "xyy", "xyz"])
@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"add_bias_kv": True, "add_zero_attn": True}]
)
def test_attention_encrypts_its_four_projections(options, sources, need_weights, check):
    attention = nn.MultiheadAttention(4, 2, batch_first=True, dropout=0.5, **options)
    for parameter in attention.parameters():
        parameter.data.normal_(std=0.5)
    tensors = {name: torch.randn(2, 3, 4) for name in "xyz"}
    inputs = [tensors[name] for name in sources]
    asked = check(attention, *inputs, key_padding_mask=PADDING, need_weights=need_weights)
    assert asked == PROJECTIONS


def test_attention_to_keys_and_values_of_other_sizes(check):
    attention = nn.MultiheadAttention(4, 2, kdim=3, vdim=5)
    assert check(attention, torch.randn(2, 4), torch.randn(6, 3), torch.randn(6, 5)) == PROJECTIONS


@pytest.mark.parametrize(
    ("only", "rounds"), [(None, 12), (["layers.1.linear2"], 1), (["*.out_proj"], 2)]
)
def test_an_encoder_does_not_take_its_fused_path(only, rounds, check):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    asked = check(encoder, torch.randn(2, 3, 4), src_key_padding_mask=PADDING, only=only)
    assert len(set(asked)) == len(asked) == rounds


def test_a_whole_transformer(check):
    model, mask = nn.Transformer(4, 2, 1, 1, 8, batch_first=True), torch.ones(2, 2).triu(1).bool()
    inputs = torch.randn(2, 3, 4), torch.randn(2, 2, 4)
    masks = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING, "tgt_mask": mask}
    assert len(set(check(model, *inputs, **masks))) == 16


@pytest.mark.parametrize("converting", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("running", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_every_autograd_mode_gives_the_same(converting, running):
    model, x = Net(), images()
    with converting():
        private = pcmm.convert(model)
    with running():
        assert torch.equal(private(x), pcmm.convert(model, simulate=True)(x))


@pytest.mark.parametrize("bias", [False, True])
def test_backward_is_refused(bias):
    loss = pcmm.convert(nn.Sequential(nn.Linear(3, 2, bias=bias)))(torch.randn(3)).sum()
    with pytest.raises(pcmm.UnsupportedError, match=r"layer '0'.*inference only"):
        loss.backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*is not a leaf Tensor")
@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torch_compile_keeps_the_layers_encrypted(grad, requests_of):
    model = nn.Sequential(Net(), nn.TransformerEncoderLayer(3, 1, 4))
    private, x = pcmm.convert(torch.compile(model, backend="eager")), images()
    expected = private(x)
    log = requests_of(private)
    torch.compiler.reset()
    with torch.set_grad_enabled(grad):
        torch.testing.assert_close(torch.compile(private, backend="aot_eager")(x), expected)
    assert len(log) == 10


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        (["head"], ["head"]),
        ("head", ["head"]),
        (["blocks"], LAYERS[1:3]),
        (("*.fc", "features.?"), LAYERS[:3]),
        (lambda name, module: isinstance(module, nn.Conv2d) or name == "head", LAYERS[::3]),
    ],
)
def test_only_chooses_layers(only, expected):
    report = pcmm.summary(pcmm.convert(Net(), only=only))
    assert [layer.name for layer in report.layers] == expected
    assert set(report.plain) == {*LAYERS, "features.1"} - set(expected)


@pytest.mark.parametrize("order", [1, -1])
def test_the_most_specific_pattern_sets_the_bits(order):
    bits = dict([("*", 4), ("blocks", 5), ("blocks.1.fc", 6)][::order])
    private = pcmm.convert(Net(), weight_bits=bits, activation_bits={"head": 9})
    chosen = [(layer.weight_bits, layer.activation_bits) for layer in pcmm.summary(private).layers]
    assert chosen == [(4, 12), (5, 12), (6, 12), (4, 9)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"only": ["head", "heed"]}, ValueError, "'heed'.*such as 'head'"),
        ({"only": ["drop"]}, ValueError, "'drop', which matches no"),
        ({"only": []}, ValueError, "chooses none"),
        ({"only": lambda name, module: False}, ValueError, "chooses none"),
        ({"only": nn.Linear}, TypeError, "only= takes"),
        ({"only": [nn.Linear]}, TypeError, "only= takes"),
        ({"weight_bits": 25}, ValueError, "weight_bits.*25"),
        ({"weight_bits": {"tail": 4}}, ValueError, "'tail'"),
        ({"activation_bits": {"head": 1}}, ValueError, r"activation_bits\['head'\]"),
        ({"activation_bits": 8.0}, TypeError, "activation_bits"),
        ({"method": "fast", "simulate": True}, ValueError, "method.*'fast'"),
        ({"key": "key.pem"}, TypeError, "SecretKey.load"),
        ({"key": pcmm.SecretKey.generate().public_key}, TypeError, "public key"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        pcmm.convert(Net(), **options)


def test_the_input_projections_of_attention_are_chosen_together():
    with pytest.raises(ValueError, match="all or none"):
        pcmm.convert(nn.MultiheadAttention(4, 2), only=["q_proj"])


def with_attribute(name, value):
    layer = nn.Linear(2, 2)
    setattr(layer, name, value)
    return layer


class KeepsACopy(nn.Linear):
    def __init__(self):
        super().__init__(2, 3)
        self.register_buffer("cache", self.weight.detach().T.clone())

    def forward(self, x):
        return x @ self.cache


class Computed(nn.Linear):
    def __init__(self):
        nn.Module.__init__(self)

    weight = property(lambda self: torch.eye(2))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Sequential(nn.ReLU(), nn.LayerNorm(2)), ValueError, "nothing to.*'1.weight'"),
        (nn.ReLU, ValueError, "nothing to convert: this ReLU has no weights"),
        (lambda: nn.Linear(2, 2).state_dict(), TypeError, "OrderedDict"),
        (lambda: pcmm.convert(nn.Linear(2, 2)), ValueError, "converted already"),
        (lambda: nn.LazyLinear(2), ValueError, "lazy"),
        (lambda: nn.Linear(2, 2, device="meta"), ValueError, "'model' is on the meta device"),
        (lambda: nn.Linear(2, 2, dtype=torch.complex64), pcmm.UnsupportedError, "complex64.*only="),
        (KeepsACopy, ValueError, "nothing to encrypt.*another purpose"),
        (Computed, pcmm.UnsupportedError, "computed anew.*only="),
        (lambda: with_attribute("lock", threading.Lock()), pcmm.UnsupportedError, "be copied"),
        (
            lambda: with_attribute("weight", nn.Parameter(torch.full((2, 2), torch.nan))),
            pcmm.RangeError,
            "layer 'model'.*nan",
        ),
    ],
)
def test_what_cannot_be_converted_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        pcmm.convert(make())


def test_a_layer_that_would_run_on_its_own_copy_is_refused_even_by_name():
    with pytest.raises(pcmm.UnsupportedError, match="copy in `cache`"):
        pcmm.convert(KeepsACopy(), only="model")


def with_weightless_layers(skeleton, private):
    layers = client_layers(private)
    link = Link(transport=layers[0].link.transport)
    sites = [site for site in find_sites(skeleton) if site.name in names(private)]
    model = prepare(skeleton, sites)
    install(model, sites, [dataclasses.replace(layer, link=link) for layer in layers], dtypes={})
    return model


def test_weightless_layers_go_into_a_skeleton_on_the_meta_device():
    private, x = pcmm.convert(Net(), only=["features", "head"]), images()
    with torch.device("meta"):
        skeleton = Net()
    client = with_weightless_layers(skeleton, private)
    client.load_state_dict(plain_tensors(private), assign=True)
    assert torch.equal(client(x), private(x))
    assert client.state_dict().keys() == plain_tensors(private).keys()
    assert names(client) == ["features.0", "head"]
    with pytest.raises(pcmm.UnsupportedError, match="only the evaluator has the weights"):
        pcmm.summary(client, x)


@pytest.mark.parametrize(
    ("head", "message"), [(nn.Linear(8, 4), "'head' is .*=4"), (nn.Identity(), "no .* 'head'")]
)
def test_a_skeleton_that_differs_is_refused(head, message):
    skeleton = Net()
    skeleton.head = head
    with pytest.raises(ValueError, match=message):
        with_weightless_layers(skeleton, pcmm.convert(Net()))
