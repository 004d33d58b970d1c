"""Encrypted tensors as bytes: the layout, what it hides, and what it refuses."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.nn.functional as F
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

import pcmm_torch as pcmm
from pcmm_torch._io.container import pack, peek
from pcmm_torch._tensor.tensor import read_header

KEY = pcmm.SecretKey.generate()
encrypt = KEY.public_key.encrypt


def points(enc):
    return safetensors.numpy.load(enc.to_bytes())["points"]


def rewritten(enc, fields=(), **arrays):
    """The tensor's bytes with other content under a correct checksum."""
    data = enc.to_bytes()
    fields = peek(data).fields | dict(fields)
    return pack("pcmm.tensor", 1, fields, safetensors.numpy.load(data) | arrays)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_a_tensor_comes_back_from_bytes_a_file_and_a_pickle(shape, tmp_path):
    enc = encrypt(torch.rand(shape).double(), max_abs=1 + torch.rand(shape[-1:]))
    enc.save(tmp_path / "x.enc")
    assert read_header(enc.to_bytes()) == ("ec-elgamal-p256", shape, 2047, 256, False)
    for back in (
        pcmm.EncryptedTensor.from_bytes(enc.to_bytes()),
        pcmm.EncryptedTensor.load(tmp_path / "x.enc"),
        pickle.loads(pickle.dumps(enc)),
        copy.deepcopy(enc),
    ):
        torch.testing.assert_close(KEY.decrypt(back), KEY.decrypt(enc), rtol=0, atol=0)
        assert back.to_bytes() == enc.to_bytes()


def test_openssl_finds_c2_to_be_the_secret_times_c1_for_a_zero():
    ((c1, c2),) = points(encrypt([0], max_abs=1))
    secret = pem.load_pem_private_key(KEY.to_bytes(), None)
    c1 = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), c1.tobytes())
    assert secret.exchange(ec.ECDH(), c1) == c2[1:].tobytes()


def test_whatever_was_computed_leaves_with_fresh_points():
    enc = encrypt([3, 4], max_abs=5)
    result = F.pad(torch.cat([enc, enc, 0 * enc, enc - enc]), (1, 1))
    seen = np.concatenate([points(enc), points(result), points(pickle.loads(pickle.dumps(result)))])
    seen = seen.reshape(-1, 33)
    assert len(np.unique(seen, axis=0)) == len(seen)
    assert seen.any(axis=1).all()


@pytest.mark.parametrize(
    "identity", [lambda x: x * 1, lambda x: x + 0, lambda x: x[:], lambda x: [[1]] @ x]
)
def test_a_computation_that_changes_nothing_does_not_show_it(identity):
    enc = encrypt([3], max_abs=5)
    assert not np.array_equal(points(identity(enc)), points(enc))


def test_a_computed_bound_is_written_as_a_power_of_two():
    result = torch.tensor([[3, -8]]) @ encrypt([1, 1], max_abs=5)
    back = pcmm.EncryptedTensor.from_bytes(result.to_bytes())
    assert (result.bound, back.bound, KEY.decrypt(back).item()) == (55, 64, -5)


@pytest.mark.parametrize(
    ("fields", "arrays", "message"),
    [
        ({"bound": str(2**40 + 1)}, {}, "'bound'"),
        ({"bound": "-1"}, {}, "'bound'"),
        ({"dtype": "int8"}, {}, "'dtype'"),
        ({"public_key": "02" + "ff" * 32}, {}, "'public_key'"),
        ({"public_key": "00" * 33}, {}, "'public_key'"),
        ({}, {"scale": np.array(np.nan)}, "'scale' is not positive"),
        ({}, {"scale": np.array(0.5)}, "'scale' is not 1"),
        ({}, {"scale": np.ones(3)}, "'scale' has shape"),
        ({}, {"points": np.zeros((2, 2, 32), np.uint8)}, "'points' has shape"),
        ({}, {"points": np.zeros(33, np.uint8)}, "'points' has shape"),
        ({}, {"points": np.tile(np.uint8([2] + [0] * 31 + [1]), (2, 2, 1))}, "point"),
    ],
)
def test_a_bad_field_is_named_even_under_a_good_checksum(fields, arrays, message):
    with pytest.raises(pcmm.FormatError, match=message):
        pcmm.EncryptedTensor.from_bytes(rewritten(encrypt([1, 2], max_abs=2), fields, **arrays))


def test_an_unknown_scheme_is_unsupported():
    with pytest.raises(pcmm.UnsupportedError, match="'lattice'"):
        pcmm.EncryptedTensor.from_bytes(rewritten(encrypt(1, max_abs=1), {"scheme": "lattice"}))


def test_an_understated_bound_fails_to_decrypt():
    enc = pcmm.EncryptedTensor.from_bytes(rewritten(encrypt([9], max_abs=9), {"bound": "8"}))
    with pytest.raises(pcmm.DecryptionError):
        KEY.decrypt(enc)
