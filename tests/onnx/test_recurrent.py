"""`LSTM`, `GRU` and `RNN`, with every input and attribute, against onnxruntime."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper
from onnxruntime import quantization
from torch import nn

import pcmm_torch as pcmm
from tests.onnx.models import client_holds, normal, parse, reference, session

STEPS, BATCH, FEATURES, SIZE = 3, 2, 4, 3
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
X = normal(STEPS, BATCH, FEATURES)
ACTIVATIONS = {  # with the count of their parameters
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), 0),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), 1),
    **dict.fromkeys(("Affine", "HardSigmoid", "ScaledTanh"), 2),
}


def recurrence(operator, optional="", opset=18, lengths=False, **attributes):
    """`optional` has a letter for each of the optional inputs that the node is given."""
    count, gates = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator]
    state = (BATCH, count, SIZE) if attributes.get("layout") else (count, BATCH, SIZE)
    weights = {
        "w": normal(count, gates * SIZE, FEATURES) / 2,
        "r": normal(count, gates * SIZE, SIZE) / 2,
        "b": normal(count, 2 * gates * SIZE),
        "h": normal(*state),
        "c": normal(*state) / -2,
        "p": normal(count, 3 * SIZE),
    }
    lstm = operator == "LSTM"
    inputs = [n if n in optional + "n" * lengths else "" for n in ("bnhcp" if lstm else "bnh")]
    outputs = ["y", "last", "cell"][: 2 + lstm]
    model = parse(
        f"""(float[T, N, {FEATURES}] x {", int32[N] n" * lengths})
            => ({", ".join(f"float[] {name}" for name in outputs)}) {{ }}""",
        opset,
        **{name: weights[name] for name in weights if name in [*"wr", *inputs]},
    )
    inputs = [*"xwr", *inputs]
    node = helper.make_node(operator, inputs, outputs, "rnn", hidden_size=SIZE, **attributes)
    model.graph.node.append(node)
    return model


@st.composite
def options(draw, operator):
    direction = draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    attributes = {"direction": direction}
    if draw(st.booleans()):
        attributes["clip"] = 0.7
    if flag := {"LSTM": "input_forget", "GRU": "linear_before_reset"}.get(operator):
        attributes[flag] = draw(st.integers(0, 1))
    optional = "".join(letter for letter in "bhcp" if draw(st.booleans()))
    return {"optional": optional, "opset": draw(st.sampled_from([7, 9, 11, 22])), **attributes}


@pytest.mark.parametrize("operator", GATES)
@given(data=st.data())
def test_every_direction_and_optional_input_works(simulated, operator, data):
    lengths = data.draw(st.none() | st.lists(st.integers(0, STEPS), min_size=2, max_size=2))
    model = recurrence(operator, lengths=bool(lengths), **data.draw(options(operator)))
    simulated(model, X, *([np.int32(lengths)] if lengths else []))


@pytest.mark.parametrize("operator", GATES)
@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_works(simulated, operator, name, stated):
    names = [name, "Sigmoid", "Tanh"][: max(GATES[operator] - 1, 1)]
    names += names[::-1]
    values = {"activation_alpha": [0.3, 0.6], "activation_beta": [0.4, 0.7]}
    values = dict(list(values.items())[: ACTIVATIONS[name] * stated])
    simulated(recurrence(operator, "bh", direction="bidirectional", activations=names, **values), X)


@pytest.mark.parametrize("operator", GATES)
def test_the_batch_may_come_first(simulated, operator):
    """onnxruntime has no such kernel, so the oracle is its result for the usual layout."""
    usual = recurrence(operator, "bhc", direction="bidirectional")
    model = recurrence(operator, "bhc", direction="bidirectional", layout=1)
    for tensor, twin in zip(model.graph.initializer, usual.graph.initializer, strict=True):
        if tensor.name in "hc":
            tensor.raw_data = onnx.numpy_helper.to_array(twin).swapaxes(0, 1).tobytes()
    y, *states = reference(session(usual), X)
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    simulated(model, X.swapaxes(0, 1), expected=expected)


@pytest.mark.parametrize(
    ("operator", "rounds"),
    [
        ("LSTM", {"input": 1, "hidden": 3, "hidden_reverse": 3}),
        (
            "GRU",
            {"input": 1}
            | {f"{r}{d}": 3 for d in ("", "_reverse") for r in ("hidden", "candidate")},
        ),
    ],
)
def test_the_input_takes_one_round_and_all_weights_are_encrypted(check, bundle, operator, rounds):
    model = recurrence(operator, "bh", direction="bidirectional")
    assert not check(model, X).plain
    assert not any(client_holds(bundle, t) for t in model.graph.initializer[:2])
    report = pcmm.summary(pcmm.load(bundle), X)
    assert {layer.name.removeprefix("rnn."): layer.rounds for layer in report.layers} == rounds
    macs = STEPS * BATCH * 2 * GATES[operator] * SIZE * (FEATURES + SIZE)
    assert (report.totals.encrypted_macs, report.totals.encrypted_share) == (macs, 1)


def test_peepholes_are_no_product_and_are_reported(simulated):
    assert pcmm.summary(simulated(recurrence("LSTM", "p"), X)).plain == ["rnn.peepholes"]


def test_the_server_sees_nothing_of_the_lengths_and_wrong_ones_are_refused(bundle):
    pcmm.export(recurrence("GRU", lengths=True), bundle)
    evaluator, seen = pcmm.Evaluator(bundle), []
    client = pcmm.Client(
        bundle, evaluator=lambda n, x: seen.append((n, x.shape)) or evaluator(n, x)
    )
    client(X, [2, 2])  # which also fetches each layer's image
    seen.clear()
    client(X, [3, 3])
    client(X, [1, 0])
    assert seen[:7] == seen[7:]
    for lengths in ([4, 1], [1, -1]):
        with pytest.raises(ValueError, match="cannot run on this input"):
            client(X, lengths)


class Stacked(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(4, 3, 2, batch_first=True, bidirectional=True), nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


@pytest.mark.filterwarnings("ignore")  # the exporter's own
@pytest.mark.parametrize(
    ("kind", "quantized"), [(nn.LSTM, 0), (nn.LSTM, 1), (nn.LSTM, 2), (nn.GRU, 0)]
)
def test_stacks_from_torch_and_from_the_quantizer_work(simulated, tmp_path, kind, quantized):
    torch.manual_seed(0)
    net, path = Stacked(kind), tmp_path / "net.onnx"
    torch.onnx.export(net, (torch.from_numpy(X),), path, dynamo=False)
    if quantized:
        options = {"per_channel": quantized == 2, "op_types_to_quantize": ["LSTM"]}
        quantization.quantize_dynamic(path, path, **options)
        assert b"DynamicQuantizeLSTM" in path.read_bytes()
    report = pcmm.summary(simulated(path, X, tolerance=0.01 if quantized else 1e-3))
    weights = sum(p.numel() for p in net.parameters() if p.dim() > 1)
    assert sum(np.prod(layer.weight_shape) for layer in report.layers) == weights
    assert {layer.weight_bits for layer in report.layers[:-1]} == {8 if quantized else 15}
    assert not report.plain


def test_weights_that_do_not_fit_the_node_are_refused(bundle):
    model = recurrence("LSTM")
    model.graph.node[0].op_type = "GRU"
    del model.graph.node[0].input[3:], model.graph.node[0].output[2], model.graph.output[2]
    with pytest.raises(pcmm.FormatError, match=r"GRU node 'rnn' is not valid.*\(1, 12, 4\)"):
        pcmm.export(model, bundle)
