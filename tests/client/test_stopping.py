"""A server that cheats: every other reply is an error, and the model stops for good."""

import copy
import os
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch import _native
from pcmm_torch._elgamal.points import P256
from pcmm_torch._torch.surgery import client_layers
from tests.client.servers import (
    BITS,
    STOPPED,
    Server,
    add_g,
    client,
    network,
    simulated,
    swap,
    with_points,
)
from tests.release.golden import FILES


@pytest.fixture
def bundle(small_bundle):
    return small_bundle


@pytest.fixture
def x():
    return torch.randn(2, 2, 5)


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
    "changes a byte": lambda server, request, reply: reply.from_bytes(
        reply.to_bytes()[:-1] + bytes([reply.to_bytes()[-1] ^ 1])
    ),
}


def at_turn(server, turn, cheat):
    """Have the server cheat in that one of its replies, counted from 1."""
    server.cheat = lambda _, *both: cheat(server, *both) if len(server.log) == turn else both[1]


def stops(private, *inputs):
    with pytest.raises(pcmm.ServerError, match=STOPPED) as caught:
        private(*inputs)
    return caught.value


@pytest.mark.parametrize("compact", ["auto", True])
@pytest.mark.parametrize("layer", ["0", "3"])
@pytest.mark.parametrize("cheat", [*CHEATS, "changes a weight"])
def test_any_other_reply_ends_the_model_with_one_error(bundle, x, cheat, layer, compact):
    private, server = client(bundle, compact=compact)
    private(x)
    if cheat in CHEATS:
        server.cheat = lambda name, *r: CHEATS[cheat](server, *r) if name == layer else r[1]
    else:
        server.change_a_weight(layer)
    first = stops(private, x)
    assert isinstance(first, pcmm.DecryptionError)
    assert first.__context__ is None
    asked, server.evaluator, server.cheat = len(server.log), pcmm.Evaluator(bundle), lambda *r: r[2]
    assert (str(stops(private, x)), len(server.log)) == (str(first), asked)
    assert not client_layers(private)[0].link.compact.keys


@pytest.mark.parametrize("layer", ["0", "3"])
def test_a_weight_that_is_wrong_from_the_start_is_noticed_with_no_option(bundle, x, layer):
    server = Server(bundle)
    server.change_a_weight(layer, 7)
    stops(pcmm.load(bundle, model=network(), evaluator=server), x)


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_every_altered_reply_is_an_error(bundle, count):
    """The first call has each image and first sample, and the second each set-up."""
    random = np.random.default_rng(0)

    def negate(decoded, index):
        decoded[index] = _native.negate(P256.job(), decoded[index])

    def add_another(decoded, index):
        decoded[index] = _native.add(P256.job(), decoded[index], decoded[index - 1])

    def lose(decoded, index):
        decoded[index] = 0

    changes = [add_g, negate, add_another, lose, lambda decoded, i: swap(decoded, i, i - 1)]
    inputs = [torch.randn(1, 2, 5), torch.randn(200, 2, 5)]
    private, server = client(bundle)
    for x in inputs:
        private(x)
    assert server.kinds() == "iCiCCCCC"
    for trial in range(count):
        private, server = client(bundle)
        change = changes[trial // 8 % len(changes)]

        def cheat(server, request, reply, change=change):
            index = random.integers(reply.numel())
            return with_points(reply, lambda decoded: change(decoded, index))

        turn = trial % 8 + 1
        at_turn(server, turn, cheat)
        if turn > 4:
            private(inputs[0])
        stops(private, inputs[turn > 4])


@pytest.mark.parametrize("turn", range(1, 7))
@pytest.mark.parametrize("cheat", ["adds G", "sends nothing"])
def test_the_requests_of_a_pass_do_not_show_which_reply_failed(bundle, x, turn, cheat):
    private, honest = client(bundle, compact=True)
    private(x)
    private, server = client(bundle, compact=True)
    at_turn(server, turn, CHEATS[cheat])
    stops(private, x)
    assert server.shapes() == honest.shapes()


def test_later_layers_get_zeros_and_never_a_forged_result(bundle, x):
    private, server = client(bundle)
    seen = []
    private[3].register_forward_hook(lambda module, inputs, output: seen.append(output))
    at_turn(server, 2, CHEATS["adds G"])
    stops(private, x)
    assert torch.equal(seen[0], private[3].bias.expand(2, 3))


@pytest.mark.parametrize("error", [pcmm.ServerError, pcmm.ModelChangedError, ZeroDivisionError])
def test_the_error_outranks_whatever_the_transport_raises_after_it(bundle, x, error):
    private, server = client(bundle)

    def cheat(name, request, reply):
        if name == "3":
            raise error("later")
        return with_points(reply, add_g)

    server.cheat = cheat
    assert type(stops(private, x)) is type(stops(private, x))


class Picky(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 2, bias=False), nn.Linear(2, 2)

    def forward(self, x):
        y = self.first(x)
        if x.any() and not y.any():
            raise ArithmeticError("all zeros")
        return self.second(y)


def test_an_error_that_the_zeros_cause_in_the_model_is_outranked_and_cuts_no_request(tmp_path):
    pcmm.export(pcmm.convert(Picky(), **BITS), bundle := tmp_path / "picky.pcmm")
    server = Server(bundle)
    at_turn(server, 2, CHEATS["adds G"])
    stops(pcmm.load(bundle, model=Picky(), evaluator=server), torch.ones(1, 3))
    assert server.kinds() == "iCiC"


def keys():
    paillier = pytest.importorskip("pcmm_torch.paillier")
    return {
        "compact": {},
        "ordinary": {"compact": False},
        "paillier": {"key": paillier.SecretKey.load(FILES / "0.1.0" / "paillier" / "secret")},
    }


@pytest.mark.parametrize("kind", ["compact", "ordinary", "paillier"])
def test_every_kind_of_key_stops_and_so_do_earlier_and_later_copies(bundle, x, kind):
    private, server = client(bundle, **keys()[kind])
    earlier, other = copy.deepcopy(private), client(bundle, **keys()[kind])[0]
    server.cheat = lambda name, request, reply: request
    stops(private, x)
    asked, server.cheat = len(server.log), lambda name, request, reply: reply
    for twin in (private, earlier, copy.deepcopy(private), copy.copy(private)):
        stops(twin, x)
    assert len(server.log) == asked
    assert torch.equal(other(x), simulated(bundle, x))


def test_an_ordinary_reply_that_does_not_decrypt_stops_the_model(bundle, x):
    private, server = client(bundle, compact=False)
    at_turn(server, 1, lambda server, request, reply: with_points(reply, lambda p: swap(p[0])))
    stops(private, x)
    stops(private, x)
    assert server.kinds() == "oo"


def test_a_pickle_of_a_stopped_model_is_stopped(x):
    private = pcmm.convert(network(), **BITS)
    link = client_layers(private)[0].link
    honest, link.transport = link.transport, lambda name, request: None
    stops(private, x)
    link.transport = honest
    stops(pickle.loads(pickle.dumps(private)), x)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_reply_that_fails_in_a_fork_stops_the_parent(bundle, x):
    private, server = client(bundle)
    private(x)
    if not (child := os.fork()):
        try:
            server.cheat = lambda name, request, reply: None
            private(x)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    asked = len(server.log)
    stops(private, x)
    assert len(server.log) == asked


def test_a_pass_in_another_thread_goes_on_to_its_end_and_gives_no_result(bundle, x):
    private, server = client(bundle)
    private(x)
    waiting, failed, errors = threading.Event(), threading.Event(), []

    def cheat(name, request, reply):
        if threading.current_thread() is threading.main_thread():
            return None
        waiting.set()
        assert failed.wait(60)
        return reply

    server.cheat = cheat
    thread = threading.Thread(target=lambda: errors.append(stops(private, x[:1])))
    thread.start()
    assert waiting.wait(60)
    stops(private, x)
    failed.set()
    thread.join()
    assert len(errors) == 1
    assert server.shapes()[-1] == ("3", (1, 12))


@pytest.mark.parametrize("turn", range(1, 7))
def test_a_lost_connection_is_no_bad_reply(bundle, x, turn):
    private, server = client(bundle, compact=True)

    def lose(*_):
        raise pcmm.ServerError("lost")

    at_turn(server, turn, lose)
    with pytest.raises(pcmm.ServerError, match="lost"):
        private(x)
    assert torch.equal(private(x), simulated(bundle, x))


@pytest.mark.parametrize("compact", ["auto", False])
@pytest.mark.parametrize("loss", [lambda data: data[:-1], lambda data: b"<html>Sign in"])
def test_bytes_that_are_cut_or_foreign_stop_no_model_through_an_evaluator(bundle, x, loss, compact):
    private, server = client(bundle, compact=compact)
    at_turn(server, 2, lambda server, request, reply: reply.from_bytes(loss(reply.to_bytes())))
    with pytest.raises(pcmm.ServerError, match="did not come whole"):
        private(x)
    assert torch.equal(private(x), simulated(bundle, x))


def test_a_limit_of_the_clients_own_stops_no_model():
    private = pcmm.convert(nn.ConvTranspose2d(1, 2, 5), compact=True, **BITS)
    x = torch.ones(1, 1, 12, 12)
    expected = private(x)
    pcmm.set_limits(max_elements=5000)
    try:
        with pytest.raises(pcmm.FormatError, match="max_elements"):
            private(x)
    finally:
        pcmm.set_limits(max_elements=None)
    assert torch.equal(private(x), expected)


def test_a_set_up_that_failed_is_not_sent_again_in_its_pass(tmp_path):
    model, logs = nn.Sequential(*[nn.Linear(3, 3)] * 3), []
    pcmm.export(pcmm.convert(model, **BITS), bundle := tmp_path / "thrice.pcmm")
    for cheats in (False, True):
        server = Server(bundle)
        private = pcmm.load(bundle, model=model, evaluator=server, compact=True, cache=False)
        if cheats:
            at_turn(server, 2, CHEATS["adds G"])
            stops(private, torch.ones(1, 3))
        else:
            private(torch.ones(1, 3))
        logs.append(server.shapes())
    assert logs[0] == logs[1]
