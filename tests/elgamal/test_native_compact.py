"""The native side of compact ciphertexts, against a server that works in Python's integers."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pcmm_torch import _native
from pcmm_torch._elgamal.compact import generators
from pcmm_torch._elgamal.points import P256
from tests.elgamal.integers import combination

BOUND = 2**16
LINEAR = np.zeros((1, 1), np.int64)


def answer_by_taps(weights, points):
    """The reply to samples in the shape of a set-up, as (samples, outputs, taps, 8)."""
    outputs, _, taps = weights.shape
    reply = np.empty((len(points), outputs, taps, 8), np.uint64)
    for sample, output, tap in np.ndindex(reply.shape[:-1]):
        reply[sample, output, tap] = combination(weights[output, :, tap], points[sample])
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

    def __init__(self, weights, backend=None, threads=1, form="set up"):
        backend = backend or _native.backends()[0]
        self.weights = np.array(weights)
        self.job = _native.Job(backend, threads)
        self.key = _native.CompactKey()
        self.table = self.key.table(backend)
        self.logs = _native.LogTable(self.job, self.table, 14)
        self.layer = _native.LayerKey(self.weights.shape[1])
        g = generators(P256, self.weights.shape[1])
        image = answer_by_taps(self.weights, g[None]).reshape(-1, 8)
        self.g, self.image = (
            _native.FixedPoints(self.job, p, form == "tables") for p in (g, image)
        )
        self.masks, self.unmasks = self.g, self.image
        if form == "set up":
            self.join(answer_by_taps(self.weights, self.limbs()))

    def limbs(self, bits=12):
        return self.layer.mask_limbs(self.job, self.table, self.g, bits)

    def join(self, reply, bound=2**20):
        self.layer.join_limbs(self.job, self.table, self.logs, self.image, reply, bound)
        self.masks = self.unmasks = self.layer

    def mask(self, values):
        return _native.mask(self.job, self.table, self.masks, np.array(values), BOUND)

    def unmask(self, nonces, reply, sources=LINEAR, bound=BOUND):
        return _native.unmask(
            self.job, self.table, self.logs, self.unmasks, nonces, reply, sources, bound
        )

    def product(self, values, sources=LINEAR, bound=BOUND):
        points, nonces = self.mask(values)
        return self.unmask(nonces, answer(self.weights, points, sources), sources, bound)


SMALL = [[[1], [2]], [[3], [-1]]]
PAIR = [[[5], [7]]]


@pytest.fixture(params=["plain", "tables", "set up"])
def form(request):
    return request.param


@pytest.fixture
def holder(form):
    return Holder(SMALL, form=form)


def test_a_linear_layer_is_exact_with_zero_and_equal_rows(backend, form):
    weights = np.array([[3, -7, 1], [0, 0, 0], [3, -7, 1], [-3, 7, -1], [0, 1, 0]])
    values = np.array([[100, -127, 0], [0, 0, 0], [-1, 1, 3000]])
    holder = Holder(weights[..., None], backend, form=form)
    for batch in (values, values[:1], values[1:2]):
        assert np.array_equal(holder.product(batch[..., None])[..., 0], batch @ weights.T)


def test_a_convolution_is_exact_with_padding_and_two_threads(backend, form):
    draw = np.random.default_rng(0)
    weights, values = draw.integers(-2, 3, (2, 2, 3)), draw.integers(-99, 99, (3, 2, 25))
    sources = np.vstack([draw.integers(-1, 25, (23, 3)), [[-1, -1, -1], [4, 4, 4]]])
    result = Holder(weights, backend, 2, form).product(values, sources)
    assert np.array_equal(result, np.einsum("oct,scpt->sop", weights, patches(values, sources)))


def test_hundreds_of_taps_sum_without_overflow():
    holder = Holder(np.ones((1, 1, 700), int), form="plain")
    holder.join(np.repeat(holder.limbs()[:, :, None], 700, axis=2))
    values = np.arange(-300, 400)
    assert holder.product(values[None, None], np.arange(700)[None]).item() == values.sum()


@pytest.mark.parametrize("limb_bits", [2, 3, 8, 13, 16, 31])
def test_limbs_of_any_width_lie_within_their_bound_and_add_up(limb_bits):
    holder = Holder(np.eye(2, dtype=int)[..., None], form="plain")
    limbs = holder.limbs(limb_bits)
    assert limbs.shape == (256 // limb_bits + 1, 2, 8)
    holder.logs = _native.LogTable(holder.job, holder.table, 17)
    holder.join(limbs[:, :, None].copy(), 2 ** (limb_bits - 1))
    assert holder.product(PAIR).tolist() == PAIR


def test_results_at_the_bound_are_found_and_those_past_it_are_refused(holder):
    assert holder.product([[[5], [7]], [[-5], [-7]]], bound=19).tolist() == [
        [[19], [8]],
        [[-19], [-8]],
    ]
    for sign in (1, -1):
        with pytest.raises(_native.NoLogarithmError):
            holder.product(sign * np.array(PAIR), bound=18)


def test_no_two_masks_are_alike(holder):
    zeros = np.zeros((3, 2, 4), int)
    points = np.concatenate([holder.mask(zeros)[0], holder.mask(zeros)[0]]).reshape(-1, 8)
    assert len(np.unique(points, axis=0)) == len(points)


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
    generator = generators(P256, 1)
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


def test_nonces_serve_once_and_only_their_own_keys(holder):
    points, nonces = holder.mask(PAIR)
    reply = answer(holder.weights, points)
    with pytest.raises(ValueError, match="another key"):
        Holder(SMALL).unmask(nonces, reply)
    assert holder.unmask(nonces, reply).tolist() == [[[19], [8]]]
    with pytest.raises(_native.WipedError):
        holder.unmask(nonces, reply)


def test_a_failed_set_up_teaches_the_key_nothing_and_takes_no_second_reply():
    holder = Holder(SMALL, form="plain")
    reply = answer_by_taps(holder.weights, holder.limbs())
    with pytest.raises(_native.NoLogarithmError):
        holder.join(reply[:, ::-1].copy())
    with pytest.raises(ValueError, match="no request"):
        holder.join(reply)
    holder.masks = holder.unmasks = holder.layer
    with pytest.raises(ValueError, match="not set up yet"):
        holder.product(PAIR)


def test_set_up_runs_once_and_in_order():
    reply = np.zeros((22, 2, 1, 8), np.uint64)
    fresh, ready = Holder(SMALL, form="plain"), Holder(SMALL)
    for holder in (fresh, ready):
        with pytest.raises(ValueError, match="no request"):
            holder.join(reply)
    with pytest.raises(ValueError, match="set up already"):
        ready.limbs()
    for limb_bits in (1, 32):
        with pytest.raises(ValueError, match="2 to 31 bits"):
            fresh.limbs(limb_bits)
    fresh.limbs(13)
    with pytest.raises(ValueError, match="not of shape"):
        fresh.join(reply)
    with pytest.raises(ValueError, match="does not fit the image"):
        fresh.join(reply[:20, :1].copy())


def test_arrays_that_do_not_fit_are_refused(holder):
    with pytest.raises(ValueError, match=r"not of shape|fewer points"):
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
    values, generator = np.array(PAIR), _native.BaseTable(_native.backends()[0])
    with pytest.raises(ValueError, match="need the table of a CompactKey"):
        _native.mask(holder.job, generator, holder.masks, values, BOUND)
    with pytest.raises(ValueError, match="only for compact"):
        _native.multiply_base(holder.job, holder.table, np.ones(32, np.uint8))
    with pytest.raises(ValueError, match="only for compact"):
        _native.encrypt(holder.job, holder.table, generator, values, BOUND)
    holder.logs = _native.LogTable(holder.job, generator, 8)
    with pytest.raises(ValueError, match="another base"):
        holder.product(PAIR)


def test_threads_share_keys_and_tables(form):
    holder = Holder(np.eye(2, dtype=int)[..., None], form=form)
    values = np.arange(400).reshape(-1, 2, 1)

    def round_trip(_):
        points, nonces = holder.mask(values)
        return np.array_equal(holder.unmask(nonces, points), values)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(round_trip, range(6)))


def test_no_secret_can_be_pickled_or_copied(holder):
    for secret in (holder.key, holder.table, holder.logs, holder.layer, holder.mask(PAIR)[1]):
        for duplicate in (copy.copy, copy.deepcopy, pickle.dumps, lambda x: pickle.dumps(x, 0)):
            with pytest.raises(TypeError, match="cannot be pickled or copied"):
                duplicate(secret)
