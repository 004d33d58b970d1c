"""Code that reads a converted layer's weight, or computes with it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pcmm_torch as pcmm


class Uses(nn.Module):
    def __init__(self, layer, use):
        super().__init__()
        self.fc, self.use = layer, use

    def forward(self, x):
        return self.use(x, self.fc.weight, self.fc.bias)


@pytest.mark.parametrize("layer", [nn.Linear(3, 2), nn.Conv2d(2, 4, 3, 2, 1, groups=2).double()])
def test_a_layer_keeps_its_class_and_attributes(layer):
    layer.note = "mine"
    private = pcmm.convert(layer)
    assert type(private) is type(layer)
    public = {name: value for name, value in vars(layer.eval()).items() if name[0] != "_"}
    assert {name: getattr(private, name) for name in public} == public
    assert torch.equal(private.bias, layer.bias)
    assert isinstance(private.weight, nn.Parameter)
    assert next(private.parameters()) is private.weight
    for ask in (
        lambda w: (w.shape, w.dtype, w.device, w.ndim, w.requires_grad, w.is_cuda, w.grad),
        lambda w: (w.size(0), w.dim(), w.numel(), len(w), w.element_size(), w.type()),
        lambda w: (w.data.shape, w.detach().requires_grad, torch.is_floating_point(w)),
        lambda w: (torch.ones(1).half().to(w).dtype, torch.ones(1).half().type_as(w).dtype),
        lambda w: (w.new_ones(2).tolist(), torch.zeros_like(w).tolist()),
    ):
        assert ask(private.weight) == ask(layer.weight)
    assert "encrypted layer 'model'" in f"{private.weight}"


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w, b: F.linear(x, w, b),
        lambda x, w, b: F.linear(input=x, weight=w.data, bias=b[:1]),
        lambda x, w, b: F.linear(x.double(), w.to(torch.float64).contiguous()),
        lambda x, w, b: x @ w.T + b,
        lambda x, w, b: x.matmul(w.t()),
        lambda x, w, b: torch.mm(x, w.transpose(-1, -2).float()),
        lambda x, w, b: x[None] @ w.permute(1, 0).clone(),
        lambda x, w, b: w @ x.T,
        lambda x, w, b: torch.mv(w[:], x[0]),
        lambda x, w, b: torch.addmm(b, x, w.mT, beta=2, alpha=0.5),
        lambda x, w, b: torch.addmm(b[:, None], w, x.T),
    ],
)
def test_a_product_with_the_weight_runs_encrypted(use, check):
    assert check(Uses(nn.Linear(4, 3), use), torch.randn(2, 4)) == ["fc"]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, w, b: F.linear(x, w * x),
        lambda x, w, b: F.linear(x, w + 1),
        lambda x, w, b: F.linear(x, F.normalize(w)),
        lambda x, w, b: w @ w.T,
        lambda x, w, b: (w * x).relu(),
        lambda x, w, b: torch.einsum("oi,oi->oi", x, w),
        lambda x, w, b: F.embedding(torch.tensor([0]), w),
        lambda x, w, b: x.new_tensor(w),
        lambda x, w, b: x.clone().copy_(w),
        lambda x, w, b: w.data.zero_(),
        lambda x, w, b: w.detach().numpy(),
        lambda x, w, b: w.tolist(),
        lambda x, w, b: w.to(torch.int8),
        lambda x, w, b: setattr(w, "data", x),
    ],
)
def test_any_other_use_names_the_layer_and_the_remedy(use, simulate):
    layer = pcmm.convert(nn.ModuleDict({"fc": nn.Linear(4, 4)}), simulate=simulate).fc
    with pytest.raises(pcmm.UnsupportedError, match=r"layer 'fc'.*exclude="):
        use(torch.randn(4, 4), layer.weight, layer.bias)


def test_a_function_transform_is_refused():
    with pytest.raises(pcmm.UnsupportedError, match=r"layer 'model'.*vmap.*only="):
        torch.vmap(pcmm.convert(nn.Linear(4, 2)))(torch.randn(3, 4))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("conv", "shape"),
    [
        (nn.Conv1d(2, 4, 4, padding="same", dilation=3), (2, 2, 7)),
        (nn.Conv1d(2, 2, 3, padding="valid", groups=2, bias=False), (2, 5)),
        (nn.Conv2d(2, 2, (2, 3), padding="same", padding_mode="reflect"), (1, 2, 4, 4)),
        (nn.Conv2d(1, 2, 3, stride=2, padding=(1, 2), padding_mode="circular"), (1, 4, 5)),
        (nn.Conv3d(1, 2, 2, padding=1, padding_mode="replicate"), (1, 1, 2, 2, 2)),
        (nn.ConvTranspose1d(2, 3, 3, stride=3, padding=1, output_padding=2), (2, 2, 3)),
        (nn.ConvTranspose2d(2, 4, 2, stride=(1, 2), groups=2, dilation=2), (2, 2, 3)),
        (nn.ConvTranspose3d(1, 1, 2, stride=2), (1, 1, 2, 1, 2)),
    ],
)
def test_every_kind_of_convolution_is_converted(conv, shape, check):
    assert check(conv, torch.randn(shape)) == ["model"]


def test_a_transposed_convolution_takes_an_output_size(check):
    conv = nn.ConvTranspose2d(1, 2, 3, stride=3, padding=1, output_padding=1)
    assert check(conv, torch.randn(1, 1, 2, 2), output_size=(4, 6)) == ["model"]


@given(st.booleans(), st.integers(1, 3), st.integers(0, 3), st.integers(0, 3), st.integers(7, 9))
def test_a_subclass_may_choose_its_padding_at_each_call(transposed, stride, own, asked, length):
    kind, op = (nn.ConvTranspose1d, F.conv_transpose1d) if transposed else (nn.Conv1d, F.conv1d)

    def converted(padding):
        torch.manual_seed(1)
        model = Uses(kind(2, 2, 3, stride, padding), lambda x, w, b: op(x, w, b, stride, asked))
        return pcmm.convert(model, simulate=True)

    x = torch.randn(2, 2, length)
    assert torch.equal(converted(own)(x), converted(asked)(x))


def test_a_convolution_may_take_a_stride_that_convert_did_not_see():
    conv, x = nn.Conv1d(2, 2, 2), torch.randn(1, 2, 6)
    got, expected = (F.conv1d(x, each.weight, stride=2) for each in (pcmm.convert(conv), conv))
    torch.testing.assert_close(got, expected, rtol=0, atol=0.02)


def test_a_converted_model_can_be_cast_and_frozen(requests_of):
    model, x = nn.Sequential(nn.Conv2d(2, 2, 2)), torch.randn(1, 2, 3, 3).double()
    private = pcmm.convert(model).cpu().to(memory_format=torch.channels_last).double()
    private.requires_grad_(False).zero_grad()
    log = requests_of(private)
    assert private[0].weight.dtype == torch.float64
    torch.testing.assert_close(private(x), model.double()(x), rtol=0, atol=0.02)
    assert not private(x).requires_grad
    assert len(log) == 2


def test_a_replaced_weight_does_not_run_in_the_clear():
    private = pcmm.convert(nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3)))
    private[1].weight = private[0].weight
    with pytest.raises(pcmm.UnsupportedError, match="layer '1' was replaced"):
        private(torch.tensor([0]))


def test_the_state_dict_holds_the_rounded_weights():
    model = nn.Sequential(nn.MultiheadAttention(4, 2), nn.ConvTranspose1d(4, 6, 2, groups=2))
    state = pcmm.convert(model, weight_bits=3).state_dict()
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0.11)
    assert all(len(row.unique()) <= 7 for row in state["0.in_proj_weight"].view(12, 4))
    assert not torch.equal(state["1.weight"], model[1].weight)
    copy.deepcopy(model).load_state_dict(state)


def test_loading_other_weights_is_refused():
    private = pcmm.convert(nn.Linear(3, 3))
    before = private(x := torch.randn(3))
    with pytest.raises(pcmm.UnsupportedError, match="state_dict"):
        private.load_state_dict(nn.Linear(3, 3).state_dict())
    assert torch.equal(private(x), before)
