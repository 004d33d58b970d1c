"""Compact ciphertexts under whole models: exactness, when they start, and a server that cheats."""

import copy
import io
import os
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._client.links import Link
from pcmm_torch._client.product import Layer, Resize
from pcmm_torch._elgamal import compact as commitment
from pcmm_torch._elgamal import points
from pcmm_torch._io import terminal
from pcmm_torch._io.container import pack, peek
from pcmm_torch._plan.geometry import ConvGeometry
from pcmm_torch._plan.kernel import Kernel
from pcmm_torch._torch.surgery import client_layers
from tests.plan.test_kernel import convolutions, uneven_same
from tests.release.golden import FILES, SAMPLES, onnx_model, torch_model

G = points.decode(
    np.frombuffer(
        bytes.fromhex("036b17d1f2e12c4247f8bce6e563a440f277037d812deb33a0f4a13945d898c296"), "u1"
    )
)
DISCARDED = "has discarded its keys"


def network():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 3))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    torch.manual_seed(1)
    path = tmp_path_factory.mktemp("compact") / "net.pcmm"
    pcmm.export(pcmm.convert(network()), path, commit=True)
    return path


@pytest.fixture
def x():
    return torch.randn(2, 2, 5)


class Server:
    """An evaluator behind bytes. `cheat(name, request, reply)` may give another reply."""

    def __init__(self, bundle):
        self.evaluator, self.log = pcmm.Evaluator(bundle), []
        self.cheat = lambda name, request, reply: reply

    def __call__(self, name, request):
        kind = type(request)
        request = kind.from_bytes(request.to_bytes())
        reply = kind.from_bytes(self.evaluator(name, request).to_bytes())
        self.log.append((name, request, reply))
        return self.cheat(name, request, reply)

    def change_a_weight(self, name, index=0):
        kernel = self.evaluator._kernels[name]
        weights = kernel.weights.copy()
        weights.flat[index] -= np.sign(weights.flat[index]) or 1
        self.evaluator._kernels[name] = Kernel(kernel.geometry, weights)

    def kinds(self):
        return "".join("C" if isinstance(r, pcmm.CompactTensor) else "o" for _, r, _ in self.log)


def client(bundle, **options):
    server = Server(bundle)
    return pcmm.load(bundle, model=network(), evaluator=server, **options), server


def with_points(reply, change):
    """The reply with `change` applied to its points, of shape (values, 1 or 2, 8)."""
    stored = peek(reply.to_bytes())
    arrays = {name: stored.array(name) for name in stored.names}
    decoded = points.decode(arrays["points"]).reshape(reply.numel(), -1, 8)
    change(decoded)
    arrays["points"] = points.encode(decoded).reshape(arrays["points"].shape)
    fields = dict(stored.fields)
    return reply.from_bytes(pack(fields.pop("format"), fields.pop("version"), fields, arrays))


def add_g(decoded, index=0):
    decoded[index, -1] = points.add(decoded[index, -1], G)


def swap(decoded, a=0, b=-1):
    decoded[[a, b]] = decoded[[b, a]]


@uneven_same
@settings(max_examples=120)
@given(convolutions())
def test_every_product_gives_torchs_convolution(case):
    conv, x = case
    conv.bias = None
    kernel = Kernel(ConvGeometry.of(conv), conv.weight.long())
    layer = Layer("conv", kernel.geometry, kernel.gain, commitments=commitment.commit(kernel))
    batch = x.reshape(-1, *x.shape[-kernel.geometry.sample_dims :])
    for options in ({"simulate": True}, {}, {"compact": True, "verify": True}):
        link = Link(**options)
        link.kernels["conv"] = kernel
        result = link.product_for(layer, batch.shape)(layer, batch.numpy(), 7)
        assert np.array_equal(result, conv(batch.double()))
    assert list(link.compact.keys) == ["conv"]


def test_every_backend_equals_simulation_and_one_model_may_change_backends(backend, x):
    model = network()
    private, expected = pcmm.convert(model, compact=True), pcmm.convert(model, simulate=True)(x)
    assert torch.equal(private(x), expected)
    with pcmm.use_backend(pcmm.backends()[0]):
        assert torch.equal(private(x), expected)


@pytest.mark.parametrize("bits", [(2, 2), (16, 16)])
def test_zeros_and_the_extremes_of_the_bits_are_exact(bits):
    layer, options = nn.Linear(9, 3), {"weight_bits": bits[0], "activation_bits": bits[1]}
    layer.weight.data[0], layer.weight.data[1] = 0, -1
    x = torch.cat([torch.zeros(1, 9), torch.ones(2, 9), -torch.ones(1, 9)])
    expected = pcmm.convert(layer, simulate=True, **options)(x)
    assert torch.equal(pcmm.convert(layer, compact=True, **options)(x), expected)


def test_a_value_takes_33_bytes_after_one_set_up_for_each_layer(bundle, x):
    private, server = client(bundle, compact=True)
    for _ in range(2):
        assert torch.equal(private(x), pcmm.load(bundle, model=network(), simulate=True)(x))
    assert server.kinds() == "oCoCCC"
    for tensor in server.log[-1][1:]:
        assert 0 < len(tensor.to_bytes()) - 33 * tensor.numel() < 300
    set_ups = [request for _, request, _ in server.log[:3:2]]
    assert all(len(request) <= 26 for request in set_ups)
    assert (
        len({client_layers(private)[0].link.key.public_key, *(r.public_key for r in set_ups)}) == 3
    )


def test_no_point_is_ever_sent_twice_for_equal_values(bundle):
    private, server = client(bundle, compact=True)
    for _ in range(2):
        private(torch.zeros(3, 2, 5))
    compact = [r for _, r, _ in server.log if isinstance(r, pcmm.CompactTensor)]
    sent = np.concatenate([peek(r.to_bytes()).array("points").reshape(-1, 33) for r in compact])
    assert len(np.unique(sent, axis=0)) == len(sent)


@pytest.mark.parametrize("scale", [0, 1e9])
def test_auto_starts_by_the_count_of_columns_alone(requests_of, scale):
    def kinds(*batches):
        private = pcmm.convert(nn.Linear(200, 30))
        log = requests_of(private)
        for size in batches:
            private(torch.randn(size, 200) * scale)
        return "".join("C" if isinstance(enc, pcmm.CompactTensor) else "o" for _, enc in log)

    assert kinds(1, 1, 20) == "ooo"
    assert kinds(64, 1) == "oCC"
    assert kinds(25, 25, 1) == "ooCC"


def test_a_summary_brings_no_set_up_nearer(requests_of):
    private = pcmm.convert(nn.Linear(8, 3))
    log = requests_of(private)
    pcmm.summary(private, torch.randn(100, 8))
    private(torch.randn(1, 8))
    assert [type(enc) for _, enc in log] == [pcmm.EncryptedTensor]


@pytest.mark.parametrize("compact", ["auto", False])
def test_a_users_evaluator_gets_no_compact_tensor_unless_asked(bundle, compact):
    private, server = client(bundle, compact=compact)
    private(torch.randn(200, 2, 5))
    assert server.kinds() == "oo"


def test_options_that_cannot_be_met_are_refused(bundle):
    paillier = pytest.importorskip("pcmm_torch.paillier")
    key = paillier.SecretKey.load(FILES / "0.1.0" / "paillier" / "secret")
    assert client_layers(pcmm.convert(network(), key=key))[0].link.compact is None
    with pytest.raises(pcmm.UnsupportedError, match="EC-ElGamal"):
        pcmm.convert(network(), key=key, compact=True)
    with pytest.raises(ValueError, match="not 'yes'"):
        pcmm.convert(network(), compact="yes")
    with pytest.raises(ValueError, match="Leave out compact=False"):
        client(bundle, compact=False, verify=True)


def test_a_bundle_of_the_first_release_is_compact_but_cannot_be_verified():
    old = FILES / "0.1.0" / "bundles" / "pytorch.pcmm"
    compact, simulated = (
        pcmm.load(old, model=torch_model(), **{o: True}) for o in ("compact", "simulate")
    )
    assert torch.equal(compact(SAMPLES), simulated(SAMPLES))
    with pytest.raises(pcmm.UnsupportedError, match="commit=True"):
        pcmm.load(old, model=torch_model(), verify=True)


def test_an_onnx_bundle_is_verified_too(tmp_path):
    pytest.importorskip("onnxruntime")
    pcmm.export(onnx_model(), bundle := tmp_path / "net.pcmm", commit=True)
    x, server = SAMPLES[0].numpy(), Server(bundle)
    expected = pcmm.Client(bundle, simulate=True)(x)
    assert np.array_equal(pcmm.Client(bundle, evaluator=server, verify=True)(x), expected)
    server.change_a_weight("second")
    with pytest.raises(pcmm.ServerError, match=DISCARDED):
        pcmm.Client(bundle, evaluator=server, verify=True)(x)


CHEATS = {
    "adds G": lambda server, request, reply: with_points(reply, add_g),
    "swaps two outputs": lambda server, request, reply: with_points(reply, lambda p: swap(p, 0, 1)),
    "swaps two samples": lambda server, request, reply: with_points(reply, swap),
    "replays": lambda server, request, reply: next(
        old for _, _, old in server.log if old.shape == reply.shape
    ),
    "sends infinity": lambda server, request, reply: with_points(reply, lambda p: p.fill(0)),
    "sends the request": lambda server, request, reply: request,
    "sends nothing": lambda server, request, reply: None,
    "claims a huge header": lambda server, request, reply: reply.from_bytes(
        (2**25).to_bytes(8, "little") + b"{"
    ),
    "cuts its bytes": lambda server, request, reply: reply.from_bytes(reply.to_bytes()[:-1]),
}


@pytest.mark.parametrize("layer", ["0", "3"])
@pytest.mark.parametrize("cheat", [*CHEATS, "changes a weight"])
def test_any_other_reply_ends_the_model_with_one_error(bundle, x, cheat, layer):
    private, server = client(bundle, compact=True)
    private(x)
    if cheat in CHEATS:
        server.cheat = lambda name, *r: CHEATS[cheat](server, *r) if name == layer else r[1]
    else:
        server.change_a_weight(layer)
    with pytest.raises(pcmm.DecryptionError, match=DISCARDED) as first:
        private(x)
    assert first.value.__context__ is None
    asked, server.evaluator, server.cheat = len(server.log), pcmm.Evaluator(bundle), lambda *r: r[2]
    with pytest.raises(pcmm.ServerError) as second:
        private(x)
    assert (str(second.value), len(server.log)) == (str(first.value), asked)


@pytest.mark.parametrize("layer", ["0", "3"])
def test_only_verify_notices_a_weight_that_is_wrong_from_the_start(bundle, x, layer):
    right = pcmm.load(bundle, model=network(), verify=True)(x)
    private, server = client(bundle, compact=True)
    for index in range(12):
        server.change_a_weight(layer, index)
    assert not torch.equal(private(x), right)
    private, server = client(bundle, verify=True)
    server.change_a_weight(layer, 7)
    with pytest.raises(pcmm.ServerError, match=DISCARDED):
        private(x)


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_every_altered_reply_is_an_error_under_verify(bundle, x, count):
    random = np.random.default_rng(0)

    def negate(decoded, index):
        decoded[index] = points.negate(decoded[index])

    def add_another(decoded, index):
        decoded[index] = points.add(decoded[index], decoded[index - 1])

    changes = [add_g, negate, add_another, lambda decoded, index: swap(decoded, index, index - 1)]
    fresh, server = client(bundle, verify=True)
    for trial in range(count):
        turn, change = len(server.log) + 1 + random.integers(6), changes[trial % len(changes)]

        def cheat(name, request, reply, turn=turn, change=change):
            if len(server.log) != turn:
                return reply
            index = random.integers(reply.numel() // 2)  # a set-up's top limb may be zero
            return with_points(reply, lambda decoded: change(decoded, index))

        server.cheat, private = cheat, copy.deepcopy(fresh)
        with pytest.raises(pcmm.ServerError, match=DISCARDED):
            [private(x) for _ in range(2)]


@pytest.mark.parametrize("turn", range(1, 5))
def test_a_lost_connection_is_no_bad_reply(bundle, x, turn):
    private, server = client(bundle, verify=True)

    def lose(name, request, reply):
        if len(server.log) == turn:
            raise pcmm.ServerError("lost")
        return reply

    server.cheat = lose
    with pytest.raises(pcmm.ServerError, match="lost"):
        private(x)
    assert torch.equal(private(x), pcmm.load(bundle, model=network(), simulate=True)(x))


def test_a_set_up_is_sent_in_the_pieces_that_a_server_takes(bundle, x):
    private, server = client(bundle, verify=True)
    most = [100]

    def refuse_large(name, request, reply):
        if request.shape[0] > 5:
            most[0] = 5
            raise Resize
        return reply

    server.cheat = refuse_large
    client_layers(private)[0].link.fit = lambda name, shape, *_: min(shape[0], most[0])
    assert torch.equal(private(x), pcmm.load(bundle, model=network(), simulate=True)(x))


def test_a_copy_or_a_pickle_has_no_secret_and_sets_up_afresh(requests_of, x):
    private = pcmm.convert(network(), compact=True)
    link = client_layers(private)[0].link
    before, expected = pickle.dumps(link), private(x)
    assert pickle.dumps(link) == before
    torch.save(private, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(private), saved):
        log = requests_of(twin)
        assert torch.equal(twin(x), expected)
        assert [type(enc) for _, enc in log] == [pcmm.EncryptedTensor, pcmm.CompactTensor] * 2


def test_tied_layers_have_their_own_secrets(requests_of):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    private = pcmm.convert(model, compact=True)
    log = requests_of(private)
    private(torch.ones(3))
    assert [name for name, enc in log if isinstance(enc, pcmm.EncryptedTensor)] == ["0", "1"]


def test_threads_share_one_set_up(bundle):
    private, server = client(bundle, compact=True)
    inputs = [torch.randn(2, 2, 5) for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(private, inputs))
    simulated = pcmm.load(bundle, model=network(), simulate=True)
    assert all(torch.equal(y, simulated(x)) for x, y in zip(inputs, results, strict=True))
    assert server.kinds().count("o") == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_never_repeats_its_parents_randomness(bundle, x, tmp_path):
    private, server = client(bundle, compact=True)
    private(x)
    if not (child := os.fork()):
        try:
            private[0](x)
            server.log[-1][1].save(tmp_path / "child")
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    private[0](x)
    os.waitpid(child, 0)
    ours, theirs = server.log[-1][1], pcmm.CompactTensor.load(tmp_path / "child")
    assert ours.shape == theirs.shape
    assert not (ours._cipher == theirs._cipher).all(-1).any()


def test_set_up_shows_in_the_progress_bar(monkeypatch, x):
    private, notes = pcmm.convert(network(), compact=True), []
    monkeypatch.setattr(terminal.ProgressBar, "note", lambda _, text: notes.append(text))
    monkeypatch.setattr(terminal, "DELAY_SECONDS", 0)
    private(x)
    assert list(dict.fromkeys(notes)) == ["0 (set-up)", "0", "3 (set-up)", "3"]


def test_a_compact_tensor_refuses_bytes_of_another_kind_or_shape():
    ordinary = pcmm.SecretKey.generate().public_key.encrypt([True]).to_bytes()
    for data, message in [
        (ordinary, "pcmm.compact"),
        (pack("pcmm.compact", 1, {}, {"points": np.zeros((2, 32), "u1")}), "shape"),
        (pack("pcmm.compact", 1, {}, {"points": np.zeros((), "u1")}), "shape"),
        (pack("pcmm.compact", 1, {}, {"points": np.full((2, 33), 9, "u1")}), "point"),
    ]:
        with pytest.raises(pcmm.FormatError, match=message):
            pcmm.CompactTensor.from_bytes(data)


def test_under_auto_an_ordinary_reply_that_does_not_decrypt_ends_the_model_too():
    private = pcmm.convert(nn.Linear(3, 2))
    link, asked = client_layers(private)[0].link, []

    def guess(name, request, transport=link.transport):
        asked.append(name)
        return with_points(transport(name, request), lambda decoded: swap(decoded[0]))

    link.transport = guess
    for _ in range(2):
        with pytest.raises(pcmm.DecryptionError, match=DISCARDED):
            private(torch.ones(3))
    assert len(asked) == 1


def test_a_call_past_a_limit_is_refused_and_harms_nothing(x):
    private = pcmm.convert(network(), compact=True)
    expected = private(x)
    pcmm.set_limits(max_giant_steps=1)
    try:
        with pytest.raises(pcmm.RangeError, match="max_giant_steps"):
            private(x)
    finally:
        pcmm.set_limits(max_giant_steps=None)
    assert torch.equal(private(x), expected)


def test_verifying_over_http_wants_the_digest(bundle, x):
    parties = pytest.importorskip("tests.server.parties")
    with parties.in_thread(bundle) as server:
        with pytest.warns(UserWarning, match="digest="):
            pcmm.load(server.url, model=network(), verify=True)
        digest = read_manifest(bundle).digest
        private = pcmm.load(server.url, model=network(), verify=True, digest=digest)
        assert torch.equal(private(x), pcmm.load(bundle, model=network(), simulate=True)(x))
