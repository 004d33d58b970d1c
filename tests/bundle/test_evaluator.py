"""The server half, against torch's own products on the stored integers."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm

LAYERS = {
    "linear": (lambda: nn.Linear(6, 5, bias=False), (3, 6)),
    "conv": (lambda: nn.Conv2d(2, 5, 3, stride=2, padding=1, bias=False), (2, 2, 5, 5)),
    "grouped": (lambda: nn.Conv1d(6, 9, 2, groups=3, bias=False), (2, 6, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 5, 3, stride=2, bias=False), (1, 2, 3, 3)),
    "both": (lambda: nn.ConvTranspose1d(6, 6, 3, groups=3, bias=False), (2, 6, 4)),
}


@pytest.fixture(scope="module")
def key():
    return pcmm.SecretKey.generate()


@pytest.fixture(params=LAYERS)
def case(request, tmp_path, key):
    """An evaluator of one layer, a request, and the integers that its reply must hold."""
    make, shape = LAYERS[request.param]
    module = make().double()
    pcmm.export(pcmm.convert(module), tmp_path / "b")
    evaluator = pcmm.Evaluator(tmp_path / "b")
    module.weight.data = torch.from_numpy(evaluator._kernels["model"].weights).double()
    x = torch.randint(-2047, 2048, shape)
    return evaluator, key.public_key.encrypt(x, max_abs=2047), module(x.double()).long()


def test_the_reply_is_exact_and_as_the_manifest_foretells(case, key):
    evaluator, request, expected = case
    reply = pcmm.EncryptedTensor.from_bytes(evaluator("model", request).to_bytes())
    assert torch.equal(key.decrypt(reply), expected)
    layer = evaluator._manifest.layer("model")
    assert reply.bound == layer.output_bound == layer.reply_bound(layer.input_bound)
    assert reply.shape == layer.output_shape(request.shape)
    assert reply.numel() == layer.reply_values(request.shape) <= layer.footprint(request.shape)
    additions = evaluator._kernels["model"].additions(request.shape)
    assert additions <= layer.work(request.shape) <= 2 * additions


@pytest.mark.parametrize("count", [1, 2, 100])
def test_blocks_of_rows_join_to_the_whole_reply(case, key, count):
    evaluator, request, expected = case
    layer = evaluator._manifest.layer("model")
    blocks = layer.row_blocks(count)
    assert min(count, 2) <= len(blocks) <= count
    parts = [evaluator._block("model", rows, request) for rows in blocks]
    assert torch.equal(key.decrypt(torch.cat(parts, -layer.geometry.sample_dims)), expected)


def test_threads_and_pickled_copies_give_the_same(bundle, key):
    evaluator = pcmm.Evaluator(bundle)
    request = key.public_key.encrypt(torch.randint(9, (2, 100)), max_abs=9)
    with ThreadPoolExecutor(4) as pool:
        evaluators = [evaluator] * 7 + [pickle.loads(pickle.dumps(evaluator))]
        replies = list(pool.map(lambda evaluate: key.decrypt(evaluate("4", request)), evaluators))
    assert all(torch.equal(reply, replies[0]) for reply in replies)


def test_bad_requests_are_refused_with_the_reason(bundle, key):
    evaluator, x = pcmm.Evaluator(bundle), torch.ones(2, 7, dtype=torch.int8)
    request = key.public_key.encrypt(x)
    with pytest.raises(ValueError, match=r"no layer '\.\./x\\x1b'. Its layers are '0', '4'"):
        evaluator("../x\x1b", request)
    with pytest.raises(ValueError, match=r"layer '4'.*\(2, 7\).*\(\.\.\., 100\)"):
        evaluator("4", request)
    with pytest.raises(TypeError, match="takes an EncryptedTensor"):
        evaluator("4", x)
    with pytest.raises(ValueError, match="not a block"):
        evaluator._block("4", range(2, 99), key.public_key.encrypt(x.new_ones(100)))
