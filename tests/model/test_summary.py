import io
import json
import math
import sys

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._io import terminal as _progress
from pcmm_torch._model.estimate import Request, estimate
from pcmm_torch._torch.surgery import client_layers


def cnn():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))


def test_the_traffic_is_that_of_a_real_pass_and_nothing_is_sent(requests_of):
    private = pcmm.convert(cnn(), weight_bits=8, activation_bits=12)
    x = torch.randn(5, 1, 4, 4)
    log = requests_of(private)
    report = pcmm.summary(private, x)
    assert not log
    private(x)
    assert report.totals.rounds == len(log) == 2
    assert report.totals.bytes_sent == 33 * sum(enc.numel() for _, enc in log)
    assert [layer.bytes_received for layer in report.layers] == [33 * 40, 33 * 15]
    assert [layer.output_shape for layer in report.layers] == [(5, 2, 2, 2), (5, 3)]
    assert report.plain == ["1"]


@pytest.mark.parametrize("simulate", [False, True])
def test_additions_are_the_plans_for_each_row_and_call(simulate):
    layer, weights = nn.Linear(6, 6), torch.randint(-7, 8, (6, 6)).fill_diagonal_(7)
    layer.weight.data = weights.float()
    private = pcmm.convert(nn.Sequential(layer, layer), weight_bits=4, simulate=simulate)
    plan, (row,) = pcmm.Plan.compile(weights), pcmm.summary(private, torch.randn(5, 6)).layers
    assert (row.method, row.additions, row.rounds) == (plan.method, 10 * plan.additions, 2)
    assert pcmm.summary(private).layers[0].additions == plan.additions


@pytest.mark.parametrize(("weight_bits", "bits"), [(3, 12), (8, 12), (12, 4)])
@pytest.mark.parametrize("layer", [nn.Linear(16, 16), nn.ConvTranspose1d(4, 6, 3, 2, groups=2)])
def test_the_error_is_against_the_float_layer(layer, weight_bits, bits):
    private = pcmm.convert(layer, weight_bits=weight_bits, activation_bits=bits, simulate=True)
    x = torch.randn(8, 4, 16)
    error = (private(x) - layer(x)).norm() / layer(x).norm()
    assert pcmm.summary(private, x).layers[0].error == pytest.approx(error.item(), rel=0.01)


class Mixed(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.fc, self.spare, self.other = nn.Linear(4, 4), nn.Linear(4, 4), other

    def forward(self, x, *, mode=torch.no_grad):
        with mode():
            return self.other(self.fc(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("other", "macs"),
    [
        (nn.Linear(4, 5), 6 * 20),
        (nn.Conv1d(3, 5, 2), 2 * 3 * 30),
        (nn.ConvTranspose1d(3, 5, 2), 2 * 4 * 30),
        (nn.LSTM(4, 5), 6 * 4 * 5 * (4 + 5)),
        (nn.GRU(4, 5), 6 * 3 * 5 * (4 + 5)),
        (nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 6 * (4 * 16 + 2 * 32 + 2 * 3 * 4)),
    ],
)
def test_work_in_the_clear_is_counted(other, macs, mode):
    private = pcmm.convert(Mixed(other), only=["fc", "spare"])
    report = pcmm.summary(private, torch.randn(2, 3, 4), mode=mode)
    assert (report.totals.encrypted_macs, report.totals.plain_macs) == (6 * 16, macs)
    assert [layer.name for layer in report.layers] == ["fc"]
    assert report.unused == ["spare"]
    assert all(name.startswith("other") for name in report.plain)


def test_a_layer_that_never_uses_its_weight_is_not_reported_as_encrypted():
    class Cached(nn.Linear):
        def forward(self, x):
            return x @ self.cache

    layer = Cached(3, 3)
    layer.cache = torch.randn(3, 3)
    report = pcmm.summary(pcmm.convert(layer), torch.randn(3))
    assert (report.layers, report.unused, report.totals.encrypted_share) == ([], ["model"], 0)


def test_the_report_prints_as_inert_text_and_converts_to_json(capsys):
    model = nn.Sequential()
    model.add_module("fc\x1b[2J", nn.Linear(3, 2))
    model.add_module("norm\r", nn.LayerNorm(2))
    report = pcmm.summary(pcmm.convert(model, weight_bits=8), input=torch.randn(4, 3))
    assert capsys.readouterr() == ("", "")
    text = str(report)
    assert all(line.isprintable() for line in text.split("\n"))
    for part in ("fc\\x1b[2J", "4x3 > 4x2", "396 B", "Estimated time", "100.0%", "1 LayerNorm"):
        assert part in text
    fields = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert fields == report.to_dict()
    assert fields["totals"]["estimated_seconds"] > 0


def test_a_whole_generate_can_be_costed():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    private, prompt = pcmm.convert(transformers.GPT2LMHeadModel(config)), torch.tensor([[3, 4]])
    whole = pcmm.summary(private.generate, prompt, max_new_tokens=3, pad_token_id=0)
    assert whole.totals.rounds == 3 * pcmm.summary(private, prompt).totals.rounds


def test_the_estimate_grows_with_each_kind_of_work():
    key, request = pcmm.SecretKey.generate(), Request(10, 10, 100, 1000, 1)
    base = estimate(key, [request])
    assert estimate(key, [request._replace(inputs=20)]).encrypt_seconds > base.encrypt_seconds
    assert estimate(key, [request, request]).evaluate_seconds > base.evaluate_seconds
    assert estimate(key, [request._replace(bound=2**40)]).decrypt_seconds > base.decrypt_seconds


def test_a_float_model_is_refused():
    with pytest.raises(ValueError, match="no encrypted layer"):
        pcmm.summary(cnn(), torch.randn(1, 1, 4, 4))


def test_a_failed_summary_leaves_the_model_encrypting(requests_of):
    private = pcmm.convert(nn.Linear(3, 2))
    log = requests_of(private)
    with pytest.raises(ValueError, match="shape"):
        pcmm.summary(private, torch.randn(4))
    private(torch.randn(3))
    assert len(log) == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_converting_and_running_show_progress_on_a_terminal_only(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_progress, "DELAY_SECONDS", 0)
    pcmm.convert(cnn())(torch.randn(1, 1, 4, 4))
    shown = stream.getvalue()
    assert ("Converting" in shown and "Forward pass" in shown) if terminal else not shown


def test_the_set_up_and_a_compact_call_have_the_traffic_of_a_real_pass():
    private, x = pcmm.convert(cnn(), compact=True), torch.randn(5, 1, 4, 4)
    report, link, values = pcmm.summary(private, x), client_layers(private)[0].link, []

    def counted(name, request, transport=link.transport):
        reply = transport(name, request)
        values.append(request.numel() + reply.numel())
        return reply

    link.transport, cost = counted, report.totals.compact
    private(x)
    first = sum(values)
    private(x)
    later = sum(values) - first
    assert cost.set_up_bytes == 33 * (first - later)
    assert cost.bytes_sent + cost.bytes_received == 33 * later
    assert "After set-up" in str(report)
    ordinary = pcmm.summary(pcmm.convert(cnn(), compact=False), x).totals
    assert (ordinary.compact, ordinary.bytes_sent) == (None, 2 * cost.bytes_sent)


class Spectrum(nn.Module):
    """A logarithm makes much of the small errors in a transform."""

    def __init__(self):
        super().__init__()
        basis = torch.fft.rfft(torch.diag(torch.hann_window(64))).T
        self.dft = nn.Linear(64, 66, bias=False)
        self.dft.weight.data = torch.cat([basis.real, basis.imag])

    def forward(self, x):
        real, imaginary = self.dft(x).chunk(2, -1)
        return {"db": 10 * torch.log10(real**2 + imaginary**2 + 1e-10), "copy": x.mul_(1.5)}


@pytest.mark.filterwarnings("ignore::pcmm_torch.AccuracyWarning")
def test_the_error_is_that_of_the_models_worst_output():
    model, x = Spectrum(), torch.sin(torch.arange(256) * 0.3).reshape(4, 64)
    x += 1e-4 * torch.randn(4, 64)
    private = pcmm.convert(model, simulate=True, weight_bits=8)
    got, want = (each(x.clone())["db"] for each in (private, model))
    got, want = got - got.mean(1, keepdim=True), want - want.mean(1, keepdim=True)
    before, report = x.clone(), pcmm.summary(private, x)
    assert report.error == pytest.approx(((got - want).norm() / want.norm()).item(), rel=0.02)
    assert report.error > 10 * report.layers[0].error
    assert f"Output error    {report.error:.2%}" in str(report)
    assert torch.equal(x, before)


def test_a_classifier_has_its_share_of_equal_labels_and_a_bundle_no_error(tmp_path):
    model, x = nn.Linear(8, 5), torch.randn(200, 8)
    private = pcmm.convert(model, weight_bits=3, simulate=True)
    equal = (private(x).argmax(1) == model(x).argmax(1)).double().mean().item()
    assert pcmm.summary(private, x).equal_labels == equal < 1
    pcmm.export(private, tmp_path / "net.pcmm")
    assert pcmm.summary(pcmm.load(tmp_path / "net.pcmm", model=model), x).error is None


class Uses(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.table = step, nn.Parameter(torch.randn(5, 4))

    def forward(self, x):
        return self.step(x, self.table)


def test_a_product_by_broadcasting_is_counted():
    private = pcmm.convert(Mixed(Uses(lambda x, w: (x[..., None, :] * w).sum(-1))), only="fc")
    assert pcmm.summary(private, torch.randn(3, 4)).totals.plain_macs == 3 * 20


def test_work_that_cannot_be_counted_makes_the_share_unknown():
    other = Uses(lambda x, w: torch.cdist(x, w, p=1))
    report = pcmm.summary(pcmm.convert(Mixed(other), only="fc"), torch.randn(3, 4))
    assert math.isnan(report.totals.encrypted_share)
    assert "unknown, as the work of _cdist_forward" in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False)) == report.to_dict()


def test_limbs_do_not_count_as_more_encrypted_work():
    private = pcmm.convert(nn.Linear(40, 3), weight_bits=24, activation_bits=32, simulate=True)
    report = pcmm.summary(private, torch.randn(2, 40))
    assert (report.totals.encrypted_macs, min(report.layers[0].limbs) > 1) == (240, True)
    assert "Sent in parts" in str(report)


@pytest.mark.parametrize("tied", [False, True])
def test_the_weights_that_the_client_holds_are_counted_largest_first(tmp_path, tied):
    model = nn.Sequential(nn.Embedding(10, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 10))
    if tied:
        model[3].weight = model[0].weight
    private = pcmm.convert(model, weight_bits=24, simulate=True)
    for report in (pcmm.summary(private), pcmm.export(private, tmp_path / "net.pcmm")):
        assert list(report.held.items()) == [("0", 40), ("3", 10), ("1", 8), ("2", 4)]
        assert report.held_share == 62 / sum(p.numel() for p in model.parameters())
        assert report.queries == 4
        assert "Client holds    62 weights" in str(report)
