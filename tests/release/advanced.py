"""The golden files of what the first release lacked, and the models that they are made from."""

import pickle

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

import pcmm_torch as pcmm

UNITS = torch.tensor([1e-3, 1.0, 1e3])
SEQUENCES = ((torch.arange(24) * 5 % 11 - 5) / 7).reshape(4, 2, 3) * UNITS
OPTIONS = {"weight_bits": 22, "activation_bits": 28}  # wide enough to need limbs
CLIENTS = '[clinic]\ntoken = "golden"\nquota = 100\n'


def waves(*shape):
    return torch.cos(torch.arange(np.prod(shape)) ** 2 * 2.0).reshape(shape)


class Mixed(nn.Module):
    """Features in different units, a recurrent layer, a weight in parts, and a bare parameter."""

    def __init__(self):
        super().__init__()
        self.first, self.recurrent = nn.Linear(3, 3), nn.LSTM(3, 2, bidirectional=True)
        self.fused, self.mix = nn.Linear(4, 6, bias=False), nn.Parameter(torch.empty(3, 2))
        for tensor in self.parameters():
            tensor.data = waves(*tensor.shape)
        self.first.weight.data /= UNITS
        self.eval()

    def forward(self, x):
        states = self.recurrent(self.first(x))[0]
        gate, value = self.fused.weight.chunk(2)
        return ((states @ gate.T).sigmoid() * (states @ value.T)) @ self.mix


def branching_onnx():
    """A balanced layer, then a product in each branch of an `If`."""
    import onnx

    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        golden (float[n, 3] x) => (float[n, 2] y) <float limit = {1e9}> {
            [first] h = MatMul(x, w)
            peak = ReduceMax<keepdims = 0>(h)
            small = Less(peak, limit)
            y = If(small) <
                then_branch = yes () => (float[n, 2] a) { [second] a = MatMul(h, v) },
                else_branch = no () => (float[n, 2] b) { [third] b = MatMul(h, u) }
            >
        }
    """)
    constants = {"w": waves(3, 3) / UNITS[:, None], "v": waves(3, 2), "u": -waves(3, 2)}
    for name, tensor in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), name))
    return model


def advanced(folder):
    from tests.server.parties import in_thread

    private = pcmm.convert(Mixed(), **OPTIONS)
    pcmm.export(private, folder / "pytorch.pcmm")
    metadata = {"features": ["dose", "age", "income"], "classes": ["ill", "well"]}
    pcmm.export(branching_onnx(), folder / "onnx.pcmm", reveal_path=True, **metadata, **OPTIONS)

    evaluator = pcmm.Evaluator(folder / "onnx.pcmm")

    def recording(name, request):
        reply = evaluator(name, request)
        if name == "first" and isinstance(request, pcmm.CompactTensor):
            (folder / "compact.request").write_bytes(request.to_bytes())
            (folder / "compact.reply").write_bytes(reply.to_bytes())
        return reply

    rows = pcmm.load(folder / "onnx.pcmm", evaluator=recording, reveal_path=True)(SEQUENCES[0])
    save_file({"onnx": rows}, folder / "results.safetensors")

    (folder / "clients.toml").write_text(CLIENTS)
    files = {"clients": folder / "clients.toml", "usage_file": folder / "usage.sqlite"}
    with in_thread(folder / "onnx.pcmm", token="golden", **files) as server:
        server.evaluate(0, (folder / "compact.request").read_bytes()).raise_for_status()

    things = {
        "converted": private,
        "client": pcmm.Client(folder / "onnx.pcmm", reveal_path=True),
        "report": pcmm.summary(private, SEQUENCES),
        "tunable": pcmm.prepare_qat(Mixed().first, weight_bits=4),
    }
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
