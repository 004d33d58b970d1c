"""Threads that share a layer and a key, and processes that inherit them."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import pcmm_torch as pcmm
from pcmm_torch._io.container import peek
from tests.isolation import isolated

THREADS = 12


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def in_threads(work):
    start = threading.Barrier(THREADS)

    def run(index):
        start.wait()
        return work(index)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def first_points(data):
    """Each ciphertext's C1, which is its randomness times the generator."""
    points = peek(data).array("points").reshape(-1, 2, 33)
    return [point.tobytes() for point in points[:, 0]]


def test_threads_share_a_new_layer_and_key_on_any_backend(eager_switching):
    key, backends = pcmm.SecretKey.generate(), [b for b in pcmm.backends() if b != "miracl"]
    stack = nn.Sequential(
        pcmm.EncryptedConv(1, 2, 3, padding=1), nn.Flatten(), pcmm.EncryptedLinear(32, 5)
    )
    inputs = torch.rand(THREADS, 3, 2, 1, 4, 4)

    def round_trips(index):
        with pcmm.use_backend(backends[index % len(backends)]):
            requests = [key.public_key.encrypt(x, max_abs=1.0, bits=6) for x in inputs[index]]
            replies = [stack(request).to_bytes() for request in requests]
            results = [key.decrypt(pcmm.EncryptedTensor.from_bytes(reply)) for reply in replies]
        return torch.stack(results), [request.to_bytes() for request in requests] + replies

    results, messages = zip(*in_threads(round_trips), strict=True)
    alone = key.decrypt(stack(key.public_key.encrypt(inputs.flatten(0, 2), max_abs=1.0, bits=6)))
    assert torch.equal(torch.cat(results).flatten(0, 1), alone)
    points = [point for some in messages for data in some for point in first_points(data)]
    assert len(set(points)) == len(points)


def test_threads_share_a_converted_model(eager_switching):
    model = nn.Sequential(nn.Linear(9, 7), nn.ReLU(), nn.Linear(7, 3))
    private, inputs = pcmm.convert(model), torch.randn(THREADS, 4, 9)
    results = in_threads(lambda index: private(inputs[index]))
    assert torch.equal(torch.stack(results), pcmm.convert(model, simulate=True)(inputs))


def decrypt_while_the_table_grows():
    key = pcmm.SecretKey.generate()

    def round_trips(index):
        values = [[2**bits, -(2**bits), index] for bits in range(4 + index % 3, 33, 3)]
        encrypted = [key.public_key.encrypt(row, max_abs=row[0]) for row in values]
        return [key.decrypt(enc).tolist() for enc in encrypted] == values

    assert all(in_threads(round_trips))


def test_threads_decrypt_while_the_logarithm_table_is_replaced():
    isolated(decrypt_while_the_table_grows)


class Products:
    """A data set whose every item is a request and its reply, made under the same seeds."""

    def __init__(self, public_key, plan):
        self.public_key, self.plan = public_key, plan

    def __len__(self):
        return 4

    def __getitem__(self, index):
        torch.manual_seed(0)
        np.random.seed(0)
        torch.set_num_threads(2)
        request = self.public_key.encrypt(np.ones((40, 64), np.int8))
        return request, self.plan @ request, pcmm.SecretKey.generate().public_key


def load_in_workers(method):
    key, weights = pcmm.SecretKey.generate(), torch.randint(-127, 128, (16, 40))
    products = Products(key.public_key, pcmm.Plan.compile(weights))
    items = [products[0]]  # the parent has drawn randomness and run threads before it forks
    context = multiprocessing.get_context(method)
    loader = DataLoader(products, None, num_workers=2, multiprocessing_context=context)
    for _ in range(2 if method == "fork" else 1):  # each epoch forks from the same state again
        items += loader
    items.append(products[0])
    points = [point for item in items for x in item[:2] for point in first_points(x.to_bytes())]
    assert len(set(points)) == len(points)
    assert len({item[2] for item in items}) == len(items)
    for _, reply, _ in items:
        assert torch.equal(key.decrypt(reply), weights @ torch.ones(40, 64).long())


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers_compute_and_never_repeat_randomness(method):
    isolated(load_in_workers, method)
