"""Keys that the tests share, and a whole exchange in which only bytes change hands."""

import functools

import torch

from pcmm_torch import packed


@functools.cache
def key_for(scheme, owner=0):
    return packed.SecretKey.generate(scheme)


def sent(message):
    return type(message).from_bytes(message.to_bytes())


def exchange(job, a, b, scheme="bfv", *, vector_owner=None, server=None):
    key = key_for(scheme)
    public_key, server = sent(key.public_key), sent(server or job)
    left = sent(job.encrypt_left(a, public_key))
    right = sent(sent(vector_owner or job).encrypt_right(b, public_key))
    product = server.multiply(left, right, sent(key.evaluation_key(server)))
    return job.decrypt(sent(product), key)


def integers(*shape):
    return torch.randint(-127, 128, shape)


def assert_right(found, expected, scheme):
    """Exact on BFV, and within 1e-3 of the largest entry on CKKS."""
    expected = torch.as_tensor(expected)
    assert found.shape == expected.shape
    if scheme == "bfv":
        assert torch.equal(found, expected.to(found.dtype))
    else:
        assert (found - expected).abs().max() <= 1e-3 * max(expected.abs().max(), 1)
