import io
import json
import sys
from collections import Counter

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._convert.surgery import client_layers
from pcmm_torch._display import progress as _progress
from pcmm_torch._summary.estimate import Request, estimate


def cnn():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))


def test_the_traffic_is_that_of_a_real_pass_and_nothing_is_sent(requests_of):
    private, x = pcmm.convert(cnn()), torch.randn(5, 1, 4, 4)
    log = requests_of(private)
    report = pcmm.summary(private, x)
    assert not log
    private(x)
    assert report.totals.rounds == len(log) == 2
    assert report.totals.bytes_sent == 66 * sum(enc.numel() for _, enc in log)
    assert [layer.bytes_received for layer in report.layers] == [66 * 40, 66 * 15]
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
    report = pcmm.summary(pcmm.convert(model), input=torch.randn(4, 3))
    assert capsys.readouterr() == ("", "")
    text = str(report)
    assert all(line.isprintable() for line in text.split("\n"))
    for part in ("fc\\x1b[2J", "4x3 > 4x2", "792 B", "Estimated time", "100.0%", "1 LayerNorm"):
        assert part in text
    fields = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert fields == report.to_dict()
    assert fields["totals"]["estimated_seconds"] > 0


def test_the_estimate_grows_with_each_kind_of_work():
    key, request = pcmm.SecretKey.generate(), Request(10, 10, 100, 1000, 1, 1000)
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
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", 0)
    pcmm.convert(cnn())(torch.randn(1, 1, 4, 4))
    shown = stream.getvalue()
    assert ("Converting" in shown and "Forward pass" in shown) if terminal else not shown


def test_the_set_up_and_a_compact_call_have_the_traffic_of_a_real_pass():
    private, x = pcmm.convert(cnn(), compact=True), torch.randn(5, 1, 4, 4)
    report, link, values = pcmm.summary(private, x), client_layers(private)[0].link, Counter()

    def counted(name, request, transport=link.transport):
        reply = transport(name, request)
        values[type(request)] += request.numel() + reply.numel()
        return reply

    link.transport, cost = counted, report.totals.compact
    private(x)
    assert cost.set_up_bytes == 66 * values[pcmm.EncryptedTensor]
    assert cost.bytes_sent + cost.bytes_received == 33 * values[pcmm.CompactTensor]
    assert "Its set-up" in str(report)
    assert pcmm.summary(pcmm.convert(cnn(), compact=False), x).totals.compact is None
