"""The native side of compact ciphertexts, against a server that works in Python's integers."""

import copy
import os
import pickle
import threading

import numpy as np
import pytest

from pcmm_torch import _native
from pcmm_torch._elgamal.compact import hash_to_curve
from tests.elgamal.integers import combination

BOUND = 2**16
LINEAR = np.zeros((1, 1), np.int64)


def answer_request(weights, cipher):
    outputs, _, taps = weights.shape
    reply = np.empty((len(cipher), outputs, taps, 2, 8), np.uint64)
    for limb, output, tap, half in np.ndindex(reply.shape[:-1]):
        reply[limb, output, tap, half] = combination(weights[output, :, tap], cipher[limb, :, half])
    return reply


def patches(array, sources):
    """The array as (samples, channels, places, taps, ...), with zeros for padding."""
    return np.concatenate([array, np.zeros_like(array[:, :, :1])], axis=2)[:, :, sources]


def answer(weights, points, sources=LINEAR):
    taken = patches(points, sources)
    reply = np.empty((len(points), len(weights), len(sources), 8), np.uint64)
    for sample, output, place in np.ndindex(reply.shape[:-1]):
        terms = taken[sample, :, place].reshape(-1, 8)
        reply[sample, output, place] = combination(weights[output].ravel(), terms)
    return reply


class Holder:
    """The key holder of one layer, with weights of shape (outputs, channels, taps)."""

    def __init__(self, weights, backend=None, threads=1):
        backend = backend or _native.backends()[0]
        self.weights = np.array(weights)
        self.job = _native.Job(backend, threads)
        self.generator = _native.BaseTable(backend)
        self.generator_logs = _native.LogTable(self.job, self.generator, 14)
        self.key = _native.CompactKey()
        self.table = self.key.table(backend)
        self.logs = _native.LogTable(self.job, self.table, 12)
        self.layer = _native.LayerKey(self.weights.shape[1])

    def request(self, limb_bits=12):
        return self.layer.request(self.job, self.generator, limb_bits)

    def learn(self, reply, bound=2**20):
        self.layer.learn(self.job, self.generator, self.generator_logs, reply, bound)

    def set_up(self):
        self.learn(answer_request(self.weights, self.request()[1]))
        return self

    def mask(self, values):
        return _native.mask(self.job, self.table, self.layer, np.array(values), BOUND)

    def unmask(self, nonces, reply, sources=LINEAR, bound=BOUND):
        return _native.unmask(
            self.job, self.table, self.logs, self.layer, nonces, reply, sources, bound
        )

    def product(self, values, sources=LINEAR, bound=BOUND):
        points, nonces = self.mask(values)
        return self.unmask(nonces, answer(self.weights, points, sources), sources, bound)


SMALL = [[[1], [2]], [[3], [-1]]]
PAIR = [[[5], [7]]]


@pytest.fixture
def holder():
    return Holder(SMALL).set_up()


def test_a_linear_layer_is_exact_with_zero_and_equal_rows(backend):
    weights = np.array([[3, -7, 1], [0, 0, 0], [3, -7, 1], [-3, 7, -1], [0, 1, 0]])
    values = np.array([[100, -127, 0], [0, 0, 0], [-1, 1, 3000]])
    result = Holder(weights[..., None], backend).set_up().product(values[..., None])
    assert np.array_equal(result[..., 0], values @ weights.T)


def test_a_convolution_is_exact_with_padding_and_two_threads(backend):
    draw = np.random.default_rng(0)
    weights, values = draw.integers(-2, 3, (2, 2, 3)), draw.integers(-99, 99, (3, 2, 25))
    sources = np.vstack([draw.integers(-1, 25, (23, 3)), [[-1, -1, -1], [4, 4, 4]]])
    result = Holder(weights, backend, threads=2).set_up().product(values, sources)
    assert np.array_equal(result, np.einsum("oct,scpt->sop", weights, patches(values, sources)))


def test_hundreds_of_taps_sum_without_overflow():
    holder = Holder(np.ones((1, 1, 700), int))
    cipher = holder.request()[1]
    holder.learn(np.repeat(cipher[:, :, None], 700, axis=2))
    values = np.arange(-300, 400)
    assert holder.product(values[None, None], np.arange(700)[None]).item() == values.sum()


@pytest.mark.parametrize("limb_bits", [2, 3, 8, 13, 16, 31])
def test_limbs_of_any_width_lie_within_their_bound_and_add_up(limb_bits):
    holder = Holder(np.eye(2, dtype=int)[..., None])
    public_key, cipher = holder.request(limb_bits)
    assert len(public_key) == 33
    assert cipher.shape == (256 // limb_bits + 1, 2, 2, 8)
    holder.generator_logs = _native.LogTable(holder.job, holder.generator, 17)
    holder.learn(cipher[:, :, None].copy(), 2 ** (limb_bits - 1))
    assert holder.product(PAIR).tolist() == PAIR


def test_results_at_the_bound_are_found_and_those_past_it_are_refused(holder):
    assert holder.product([[[5], [7]], [[-5], [-7]]], bound=19).tolist() == [
        [[19], [8]],
        [[-19], [-8]],
    ]
    for sign in (1, -1):
        with pytest.raises(_native.NoLogarithmError):
            holder.product(sign * np.array(PAIR), bound=18)


def test_no_two_masks_or_set_up_keys_are_alike(holder):
    zeros = np.zeros((3, 2, 4), int)
    points = np.concatenate([holder.mask(zeros)[0], holder.mask(zeros)[0]]).reshape(-1, 8)
    assert len(np.unique(points, axis=0)) == len(points)
    fresh = Holder(SMALL)
    assert fresh.request()[0] != fresh.request()[0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_draws_its_own_nonces(holder):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, holder.mask(PAIR)[0].tobytes())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        theirs = pipe.read()
    os.waitpid(child, 0)
    ours = holder.mask(PAIR)[0].tobytes()
    assert len(theirs) == len(ours)
    assert theirs != ours


@pytest.mark.parametrize("fault", ["shifted", "swapped", "replayed", "reweighted", "infinite"])
def test_a_reply_that_is_not_the_product_is_refused(holder, fault):
    zeros = np.zeros((1, 2, 1), int)
    points, nonces = holder.mask(zeros)
    reply = answer(holder.weights, points)
    one = np.frombuffer((1).to_bytes(32, "big"), np.uint8)
    generator = _native.multiply_base(holder.job, holder.generator, one)
    altered = {
        "shifted": _native.add(holder.job, reply, np.broadcast_to(generator, reply.shape).copy()),
        "swapped": reply[:, ::-1].copy(),
        "replayed": answer(holder.weights, holder.mask(zeros)[0]),
        "reweighted": answer(holder.weights + 1, points),
        "infinite": np.zeros_like(reply),
    }[fault]
    with pytest.raises(_native.NoLogarithmError):
        holder.unmask(nonces, altered)
    with pytest.raises(_native.WipedError):
        holder.unmask(nonces, reply)


def commit(weights, bases):
    return np.array(
        [[combination(column, bases) for column in taps] for taps in weights.transpose(1, 2, 0)]
    )


def independent_bases(count):
    return hash_to_curve([bytes([index]) for index in range(count)], b"test")


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 2, 4), (2, 70, 1)])
def test_a_set_up_matches_the_commitments_to_its_weights_and_to_no_others(backend, shape):
    weights = np.random.default_rng(0).integers(-2, 3, shape)
    holder, bases = Holder(weights, backend, threads=2).set_up(), independent_bases(shape[0])
    assert holder.layer.matches(holder.job, bases, commit(weights, bases))
    for index in (0, -1):
        wrong = weights.copy()
        wrong.flat[index] += 1
        assert not holder.layer.matches(holder.job, bases, commit(wrong, bases))


def test_errors_in_two_taps_do_not_cancel():
    holder, bases = Holder([[[1, 2]]]).set_up(), independent_bases(1)
    assert not holder.layer.matches(holder.job, bases, commit(np.array([[[2, 1]]]), bases))


def test_commitments_may_be_infinite_equal_or_opposite(backend):
    weights = np.array([[0, 1, 1, -1, 2], [0, 0, 0, 0, 2], [0, 1, 1, -1, 2]])[..., None]
    holder, (first, second) = Holder(weights, backend).set_up(), independent_bases(2)
    for bases in ([first, second, first], [first, 0 * first, _native.negate(first)]):
        commitments = commit(weights, bases)
        assert holder.layer.matches(holder.job, np.array(bases), commitments)
        commitments[0] = first
        assert not holder.layer.matches(holder.job, np.array(bases), commitments)
    bases = independent_bases(3)
    assert not holder.layer.matches(holder.job, bases, 0 * commitments)
    with pytest.raises(ValueError, match="not of shape"):
        holder.layer.matches(holder.job, bases, commitments[1:])


def test_nonces_serve_once_and_only_their_own_keys(holder):
    points, nonces = holder.mask(PAIR)
    reply = answer(holder.weights, points)
    with pytest.raises(ValueError, match="another key"):
        Holder(SMALL).set_up().unmask(nonces, reply)
    assert holder.unmask(nonces, reply).tolist() == [[[19], [8]]]
    with pytest.raises(_native.WipedError):
        holder.unmask(nonces, reply)


def test_a_failed_set_up_wipes_the_layer_key():
    holder = Holder(SMALL)
    reply = answer_request(holder.weights, holder.request()[1])
    reply[3, 1, 0] = reply[3, 1, 0, ::-1].copy()
    with pytest.raises(_native.NoLogarithmError):
        holder.learn(reply)
    with pytest.raises(_native.WipedError):
        holder.request()


def test_set_up_runs_once_and_in_order(holder):
    reply = np.zeros((22, 2, 1, 2, 8), np.uint64)
    fresh = Holder(SMALL)
    for unready in (fresh, holder):
        with pytest.raises(ValueError, match="no request"):
            unready.learn(reply)
    with pytest.raises(ValueError, match="set up already"):
        holder.request()
    with pytest.raises(ValueError, match="not set up yet"):
        fresh.product(PAIR)
    for limb_bits in (1, 32):
        with pytest.raises(ValueError, match="2 to 31 bits"):
            fresh.request(limb_bits)
    fresh.request(13)
    with pytest.raises(ValueError, match="not of shape"):
        fresh.learn(reply)


def test_arrays_that_do_not_fit_are_refused(holder):
    with pytest.raises(ValueError, match="not of shape"):
        holder.mask([[[1], [2], [3]]])
    with pytest.raises(ValueError, match="beyond the bound"):
        holder.mask([[[1], [BOUND + 1]]])
    points, nonces = holder.mask(PAIR)
    for source in (1, -2):
        with pytest.raises(ValueError, match="neither a position"):
            holder.unmask(nonces, points, LINEAR + source)
    for reply, sources in [(points[:, :1], LINEAR), (points, np.zeros((1, 2), int))]:
        with pytest.raises(ValueError, match="not of shape"):
            holder.unmask(nonces, reply, sources)


def test_an_empty_batch_gives_an_empty_result(holder):
    assert holder.product(np.zeros((0, 2, 1), int)).shape == (0, 2, 1)


def test_the_public_and_the_secret_base_cannot_be_mixed_up(holder):
    values = np.array(PAIR)
    with pytest.raises(ValueError, match="need the table of a CompactKey"):
        _native.mask(holder.job, holder.generator, holder.layer, values, BOUND)
    with pytest.raises(ValueError, match="only for compact"):
        _native.multiply_base(holder.job, holder.table, np.ones(32, np.uint8))
    with pytest.raises(ValueError, match="only for compact"):
        _native.encrypt(holder.job, holder.table, holder.generator, values, BOUND)
    holder.logs = holder.generator_logs
    with pytest.raises(ValueError, match="another base"):
        holder.product(PAIR)


def test_wiping_a_key_wipes_all_that_derives_from_it(holder):
    points, nonces = holder.mask(PAIR)
    other = Holder(SMALL)
    holder.layer.wipe()
    other.key.wipe()
    for use in [
        lambda: holder.mask(PAIR),
        lambda: holder.unmask(nonces, points),
        holder.request,
        lambda: other.mask(PAIR),
        lambda: other.key.table("portable"),
        lambda: other.logs.bits,
        lambda: _native.LogTable(other.job, other.table, 8),
    ]:
        with pytest.raises(_native.WipedError):
            use()


def test_threads_share_keys_and_a_wipe_gives_them_an_error_and_no_wrong_result():
    holder = Holder(np.eye(2, dtype=int)[..., None]).set_up()
    values = np.arange(2000).reshape(-1, 2, 1)
    rounds, outcomes = threading.Semaphore(0), []

    def work():
        try:
            while True:
                points, nonces = holder.mask(values)
                outcomes.append(np.array_equal(holder.unmask(nonces, points), values))
                rounds.release()
        except _native.WipedError:
            outcomes.append("wiped")

    threads = [threading.Thread(target=work, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(4):
        assert rounds.acquire(timeout=60)
    holder.key.wipe()
    holder.layer.wipe()
    for thread in threads:
        thread.join()
    assert set(outcomes) == {True, "wiped"}
    assert outcomes.count("wiped") == len(threads)


def test_no_secret_can_be_pickled_or_copied(holder):
    for secret in (holder.key, holder.table, holder.logs, holder.layer, holder.mask(PAIR)[1]):
        for duplicate in (copy.copy, copy.deepcopy, pickle.dumps, lambda x: pickle.dumps(x, 0)):
            with pytest.raises(TypeError, match="cannot be pickled or copied"):
                duplicate(secret)
