"""A fuzz target for `client.onnx`, changed field by field, with a manifest that vouches for it."""

import contextlib
import hashlib
import json

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

import pcmm_torch as pcmm
from tests.onnx.models import normal, parse

from .mutation import REALS, mutate_bytes, mutate_integer, mutate_text, seal_manifest
from .target import Target

NETWORK = """(float[n, 1, 4, 4] x) => (float[n, 2] y) {
    a = Conv <strides = [2, 2], auto_pad = "SAME_UPPER"> (x, kernel)
    b = Relu(a)
    c = Reshape(b, flat)
    d = Gemm <transB = 1> (c, matrix, bias)
    y = Softmax <axis = 1> (d)
}"""
INPUT = normal(2, 1, 4, 4)
OPERATORS = ["Add", "Cast", "Concat", "Constant", "ConstantOfShape", "Expand", "If", "Loop", "Tile"]


def mutate_value(value, names, rng):
    if isinstance(value, bytes):
        return mutate_bytes(value, rng)
    if isinstance(value, str):
        return rng.choice([mutate_text(value, rng), rng.choice(names), rng.choice(OPERATORS)])
    return rng.choice(REALS) if isinstance(value, float) else mutate_integer(value, rng)


def mutate_message(message, names, rng):
    """One change in place, most often to a value that is there."""
    field, value = rng.choice(message.ListFields())
    if rng.random() < 0.03:
        message.ClearField(field.name)
    elif isinstance(value, Message):
        mutate_message(value, names, rng)
    elif isinstance(value, bytes | str | int | float):
        setattr(message, field.name, mutate_value(value, names, rng))
    elif (roll := rng.random()) < 0.05:
        del value[rng.randrange(len(value))]
    elif roll < 0.1:
        value.append(rng.choice(value))
    elif isinstance(value[index := rng.randrange(len(value))], Message):
        mutate_message(value[index], names, rng)
    else:
        value[index] = mutate_value(value[index], names, rng)


class ClientGraphs(Target):
    """A client half that loads and runs gives the same result encrypted as simulated."""

    def __init__(self, folder):
        super().__init__(folder)
        weights = {"kernel": normal(2, 1, 3, 3), "matrix": normal(2, 8), "bias": normal(2)}
        onnx.save(parse(NETWORK, flat=[-1, 8], **weights), folder / "net.onnx")
        self.bundle, self.key = folder / "bundle", pcmm.SecretKey.generate()
        pcmm.export(folder / "net.onnx", self.bundle, weight_bits=4, activation_bits=4)
        self.manifest = json.loads((self.bundle / "manifest.json").read_bytes())
        self.seeds = [(self.bundle / "client.onnx").read_bytes()]

    def mutate(self, data, rng):
        if rng.random() < 0.95:
            # A value that its field cannot hold, or a message with no field, falls through.
            with contextlib.suppress(DecodeError, ValueError, TypeError, IndexError):
                model = onnx.load_model_from_string(data)
                names = [name for node in model.graph.node for name in (*node.input, *node.output)]
                mutate_message(model.graph if rng.random() < 0.6 else model, names, rng)
                return model.SerializeToString()
        return mutate_bytes(data, rng)

    def check(self, data):
        (self.bundle / "client.onnx").write_bytes(data)
        half = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        (self.bundle / "manifest.json").write_bytes(seal_manifest(self.manifest | {"client": half}))
        simulated = pcmm.Client(self.bundle, key=self.key, simulate=True)
        assert repr(simulated).isprintable()
        if [port.dtype for port in simulated.inputs] != [INPUT.dtype]:
            raise pcmm.FormatError("the model takes other inputs")
        np.testing.assert_equal(pcmm.Client(self.bundle, key=self.key)(INPUT), simulated(INPUT))
