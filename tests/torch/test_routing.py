"""A loaded model's requests follow from the shapes of its inputs, or the model is refused."""

import contextlib
import copy
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import pcmm_torch as pcmm

from .architectures import TOKENS
from .test_architectures import build

REFUSAL = r"(?s)requests for layers? .*'b'.*exclude=.*reveal_path=True"


class Branches(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.a, self.b, self.route = nn.Linear(2, 2), nn.Linear(2, 2), route

    def forward(self, x, *args, **kwargs):
        return self.route(self, x, *args, **kwargs)


@pytest.fixture
def served(tmp_path):
    """Exports and loads a model. Returns it, its simulation, and what its server is asked for."""

    def run(model, **options):
        simulated = pcmm.convert(model, simulate=True, weight_bits=8, activation_bits=12)
        pcmm.export(simulated, tmp_path / "b", overwrite=True)
        evaluator, seen = pcmm.Evaluator(tmp_path / "b"), []

        def watch(name, request):
            seen.append((name, tuple(request.shape)))
            return evaluator(name, request)

        loaded = pcmm.load(tmp_path / "b", model=model, evaluator=watch, compact=False, **options)
        return loaded, simulated, seen

    return run


def rows(*signs):
    return torch.tensor(signs).float()[:, None].repeat(1, 2)


def experts(model, x):
    choice, y = model.a(x).argmax(1), torch.zeros_like(x)
    y[choice == 1] = model.b(x[choice == 1])
    return y


def early_exit(model, x):
    y = model.a(x)
    return y if y.softmax(1).max() > 1 - 1e-9 else model.b(y)


def exit_on_two_conditions(model, x):
    y = model.a(x)
    return y if y.max() > 1e9 and x.min() < -1e9 else model.b(y)


def counted_rows(model, x):
    counts = (x[:, :1] * torch.tensor([1, -1]) > 0).sum(0).tolist()
    return torch.cat([f(part) for f, part in zip((model.a, model.b), x.split(counts), strict=True)])


def until_it_settles(model, x):
    while (model.b(x) - x).abs().max() > 1e9:
        x = x / 2
    return x


ROUTES = {
    "experts": experts,
    "early exit": early_exit,
    "two conditions": exit_on_two_conditions,
    "counts that add up": counted_rows,
    "a loop": until_it_settles,
    "a number": lambda m, x: m.b(x) if m.a(x).sigmoid().mean().item() < 0.9999 else x,
    "a list": lambda m, x: [m.a, m.b][x.argmax(1).tolist()[0]](x),
    "numpy": lambda m, x: m.b(x) if x.numpy().max() < 50 else x,
    "indices": lambda m, x: m.b(x[torch.where(x[:, 0] > 0)[0]]),
    "a slice": lambda m, x: m.b(x[: (x[:, 0] > 0).sum()]),
    "a repetition": lambda m, x: m.b(x.repeat_interleave(x[:, 0].abs().long(), 0)),
    "a buffer's view": lambda m, x: m.b(x) if torch.zeros(2, 3, 2).copy_(x)[1].sum() else x,
    "the order": lambda m, x: m.a(m.b(x)) if x.sum() > 0 else m.b(m.a(x)),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("route", ROUTES)
def test_a_model_that_routes_is_refused_before_its_first_request(served, route, mode):
    private, _, seen = served(Branches(ROUTES[route]))
    for x in (rows(1, 1, 1), rows(-1, 1, -1)):
        with mode(), pytest.raises(pcmm.UnsupportedError, match=REFUSAL):
            private(x)
    assert not seen


def test_it_runs_with_reveal_path_or_no_server_or_its_experts_left_plain(served, tmp_path):
    model, x = Branches(experts), rows(1, -1, 5, -5)
    private, simulated, _ = served(model, reveal_path=True)
    expected = simulated(x)
    assert torch.equal(private(x), expected)
    assert torch.equal(pcmm.load(tmp_path / "b", model=model, simulate=True)(x), expected)
    assert pcmm.summary(pcmm.load(tmp_path / "b", model=model), x).totals.rounds
    with pytest.raises(TypeError, match="reveal_path must be True or False"):
        pcmm.load(tmp_path / "b", model=model, reveal_path="no")
    pcmm.export(converted := pcmm.convert(model, exclude=["b"]), tmp_path / "plain")
    assert torch.equal(pcmm.load(tmp_path / "plain", model=model)(x), converted(x))


def test_every_way_to_call_it_is_covered(served, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), Branches(experts))
    private, _, seen = served(model)
    unpickled = pickle.loads(pickle.dumps(pcmm.load(tmp_path / "b", model=model)))
    compiled = torch.compile(private, backend="eager")
    for call in (private[1], private[1].forward, private[1:], copy.deepcopy(private), unpickled):
        with pytest.raises(pcmm.UnsupportedError, match=r"layer '1\.b'"):
            call(rows(1, -1))
    with pytest.raises(pcmm.UnsupportedError, match=r"layer '1\.b'"):
        compiled(rows(1, -1))
    assert not seen
    assert inspect.signature(private[1].forward) == inspect.signature(model[1].forward)


def test_values_in_an_array_or_an_object_are_private_too(served):
    class Slots:
        __slots__ = ("age",)

    given = Slots()
    given.age = torch.tensor(70)
    for route, age in (
        (lambda m, x, age: m.b(x) if torch.from_numpy(age) > 65 else x, np.array(70)),
        (lambda m, x, age: m.b(x) if age["of"][0].age > 65 else x, {"of": [given]}),
    ):
        with pytest.raises(pcmm.UnsupportedError, match=REFUSAL):
            served(Branches(route))[0](rows(1), age)


def test_so_are_those_in_a_list(served):
    private, _, seen = served(Branches(lambda m, x: m.b((y := torch.tensor(x))[y[:, 0] > 50])))
    with pytest.raises(pcmm.UnsupportedError, match=REFUSAL):
        private([[70.0, 1.0], [20.0, 1.0]])
    assert not seen


def test_layers_on_other_threads_are_refused(served):
    def route(model, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(model.b, x[x[:, 0] > 0]).result()

    private, _, seen = served(Branches(route))
    with pytest.raises(pcmm.UnsupportedError, match=r"'b'.*threads"):
        private(rows(1, -1))
    assert not seen


@pytest.mark.parametrize("wrap", [torch.Tensor.numpy, torch.Tensor.clone])
def test_a_model_that_rejects_stand_ins_does_not_show_its_routing(served, wrap):
    def route(model, x):
        assert (x[:, 0] >= 18).all()
        old = torch.as_tensor(x[:, 0] > 50).long()
        counts = torch.zeros(2, dtype=torch.long).index_add(0, old, torch.ones_like(old))
        parts = torch.as_tensor(x)[old.argsort()].split(counts.tolist())
        return torch.cat([model.a(parts[0]), model.b(parts[1])])

    private, _, seen = served(Branches(route))
    shown = set()
    for ages in ([70, 20, 20], [70, 70, 70], [20, 20, 20]):
        seen.clear()
        with contextlib.suppress(pcmm.UnsupportedError):
            private(wrap(rows(*ages)))
        shown.add(tuple(seen))
    assert len(shown) == 1


def test_a_model_within_a_model_does_not_end_its_pass(served):
    inner = pcmm.convert(nn.Linear(2, 2), simulate=True)

    def route(model, x):
        y = inner(model.a(x))
        return y if x.max().item() == 37 else model.b(y)

    private, _, seen = served(Branches(route))
    private(rows(37))
    assert [name for name, _ in seen] == ["a", "b"]


def test_a_bad_reply_is_an_error_after_another_model_was_interrupted(tmp_path):
    def interrupt(model, x):
        raise KeyboardInterrupt

    for name in "ab":
        pcmm.export(pcmm.convert(model := nn.Sequential(nn.Linear(2, 2))), tmp_path / name)
    private = pcmm.load(tmp_path / "a", model=model, evaluator=pcmm.Evaluator(tmp_path / "b"))
    with pytest.raises(KeyboardInterrupt):
        pcmm.convert(Branches(interrupt))(rows(1))
    with pytest.raises(pcmm.PcmmError, match="stopped for good"):
        private[0](rows(1))


@pytest.mark.parametrize("rare", [lambda m, y: y, lambda m, y: m.a(y), lambda m, y: m.b(y[:1])])
def test_a_path_that_no_rehearsal_finds_stays_hidden(served, rare):
    private, simulated, seen = served(
        Branches(lambda m, x: rare(m, m.a(x)) if x.max().item() == 37 else m.b(m.a(x)))
    )
    try:
        assert torch.equal(private(rows(37, 1)), simulated(rows(37, 1)))
    except pcmm.UnsupportedError as error:
        assert "other requests than stand-ins" in str(error)  # noqa: PT017
    private(rows(36, 1))
    assert seen == [("a", (2, 2)), ("b", (2, 2))] * 2


def checked(model, x):
    assert not x.isnan().any()
    mask = x != 0
    y = model.a(x if mask.all() else x * mask)
    y[y < 0] = 0
    return model.b(y / max(y.max().item(), 1)) + x[mask].sum()


def all_experts(model, x):
    return torch.where(x[:, :1] > 0, model.a(x), model.b(x))


def by_shapes(model, x):
    for _ in range(torch.ones_like(x).sum().int()):
        x = model.a(x)
    return model.b(x[torch.arange(len(x)) % 2 == 0])


def takes_large_numbers(model, x):
    if x.abs().min() < 1:
        raise ValueError("too small")
    return model.b(x)


@pytest.mark.parametrize("route", [checked, all_experts, by_shapes, takes_large_numbers])
def test_a_decision_that_changes_no_request_passes(served, route):
    private, simulated, _ = served(Branches(route))
    for x in (rows(1, -2), rows(3, 4), rows(1, 2, 3)):
        assert torch.equal(private(x), simulated(x))


def test_a_bad_input_gets_its_own_error(served):
    private, _, _ = served(Branches(takes_large_numbers))
    with pytest.raises(ValueError, match="too small"):
        private(rows(0.5))
    with pytest.raises(ValueError, match=r"layer 'b': the input has shape \(1, 3\)"):
        private(torch.ones(1, 3))


def test_settings_may_choose_the_path(served):
    def route(model, x, *, deep=False):
        for _ in range(model.depth):
            x = model.a(x)
        return model.b(x) if deep else x

    model = Branches(route)
    model.depth = 1
    private, _, seen = served(model)
    private(rows(1))
    private(rows(1), deep=True)
    private.depth = 2
    private(rows(1))
    assert [name for name, _ in seen] == ["a", "a", "b", "a", "a"]


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.gain = nn.Linear(2, 2), nn.Parameter(torch.ones(2))
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.history = []

    def forward(self, x, cache):
        self.steps += 1
        self.gain.data.mul_(2)
        self.history.append(len(x))
        cache.append(x.add_(1))
        x = x * self.gain + torch.rand(2)
        return self.cell(x) if self.steps % 2 else x


def test_a_rehearsal_leaves_no_trace(served):
    private, simulated, _ = served(Stateful())
    private.lock, outcomes = threading.Lock(), []
    for model in (private, simulated):
        hooked, cache, x = [], [], rows(1, 2)
        model.cell.register_forward_hook(lambda _, __, y, hooked=hooked: hooked.append(y))
        torch.manual_seed(0)
        results = [model(x, cache) for _ in range(3)]
        outcomes.append([results, hooked, cache, x, model.steps, model.gain, model.history])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(2, 2, batch_first=True), nn.Linear(2, 1)

    def forward(self, x, lengths=None):
        if lengths is not None:
            x = pack_padded_sequence(x, lengths.tolist(), batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.rnn(x)[0])[0])


def test_the_lengths_of_packed_sequences_are_shapes(served):
    private, simulated, _ = served(Packing())
    x = torch.rand(2, 4, 2)
    for lengths in map(torch.tensor, ([2, 4], [3, 1])):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        assert torch.equal(private(x, lengths), simulated(x, lengths))
        assert torch.equal(private(packed), simulated(packed))


@pytest.mark.parametrize(
    "name",
    [
        "LlamaForCausalLM",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("GPT2LMHeadModel", "MambaForCausalLM", "Lfm2ForCausalLM")
        ),
        pytest.param("RecurrentGemmaForCausalLM", marks=pytest.mark.slow),
        pytest.param("BartForConditionalGeneration", marks=pytest.mark.slow),
    ],
)
def test_generating_with_a_cache_and_a_mask_passes(served, name):
    private, simulated, _ = served(build(name, 0)[0].model)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for mask in ([[1] * 6], [[0, 0, 1, 1, 1, 1]]):
        inputs = TOKENS | {"attention_mask": torch.tensor(mask), "do_sample": False}
        got, expected = (each.generate(**inputs, **options).logits for each in (private, simulated))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
