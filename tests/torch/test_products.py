"""Products by any name: with a view of a weight, with a bare parameter, and with experts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pcmm_torch as pcmm


class Uses(nn.Module):
    def __init__(self, use, layer=None):
        super().__init__()
        self.fc, self.other, self.use = layer or nn.Linear(4, 6), nn.Linear(4, 6), use

    def forward(self, x):
        return self.use(x, self.fc.weight, self.other.weight)


class Bare(nn.Module):
    def __init__(self, shape, use):
        super().__init__()
        self.w, self.use = nn.Parameter(torch.randn(shape) / 2), use

    def forward(self, x):
        return self.use(x, self.w)


VIEWS = {
    "chunk": lambda x, w, v: F.linear(x, w.chunk(2)[0]).sigmoid() * F.linear(x, w.chunk(2)[1]),
    "rows": lambda x, w, v: F.linear(x, w[1:4], torch.arange(3.0)),
    "columns": lambda x, w, v: F.linear(x[:, :2], w[:, 1::2]),
    "unknown size": lambda x, w, v: x[:, :3] @ w[: x.shape[0], : x.shape[1] - 1].T,
    "picked rows": lambda x, w, v: F.linear(x, w[torch.tensor([5, 0, 5])]),
    "repeated columns": lambda x, w, v: F.linear(x, w[:, [0, 0, 3, 1]]),
    "one row": lambda x, w, v: x @ w[2] + torch.dot(w[3], x[0]),
    "flipped": lambda x, w, v: F.linear(x, w.flip(0, 1).roll(1, 0)),
    "heads": lambda x, w, v: x @ w.view(2, 3, 4).transpose(1, 2),
    "heads on the left": lambda x, w, v: w.unflatten(0, (3, 2)) @ x.expand(2, 3, 4, 4),
    "expanded": lambda x, w, v: torch.bmm(x.view(2, 2, 4), w.T[None].expand(2, -1, -1)),
    "einsum": lambda x, w, v: torch.einsum("...i,hdi->h...d", x, w.reshape(2, 3, 4)),
    "implicit einsum": lambda x, w, v: torch.einsum("oi,bi", w, x),
    "tensordot": lambda x, w, v: torch.tensordot(w, x, ([1], [0])) + torch.inner(x, w).T,
    "scaled": lambda x, w, v: F.linear(x, w * 2, torch.ones(6)) + F.linear(x, -w / x.shape[1]),
    "scaled by output": lambda x, w, v: F.linear(x, torch.arange(6.0)[:, None] * w, torch.ones(6)),
    "scaled by input": lambda x, w, v: F.linear(x, w * x[0], torch.ones(6)),
    "sum": lambda x, w, v: (x[:, None] * w).sum(-1) + (w * x[0]).mean(1),
    "as a convolution": lambda x, w, v: F.conv1d(x[None], w[..., None]),
    "joined with a plain one": lambda x, w, v: F.linear(x, torch.cat([torch.eye(4), w, x])),
}


@pytest.mark.parametrize("use", VIEWS.values(), ids=VIEWS)
def test_a_view_of_a_weight_multiplies_encrypted(use, check):
    assert {name.partition(".")[0] for name in check(Uses(use), torch.randn(4, 4))} == {"fc"}


KEYWORDS = {
    "matmul": lambda x, w, v: torch.matmul(input=x, other=w.T, out=None),
    "numpy's": lambda x, w, v: torch.matmul(x1=x, x2=w.T),
    "mm": lambda x, w, v: torch.mm(input=x, mat2=w.T) + x.mm(mat2=w.T),
    "mv": lambda x, w, v: torch.mv(vec=x[0], input=w),
    "dot": lambda x, w, v: torch.dot(input=x[0], tensor=w[0]) + w[1].vdot(other=x[1]),
    "bmm": lambda x, w, v: torch.bmm(input=x[None], mat2=w.T[None]),
    "addmm": lambda x, w, v: torch.addmm(input=x[0, 0], mat1=x, mat2=w.T, alpha=2),
    "addmv": lambda x, w, v: torch.addmv(input=x[0, 0], mat=w, vec=x[0], beta=2),
    "baddbmm": lambda x, w, v: x[0, 0].baddbmm(batch1=x[None], batch2=w.T[None]),
    "inner": lambda x, w, v: torch.inner(input=x, other=w),
    "tensordot": lambda x, w, v: torch.tensordot(a=x, b=w.T, dims=1),
    "bilinear": lambda x, w, v: F.bilinear(input1=x[:, :2], input2=x, weight=w.view(3, 2, 4)),
    "conv": lambda x, w, v: F.conv1d(input=x[None], weight=w[..., None], stride=2),
    "sum": lambda x, w, v: torch.sum(input=torch.mul(input=x[0], other=w), axis=1, keepdims=True),
    "mean": lambda x, w, v: torch.mean(input=torch.div(input=w, other=x[0].exp()), dim=1),
    "copies": lambda x, w, v: x @ torch.clone(input=torch.detach(input=w)).T,
    "moves": lambda x, w, v: x @ torch.transpose(input=w.view(size=(6, 4)), dim0=0, dim1=1),
    "joins": lambda x, w, v: x @ torch.neg(input=torch.cat(tensors=[w[3:], w[:2]], dim=0)).T,
    "patterns": lambda x, w, v: (
        x.type_as(other=w) @ w.T + torch.ones_like(input=w)[:, 0] + x[0].expand_as(other=w)[:, 0]
    ),
}


@pytest.mark.parametrize("use", KEYWORDS.values(), ids=KEYWORDS)
def test_an_operation_takes_torchs_own_keywords(use, check):
    assert {name.partition(".")[0] for name in check(Uses(use), torch.randn(4, 4))} == {"fc"}


AUTOCAST = {
    "layers": lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.Tanh(), nn.Linear(4, 3)),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "recurrent": lambda: nn.GRU(4, 3),
    "cell": lambda: nn.LSTMCell(4, 3),
    "double": lambda: Uses(lambda x, w, v: x.double() @ w.double().T),
    **{name: lambda use=use: Uses(use) for name, use in VIEWS.items()},
}


@pytest.mark.parametrize("make", AUTOCAST.values(), ids=AUTOCAST)
def test_autocast_gives_torchs_dtype(make):
    model, x = make().eval(), torch.randn(4, 4)
    with torch.autocast("cpu"):
        private = pcmm.convert(model, simulate=True)
        torch.testing.assert_close(private(x), model(x), rtol=0.05, atol=0.1)


@pytest.mark.parametrize(
    ("use", "asked"),
    [
        (lambda x, w, v: F.linear(x, torch.cat([w, v]), torch.ones(12)), ["fc", "other"]),
        (lambda x, w, v: F.linear(x.repeat(1, 2), torch.cat([w, v], 1), v.new_ones(6)), None),
        (lambda x, w, v: x @ torch.stack([w, v]).mT, ["fc", "other"]),
        (lambda x, w, v: F.linear(F.linear(x, w), w.t()), ["fc", "fc.T"]),
        (lambda x, w, v: torch.einsum("oj,bi,oi->bj", v, x, w), ["fc", "other.T"]),
        (lambda x, w, v: x.repeat(1, 3)[:, :10] @ torch.cat([w.t()[:, :4], v]), ["fc", "other.T"]),
    ],
)
def test_joined_and_transposed_weights_ask_for_each_layer_once(use, asked, check, round_trip):
    x = torch.randn(3, 4)
    assert check(Uses(use), x) == (asked or ["fc", "other"])
    assert not round_trip(lambda: Uses(use), x).plain


def test_pieces_of_one_weight_take_one_round_and_count_as_the_models_work(check):
    model, x = Uses(lambda x, w, v: F.linear(x, torch.cat([w[4:], w[:1]])) @ x), torch.randn(3, 4)
    assert check(model, x) == ["fc"]
    totals = pcmm.summary(pcmm.convert(model), x).totals
    assert (totals.encrypted_macs, totals.plain_macs) == (3 * 4 * 3, 3 * 3 * 4)


def test_a_weight_may_be_joined_with_one_that_is_excluded(check):
    model = Uses(lambda x, w, v: F.linear(x, torch.cat([w, v])))
    assert check(model, torch.randn(3, 4), exclude="fc") == ["other"]


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w, v: F.conv1d(x, w.squeeze(1).unsqueeze(1), padding=1, groups=4, dilation=2),
        lambda x, w, v: torch.sum(x[..., :3] * w[:, 0, :], dim=-1),
        lambda x, w, v: F.conv1d(x, w.flip(-1), torch.ones(4), stride=2, padding=1, groups=4),
        lambda x, w, v: F.conv1d(x[0, :2], w[:2], groups=2),
        lambda x, w, v: F.conv1d(x, w * 3, stride=2, groups=4),
        lambda x, w, v: F.conv_transpose1d(x, w, groups=4),
    ],
)
def test_a_view_of_a_convolutions_weight_runs_encrypted(use, check, round_trip):
    def make():
        return Uses(use, nn.Conv1d(4, 4, 3, padding=2, dilation=2, groups=4))

    x = torch.randn(2, 4, 6)
    assert len(check(make(), x)) == 1
    round_trip(make, x)


BARE = {
    "right": ((4, 3), lambda x, w: x @ w, 1),
    "left": ((3, 4), lambda x, w: w @ x.T, 1),
    "vector": ((4,), lambda x, w: x @ w, 1),
    "flat": ((12,), lambda x, w: x @ w.view(4, 3), 1),
    "shaped as the input": ((12,), lambda x, w: x @ w.view(x.shape[-1], 3), 1),
    "halves": ((6, 4), lambda x, w: F.linear(x, w[:3]) * F.linear(x.cos(), w[3:]), 2),
    "both ways": ((4, 3), lambda x, w: (x @ w).tanh() @ w.T, 2),
    "einsum": ((2, 4, 3), lambda x, w: torch.einsum("bi,eio->beo", x, w), 1),
    "heads": ((2, 2, 3), lambda x, w: torch.einsum("bhi,hio->bho", x.view(-1, 2, 2), w), 1),
    "bilinear": ((3, 4, 4), lambda x, w: torch.einsum("bi,oij,bj->bo", x, w, x.cos()), 1),
    "bmm": ((2, 4, 3), lambda x, w: torch.baddbmm(x[0, :3], x.view(2, 2, 4), w), 1),
    "sum": ((1, 2, 2), lambda x, w: (x.view(-1, 2, 2) * w).sum(dim=-1), 1),
    "convolution": ((2, 4, 3), lambda x, w: F.conv1d(x[None], w, padding="same"), 1),
    "branch": ((4, 3), lambda x, w: x @ w if x.dim() == 2 and len(x) > 1 else x, 1),
}


@pytest.mark.parametrize(("shape", "use", "rounds"), BARE.values(), ids=BARE)
def test_a_bare_parameter_in_a_product_is_encrypted(shape, use, rounds, check, round_trip):
    x = torch.randn(4, 4)
    assert len(check(Bare(shape, use), x)) == rounds
    assert not round_trip(lambda: Bare(shape, use), x).plain
    private = pcmm.convert(model := Bare(shape, use), weight_bits=14, simulate=True)
    torch.testing.assert_close(private.state_dict(), model.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x * w,
        lambda x, w: x @ w + w,
        lambda x, w: x @ w.view(x.shape[-1], -1),
        lambda x, w: x @ w.softmax(0),
        lambda x, w: x @ (w @ w),
        lambda x, w: x @ (w * (x > 0)),
        lambda x, w: x @ w if x.sum() > 1e9 else w.exp(),
        lambda x, w: (x @ w, w)[1],
        lambda x, w: (x * w[x.argmax(1)]).sum(-1),
        lambda x, w: torch.cat([w, x]),
    ],
)
def test_a_parameter_whose_values_are_needed_stays_plain_and_is_listed(use, check):
    model = nn.Sequential(nn.Linear(4, 4), Bare((4, 4), use))
    assert check(model, torch.randn(4, 4)) == ["0"]
    assert pcmm.summary(pcmm.convert(model)).plain == ["1"]


def test_a_parameter_that_another_method_reads_stays_plain():
    class Codebook(Bare):
        def decode(self, index):
            return self.w[index].exp()

    model = nn.Sequential(nn.Linear(4, 4), Codebook((4, 4), torch.matmul))
    assert torch.equal(pcmm.convert(model)[1].decode(2), model[1].decode(2))


class Experts(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.router, self.way = nn.Linear(4, 3, bias=False), way
        self.router.weight.data = torch.eye(3, 4)
        self.up = nn.Parameter(torch.randn(3, 4, 8) / 2)
        self.bias = nn.Parameter(torch.randn(3, 8))

    def forward(self, x):
        chosen = self.router(x).argmax(1)
        return self.way(x, self.up, chosen) + self.bias[chosen]


def in_a_loop(x, up, chosen):
    y = x.new_zeros(len(x), 8)
    for expert in chosen.unique():
        (tokens,) = torch.where(chosen == expert)
        y[tokens] = x[tokens] @ up[expert]
    return y


def gathered(x, up, chosen):
    return torch.bmm(x.unsqueeze(1), up[chosen]).squeeze(1)


def gathered_for_einsum(x, up, chosen):
    return torch.einsum("ti,tio->to", x, up[chosen])


def grouped(x, up, chosen):
    order, ends = chosen.argsort(), chosen.bincount(minlength=3).cumsum(0).int()
    return F.grouped_mm(x[order], up, offs=ends)[order.argsort()]


@pytest.mark.filterwarnings("ignore:.*depend")
@pytest.mark.parametrize("way", [in_a_loop, gathered, gathered_for_einsum, grouped])
def test_only_the_experts_that_are_chosen_are_asked(way, check, round_trip):
    if way is grouped and not hasattr(F, "grouped_mm"):
        pytest.skip("this torch has no grouped_mm")
    x = torch.eye(4)[[2, 0, 2, 0, 2]] + torch.rand(5, 4) / 2
    assert check(Experts(way), x) == ["router", "up.0", "up.2"]
    assert len(round_trip(lambda: Experts(way), x).layers) == 4
    totals = pcmm.summary(pcmm.convert(Experts(way)), x).totals
    assert (totals.encrypted_macs, totals.plain_macs) == (5 * (12 + 32), 0)


def test_experts_behind_optional_arguments_and_a_skip_are_found():
    class Skips(Bare):
        def forward(self, x, chosen=None, gates=None):
            for expert in chosen.unique():
                if expert != len(self.w):
                    x = x @ self.w[expert] * gates[expert]
            return x

    assert len(pcmm.summary(pcmm.convert(Skips((3, 4, 4), None))).layers) == 3


def test_every_entry_of_a_parameter_list_is_encrypted(round_trip):
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ParameterList(torch.randn(4, 2) for _ in range(3))

        def forward(self, x):
            return x @ self.experts[int(x.argmax())]

    assert len(round_trip(Listed, torch.tensor([0.1, 0.2, 0.9, 0.3])).layers) == 3


def test_a_bilinear_layer_is_encrypted(check):
    assert check(nn.Bilinear(3, 4, 2), torch.randn(2, 5, 3), torch.randn(2, 5, 4)) == ["model"]


def test_a_buffer_is_encrypted_only_if_it_is_named(check, round_trip):
    class Filters(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.rand(4, 3))

        def forward(self, x):
            return torch.einsum("bi,io->bo", x, self.bank)

    with pytest.raises(ValueError, match=r"nothing to convert.*only=\['bank'\]"):
        pcmm.convert(Filters())
    x = torch.randn(2, 4)
    assert check(Filters(), x, only=["bank"]) == ["bank"]
    round_trip(Filters, x, only=["bank"])


def test_a_use_that_cannot_run_is_refused_at_once_and_can_be_excluded(check):
    def make():
        return nn.Sequential(Uses(lambda x, w, v: F.linear(x, F.normalize(w)) + F.linear(x, v)))

    with pytest.raises(pcmm.UnsupportedError, match=r"layer '0\.fc'.*normalize.*exclude="):
        pcmm.convert(make())
    assert check(make(), torch.randn(2, 4), exclude=["*.fc"]) == ["0.other"]


def test_a_use_that_a_call_may_never_reach_is_refused_only_when_it_is_reached():
    class WithALoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.loss = nn.Linear(4, 4), Uses(lambda x, w, v: x @ F.normalize(w).T)

        def forward(self, x, labels=None):
            return self.body(x) if labels is None else self.loss(x)

    private, x = pcmm.convert(WithALoss()), torch.randn(2, 4)
    assert private(x).shape == (2, 4)
    with pytest.raises(pcmm.UnsupportedError, match=r"layer 'loss\.fc'"):
        private(x, labels=x)


def test_learning_the_uses_leaves_no_trace(capsys):
    class Noisy(Bare):
        def forward(self, x):
            print("called")
            self.calls += 1
            self.w.data.mul_(torch.rand(()))
            while x.sum() > 1:
                x = x / 2
            return x @ self.w

    model = nn.Sequential(nn.Linear(4, 4), Noisy((4, 4), None))
    model[1].register_buffer("calls", torch.zeros(()))
    before, state = model[1].w.clone(), torch.get_rng_state()
    private = pcmm.convert(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model[1].w, before)
    assert torch.equal(private[1].w, before)
    assert model[1].calls == private[1].calls == 0
    assert not capsys.readouterr().out
