"""A small bundle's server behind bytes, and the ways in which it may cheat."""

import numpy as np
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch import _native
from pcmm_torch._elgamal.compact import is_image_request
from pcmm_torch._elgamal.points import P256
from pcmm_torch._io.container import pack, peek
from pcmm_torch._plan.kernel import Kernel

G = P256.decode(
    np.frombuffer(
        bytes.fromhex("036b17d1f2e12c4247f8bce6e563a440f277037d812deb33a0f4a13945d898c296"), "u1"
    )
)
STOPPED = "have stopped for good"
BITS = {"weight_bits": 8, "activation_bits": 12}


def network():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 3))


def kind_of(geometry, request):
    """i for an image, C for other compact ciphertexts, and o for ordinary ones."""
    if is_image_request(geometry, request):
        return "i"
    return "C" if isinstance(request, pcmm.CompactTensor) else "o"


class Server:
    """An evaluator behind bytes. `cheat(name, request, reply)` may give another reply."""

    def __init__(self, bundle):
        self.evaluator, self.log = pcmm.Evaluator(bundle), []
        self.cheat = lambda name, request, reply: reply

    def __call__(self, name, request):
        request = pcmm.EncryptedTensor.from_bytes(request.to_bytes())
        reply = pcmm.EncryptedTensor.from_bytes(self.evaluator(name, request).to_bytes())
        self.log.append((name, request, reply))
        return self.cheat(name, request, reply)

    def change_a_weight(self, name, index=0):
        kernel = self.evaluator._kernels[name]
        weights = kernel.weights.copy()
        weights.flat[index] -= np.sign(weights.flat[index]) or 1
        self.evaluator._kernels[name] = Kernel(kernel.geometry, weights)

    def kinds(self):
        kernels = self.evaluator._kernels
        return "".join(kind_of(kernels[name].geometry, request) for name, request, _ in self.log)

    def shapes(self):
        return [(name, tuple(request.shape)) for name, request, _ in self.log]


def client(bundle, **options):
    server = Server(bundle)
    options = {"cache": False} | options
    return pcmm.load(bundle, model=network(), evaluator=server, **options), server


def simulated(bundle, x):
    return pcmm.load(bundle, model=network(), simulate=True)(x)


def with_points(reply, change):
    """The reply with `change` applied to its points, of shape (values, 1 or 2, 8)."""
    stored = peek(reply.to_bytes())
    arrays = {name: stored.array(name) for name in stored.names}
    decoded = P256.decode(arrays["points"]).reshape(reply.numel(), -1, 8)
    change(decoded)
    arrays["points"] = P256.encode(decoded).reshape(arrays["points"].shape)
    fields = dict(stored.fields)
    return reply.from_bytes(pack(fields.pop("format"), fields.pop("version"), fields, arrays))


def add_g(decoded, index=0):
    decoded[index, -1] = _native.add(P256.job(), decoded[index, -1], G)


def swap(decoded, a=0, b=-1):
    decoded[[a, b]] = decoded[[b, a]]
