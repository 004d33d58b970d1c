"""Compact ciphertexts under whole models: exactness, the options, and when a layer is set up."""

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
from pcmm_torch._client import masking
from pcmm_torch._client.links import Link
from pcmm_torch._client.product import Resize, ServedLayer
from pcmm_torch._io import terminal
from pcmm_torch._io.container import pack, peek
from pcmm_torch._plan.geometry import ConvGeometry
from pcmm_torch._plan.kernel import Kernel
from pcmm_torch._torch.surgery import client_layers
from tests.client.servers import BITS, STOPPED, Server, client, kind_of, network, simulated
from tests.plan.test_kernel import convolutions, uneven_same
from tests.release.golden import FILES, SAMPLES, onnx_model


@pytest.fixture
def bundle(small_bundle):
    return small_bundle


@pytest.fixture
def x():
    return torch.randn(2, 2, 5)


@uneven_same
@settings(max_examples=100)
@given(convolutions())
def test_every_product_gives_torchs_convolution(case):
    conv, x = case
    conv.bias = None
    kernel = Kernel(ConvGeometry.of(conv), conv.weight.long())
    layer = ServedLayer("conv", kernel.geometry, kernel.gain)
    batch = x.reshape(-1, *x.shape[-kernel.geometry.sample_dims :])
    for options in ({"simulate": True}, {"compact": False}, {}, {"compact": True}):
        link = Link(**options)
        link.kernels["conv"] = kernel
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(masking, "saving", lambda *_: 0)  # so that "auto" is never set up
            product = link.product_for(layer, batch.shape)
        assert np.array_equal(product(layer, batch.numpy(), 7), conv(batch.double()))
        if link.compact is not None:
            assert bool(link.compact.keys) == (options == {"compact": True})


@pytest.mark.parametrize("compact", ["auto", True])
def test_every_backend_equals_simulation_and_one_model_may_change_backends(backend, x, compact):
    model = network()
    private = pcmm.convert(model, compact=compact, **BITS)
    expected = pcmm.convert(model, simulate=True, **BITS)(x)
    assert torch.equal(private(x), expected)
    with pcmm.use_backend(pcmm.backends()[0]):
        assert torch.equal(private(x), expected)


@pytest.mark.parametrize("compact", ["auto", True])
@pytest.mark.parametrize("bits", [(2, 2), (16, 16), (24, 24)])
def test_zeros_and_the_extremes_of_the_bits_are_exact(bits, compact):
    layer, options = nn.Linear(9, 3), {"weight_bits": bits[0], "activation_bits": bits[1]}
    layer.weight.data[0], layer.weight.data[1] = 0, -1
    x = torch.cat([torch.zeros(1, 9), torch.ones(2, 9), -torch.ones(1, 9)])
    expected = pcmm.convert(layer, simulate=True, **options)(x)
    private = pcmm.convert(layer, compact=compact, **options)
    assert torch.equal(private(x[:1]), expected[:1])
    assert torch.equal(private(x), expected)


@pytest.mark.parametrize(("compact", "kinds"), [("auto", "iCiCCC"), (True, "iCCiCCCC")])
def test_a_value_takes_33_bytes_from_the_first_sample(bundle, x, compact, kinds):
    private, server = client(bundle, compact=compact)
    for _ in range(2):
        assert torch.equal(private(x), simulated(bundle, x))
    assert server.kinds() == kinds
    for _, *tensors in server.log:
        for tensor in tensors:
            assert 0 < len(tensor.to_bytes()) - 33 * tensor.numel() < 300


def test_only_the_user_turns_to_ordinary_ciphertexts(bundle, x):
    private, server = client(bundle, compact=False)
    assert torch.equal(private(x), simulated(bundle, x))
    assert server.kinds() == "oo"


EQUAL_VALUES = {
    "linear": lambda: (nn.Linear(6, 4), (3, 6)),
    "convolution": lambda: (nn.Conv1d(6, 4, 3, padding=1, padding_mode="reflect"), (2, 6, 5)),
    "grouped": lambda: (nn.Conv2d(6, 4, 2, groups=2), (2, 6, 3, 2)),
    "depthwise": lambda: (nn.Conv2d(6, 6, 2, groups=6), (2, 6, 2, 3)),
    "transposed": lambda: (nn.ConvTranspose2d(6, 6, 2, stride=2, groups=3), (2, 6, 2, 2)),
}


@pytest.mark.parametrize("compact", ["auto", True])
@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("kind", EQUAL_VALUES)
def test_no_two_points_are_equal_or_opposite_when_the_values_are(requests_of, kind, value, compact):
    """Across channels, groups, positions, limbs, samples, calls and the set-up."""
    layer, shape = EQUAL_VALUES[kind]()
    private = pcmm.convert(layer, compact=compact, weight_bits=20, activation_bits=24)
    log = requests_of(private, once_too=True)
    for _ in range(2):
        private(torch.full(shape, value))
    sent = np.concatenate([peek(r.to_bytes()).array("points").reshape(-1, 33) for _, r in log])
    assert len(sent) > 4 * np.prod(shape)
    assert len(np.unique(sent[:, 1:], axis=0)) == len(sent)


def set_up_requests(private, log):
    """For each request in a log, i for an image, S for a set-up and C for samples."""
    geometry = client_layers(private)[0].served.geometry
    limbs = masking.cheapest_set_up(geometry, client_layers(private)[0].gain).limbs
    set_up = geometry.set_up_shape(limbs)
    return "".join("S" if r.shape == set_up else kind_of(geometry, r) for _, r in log)


@pytest.mark.parametrize("scale", [0, 1e9])
def test_auto_sets_up_by_the_count_of_samples_alone(requests_of, scale):
    def kinds(*batches):
        private = pcmm.convert(nn.Linear(200, 30), **BITS)
        log = requests_of(private, once_too=True)
        for size in batches:
            private(torch.randn(size, 200) * scale)
        return set_up_requests(private, log)

    assert kinds(1, 1, 40) == "iCCC"
    assert kinds(150, 1) == "iSCC"
    assert kinds(60, 60, 1) == "iCSCC"


@pytest.mark.parametrize(("side", "kinds"), [(3, "iC"), (12, "iSC")])
def test_a_convolution_is_set_up_at_once_unless_it_has_few_positions(requests_of, side, kinds):
    private = pcmm.convert(nn.Conv2d(4, 8, 3), **BITS)
    log = requests_of(private, once_too=True)
    private(torch.randn(1, 4, side, side))
    assert set_up_requests(private, log) == kinds


def test_a_batch_goes_in_parts_whose_masks_fit_in_memory(requests_of, monkeypatch):
    monkeypatch.setattr(masking, "_MOST_MASKS", 2 * 3 * 12)
    layer, x = nn.Conv1d(2, 4, 3), torch.randn(5, 2, 3)
    private = pcmm.convert(layer, **BITS)
    log = requests_of(private, once_too=True)
    assert torch.equal(private(x), pcmm.convert(layer, simulate=True, **BITS)(x))
    assert [request.shape[0] for _, request in log[1:]] == [2, 2, 1]


def test_a_summary_brings_no_set_up_nearer(requests_of):
    private = pcmm.convert(nn.Linear(8, 3), **BITS)
    log = requests_of(private, once_too=True)
    pcmm.summary(private, torch.randn(1000, 8))
    private(torch.randn(1, 8))
    assert set_up_requests(private, log) == "iC"


def test_options_that_cannot_be_met_are_refused(bundle):
    paillier = pytest.importorskip("pcmm_torch.paillier")
    key = paillier.SecretKey.load(FILES / "0.1.0" / "paillier" / "secret")
    assert client_layers(pcmm.convert(network(), key=key))[0].link.compact is None
    with pytest.raises(pcmm.UnsupportedError, match="EC-ElGamal"):
        pcmm.convert(network(), key=key, compact=True)
    with pytest.raises(pcmm.UnsupportedError, match="EC-ElGamal"):
        client(bundle, key=key, verify=True)
    with pytest.raises(ValueError, match="not 'yes'"):
        pcmm.convert(network(), compact="yes")
    with pytest.raises(ValueError, match="not 1"):
        client(bundle, verify=1)
    with pytest.raises(ValueError, match="Leave out compact=False"):
        client(bundle, compact=False, verify=True)


@pytest.fixture
def uncommitted(tmp_path):
    pcmm.export(pcmm.convert(network(), **BITS), tmp_path / "net.pcmm", commit=False)
    return tmp_path / "net.pcmm"


@pytest.mark.parametrize("verify", ["auto", True])
def test_a_bundle_with_no_hashes_is_refused_with_the_remedy(uncommitted, verify):
    with pytest.raises(pcmm.UnsupportedError, match=r"layer '0'.*commit=False.*verify=False"):
        client(uncommitted, verify=verify)


@pytest.mark.parametrize("options", [{"verify": False}, {"compact": False}])
def test_the_user_may_take_a_bundle_with_no_hashes(uncommitted, x, options):
    assert torch.equal(client(uncommitted, **options)[0](x), simulated(uncommitted, x))


def test_with_no_hashes_a_model_and_its_copies_hold_to_the_first_image(uncommitted, x):
    private, server = client(uncommitted, verify=False)
    twin = copy.deepcopy(private)
    for index in range(12):
        server.change_a_weight("3", index)
    assert not torch.equal(private(x), simulated(uncommitted, x))
    server.evaluator = pcmm.Evaluator(uncommitted)
    with pytest.raises(pcmm.ServerError, match=STOPPED):
        twin(x)


def test_hashes_that_are_there_are_checked_even_with_verify_off(bundle, x):
    private, server = client(bundle, verify=False)
    server.change_a_weight("3")
    with pytest.raises(pcmm.ServerError, match=STOPPED):
        private(x)


def test_an_onnx_bundle_is_checked_too(tmp_path):
    pytest.importorskip("onnxruntime")
    pcmm.export(onnx_model(), bundle := tmp_path / "net.pcmm")
    x, server = SAMPLES[0].numpy(), Server(bundle)
    expected = pcmm.Client(bundle, simulate=True)(x)
    assert np.array_equal(pcmm.Client(bundle, evaluator=server)(x), expected)
    server.change_a_weight("second")
    with pytest.raises(pcmm.ServerError, match=STOPPED):
        pcmm.Client(bundle, evaluator=server)(x)


def test_a_set_up_is_sent_in_the_pieces_that_a_server_takes(bundle, x):
    private, server = client(bundle, compact=True)
    most = [100]

    def refuse_large(name, request, reply):
        if request.shape[0] > 5:
            most[0] = 5
            raise Resize
        return reply

    server.cheat = refuse_large
    client_layers(private)[0].link.fit = lambda name, shape, *_: min(shape[0], most[0])
    assert torch.equal(private(x), simulated(bundle, x))


def test_a_copy_or_a_pickle_has_no_secret_and_sets_up_afresh(requests_of, x):
    private = pcmm.convert(network(), compact=True, **BITS)
    link = client_layers(private)[0].link
    before, expected = pickle.dumps(link), private(x)
    assert pickle.dumps(link) == before
    torch.save(private, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (copy.deepcopy(private), saved):
        log = requests_of(twin, once_too=True)
        assert torch.equal(twin(x), expected)
        assert [name for name, _ in log] == ["0"] * 3 + ["3"] * 3


def test_a_pickle_is_still_held_to_the_manifest(bundle, x):
    loaded = pcmm.load(bundle, model=network(), evaluator=pcmm.Evaluator(bundle))
    private = pickle.loads(pickle.dumps(loaded))
    server = client_layers(private)[0].link.transport = Server(bundle)
    server.change_a_weight("0")
    with pytest.raises(pcmm.ServerError, match=STOPPED):
        private(x)


def test_tied_layers_have_their_own_secrets():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    private = pcmm.convert(model, compact=True)
    private(torch.ones(3))
    first, second = client_layers(private)[0].link.compact.keys.values()
    assert first is not second


def test_threads_share_one_set_up(bundle):
    private, server = client(bundle, compact=True)
    inputs = [torch.randn(2, 2, 5) for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(private, inputs))
    assert all(torch.equal(y, simulated(bundle, x)) for x, y in zip(inputs, results, strict=True))
    assert server.kinds().count("i") == 2
    assert len(server.log) == 2 * (2 + len(inputs))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("compact", ["auto", True])
def test_a_fork_never_repeats_its_parents_randomness(bundle, x, tmp_path, compact):
    private, server = client(bundle, compact=compact)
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
        assert torch.equal(private(x), simulated(bundle, x))
