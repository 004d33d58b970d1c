"""However a request is cut, the joined reply is the one that a single machine gives."""

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch import paillier
from pcmm_torch._server.cluster import Split
from pcmm_torch._server.models import LocalEngine
from tests.server.parties import integers

LAYERS = {
    "linear": (lambda: nn.Linear(6, 5), [(6,), (1, 6), (2, 6), (7, 6), (2, 1, 6), (2, 3, 6)]),
    "one row": (lambda: nn.Linear(6, 1), [(6,), (2, 6)]),
    "conv": (lambda: nn.Conv2d(2, 5, 2, padding=1), [(2, 3, 3), (2, 2, 3, 3), (4, 2, 2, 2)]),
    "grouped": (lambda: nn.Conv1d(8, 12, 2, groups=4), [(8, 3), (2, 8, 3)]),
    "transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2), [(1, 4, 3), (3, 4, 2)]),
}


def check_splits(layer, shapes, key, folder):
    pcmm.export(pcmm.convert(nn.Sequential(layer)), folder / "layer.pcmm")
    evaluator = pcmm.Evaluator(folder / "layer.pcmm")
    engine, facts = LocalEngine(evaluator), evaluator._manifest.layer("0")
    for shape in shapes:
        request = key.public_key.encrypt(integers(*shape) / 100, max_abs=2).to_bytes()
        expected = pcmm.EncryptedTensor.from_bytes(engine.answer("0", request))
        for parts in (1, 2, 3):
            split = Split(facts, request, parts)
            assert len(split.shards) <= parts
            reply = split.join([engine.answer("0", *shard) for shard in split.shards])
            got = pcmm.EncryptedTensor.from_bytes(reply)
            assert repr(got) == repr(expected)  # the shape, dtype, scale, bound and key
            assert torch.equal(key.decrypt(got), key.decrypt(expected))


@pytest.mark.parametrize("kind", LAYERS)
def test_shards_join_to_the_whole(kind, key, tmp_path):
    check_splits(LAYERS[kind][0](), LAYERS[kind][1], key, tmp_path)


@pytest.mark.parametrize("kind", LAYERS)
def test_compact_requests_and_their_set_up_are_cut_and_joined_too(kind, tmp_path):
    model = nn.Sequential(LAYERS[kind][0]())
    pcmm.export(pcmm.convert(model), bundle := tmp_path / "layer.pcmm")
    evaluator = pcmm.Evaluator(bundle)

    def in_shards(name, x):
        split = Split(evaluator._manifest.layer(name), x.to_bytes(), 3)
        replies = [LocalEngine(evaluator).answer(name, *shard) for shard in split.shards]
        return type(x).from_bytes(split.join(replies))

    private = pcmm.load(bundle, model=model, evaluator=in_shards, compact=True)
    simulated = pcmm.load(bundle, model=model, simulate=True)
    for x in map(torch.randn, LAYERS[kind][1]):
        assert torch.equal(private(x), simulated(x))


def test_paillier_is_cut_by_the_same_code(tmp_path):
    key = paillier.SecretKey.generate(bits=2048)
    check_splits(nn.Linear(6, 5), [(6,), (4, 6)], key, tmp_path)


def test_a_batch_is_cut_by_samples_and_one_sample_by_rows(bundle, key):
    layer = pcmm.Evaluator(bundle)._manifest.layer("3")
    one, many = (key.public_key.encrypt(integers(count, 36)).to_bytes() for count in (1, 5))
    assert [shard.rows for shard in Split(layer, one, 2).shards] == [range(2), range(2, 5)]
    shards = Split(layer, many, 2).shards
    assert [len(pcmm.EncryptedTensor.from_bytes(shard.request)) for shard in shards] == [2, 3]
