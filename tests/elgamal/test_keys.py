"""Keys, their files, and what `encrypt` takes and `decrypt` gives."""

import copy
import pickle
import shutil
import stat
import subprocess

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

import pcmm_torch as pcmm

KEY = pcmm.SecretKey.generate()
encrypt = KEY.public_key.encrypt


def test_keys_are_standard_pem_and_the_secret_one_is_private(tmp_path):
    (tmp_path / "key.pem").touch(0o644)
    KEY.save(tmp_path / "key.pem")
    KEY.public_key.save(tmp_path / "key.pub.pem")
    assert stat.S_IMODE((tmp_path / "key.pem").stat().st_mode) == 0o600
    secret = pem.load_pem_private_key((tmp_path / "key.pem").read_bytes(), None)
    assert secret.public_key() == pem.load_pem_public_key((tmp_path / "key.pub.pem").read_bytes())
    enc = pcmm.PublicKey.load(tmp_path / "key.pub.pem").encrypt([5, -5], max_abs=5)
    assert pcmm.SecretKey.load(tmp_path / "key.pem").decrypt(enc).tolist() == [5, -5]


def test_a_password_is_needed_exactly_when_the_key_has_one():
    locked = KEY.to_bytes(password="pässword")
    assert pcmm.SecretKey.from_bytes(locked, password="pässword").public_key == KEY.public_key
    for data, password, message in [
        (locked, None, "protected by a password"),
        (locked, "other", "does not open"),
        (KEY.to_bytes(), "any", "has no password"),
    ]:
        with pytest.raises(pcmm.FormatError, match=message):
            pcmm.SecretKey.from_bytes(data, password=password)
    with pytest.raises(ValueError, match="empty"):
        KEY.to_bytes(password="")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_openssl_opens_a_locked_key_and_finds_its_password_stretched():
    def openssl(*arguments):
        command = ["openssl", *arguments]
        return subprocess.run(command, input=locked, capture_output=True, check=True).stdout

    locked = KEY.to_bytes(password="word")
    assert openssl("pkey", "-passin", "pass:word", "-pubout") == KEY.public_key.to_bytes()
    assert f":{600_000:06X}".encode() in openssl("asn1parse")


def test_the_wrong_kind_of_key_file_is_named():
    def pkcs8(key):
        return key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())

    for kind, data, message in [
        (pcmm.PublicKey, KEY.to_bytes(), "holds a secret key"),
        (pcmm.PublicKey, KEY.public_key.to_bytes()[:-40], "not a whole PEM"),
        (pcmm.SecretKey, KEY.public_key.to_bytes(), "holds a public key"),
        (pcmm.SecretKey, b"", "not a whole PEM"),
        (pcmm.SecretKey, pkcs8(ec.generate_private_key(ec.SECP384R1())), "secp384r1"),
        (pcmm.SecretKey, pkcs8(ed25519.Ed25519PrivateKey.generate()), "Ed25519"),
    ]:
        with pytest.raises(pcmm.FormatError, match=message):
            kind.from_bytes(data)


def test_only_the_public_key_can_be_pickled():
    assert pickle.loads(pickle.dumps(KEY.public_key)) == KEY.public_key
    assert not hasattr(KEY.public_key, "decrypt")
    assert copy.deepcopy(KEY).public_key == KEY.public_key
    with pytest.raises(TypeError, match="not pickled"):
        pickle.dumps(KEY)


def test_another_key_does_not_decrypt():
    with pytest.raises(pcmm.KeyMismatchError, match=KEY.public_key.fingerprint):
        pcmm.SecretKey.generate().decrypt(encrypt([1], max_abs=1))
    with pytest.raises(TypeError, match="takes an EncryptedTensor"):
        KEY.decrypt(torch.ones(2))


def test_encryption_ignores_torch_and_numpy_seeds():
    def seeded():
        torch.manual_seed(1)
        np.random.seed(1)
        return encrypt([0], max_abs=1).to_bytes()

    assert seeded() != seeded()


@pytest.mark.parametrize("bits", [2, 8, 12, 20])
def test_floats_are_rounded_to_the_stated_scale(bits):
    x = torch.cat([torch.rand(20) * 6 - 3, torch.tensor([3.0, -3.0, 0.0])])
    enc = encrypt(x, max_abs=3.0, bits=bits)
    assert (enc.bound, enc.scale) == (2 ** (bits - 1) - 1, 3.0 / (2 ** (bits - 1) - 1))
    assert torch.equal(KEY.decrypt(enc), ((x.double() / enc.scale).round() * enc.scale).float())


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (torch.ones(2, dtype=torch.float64), torch.float64),
        (torch.ones(2, dtype=torch.bfloat16), torch.float32),
        (torch.ones(2, requires_grad=True), torch.float32),
        (torch.ones(2, 4)[:, ::2].T, torch.float32),
        (torch.ones(0, 3), torch.float32),
        (torch.tensor(1), torch.int64),
        (torch.tensor([True, False]), torch.int64),
        (np.ones(3)[::-1], torch.float64),
        (np.ones(3, ">u4"), torch.int64),
        (np.ones((2, 2), np.float16), torch.float32),
        ([[1, -1]], torch.int64),
        (1.0, torch.int64),
    ],
)
def test_any_kind_of_input_comes_back_with_its_shape(x, dtype):
    expected = torch.tensor(x.tolist() if hasattr(x, "tolist") else x, dtype=dtype)
    result = KEY.decrypt(encrypt(x, max_abs=1))
    torch.testing.assert_close(result, expected.reshape(getattr(x, "shape", expected.shape)))


@pytest.mark.parametrize(("dtype", "bound"), [("int8", 128), ("uint8", 255), ("int16", 32768)])
def test_narrow_integers_take_their_range_from_the_dtype(dtype, bound):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    enc = encrypt(x)
    assert (enc.bound, enc.scale, KEY.decrypt(enc).tolist()) == (bound, 1.0, x.tolist())


def test_only_a_value_that_rounds_past_the_range_is_refused():
    assert KEY.decrypt(encrypt([1.003], max_abs=1.0, bits=8)).item() == 1.0
    with pytest.raises(pcmm.RangeError, match=r"at index \[1\] that is past max_abs=1.*clip=True"):
        encrypt([0.0, -1.005], max_abs=1.0, bits=8)
    assert KEY.decrypt(encrypt([1e308, -7.0], max_abs=1.0, clip=True)).tolist() == [1.0, -1.0]
    assert KEY.decrypt(encrypt([2**70, -9, 2], max_abs=5, clip=True)).tolist() == [5, -5, 2]


def test_each_feature_may_have_its_own_range():
    x, max_abs = torch.tensor([[0.001, 900.0], [-0.002, 3.0]]), torch.tensor([0.002, 1000.0])
    enc = encrypt(x, max_abs=max_abs)
    assert torch.equal(enc.scale, max_abs.double() / 2047)
    assert ((KEY.decrypt(enc) - x).abs() <= enc.scale * 0.501).all()
    with pytest.raises(pcmm.RangeError, match=r"a value at index \[0\] that is past max_abs=2"):
        encrypt([3, 3], max_abs=[2, 9])


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (
            [1.0, float("nan")],
            {"max_abs": 1, "clip": True},
            pcmm.RangeError,
            r"NaN.* at index \[1\]",
        ),
        ([float("-inf")], {"max_abs": 1}, pcmm.RangeError, "infinity"),
        (torch.tensor([-(2**63)]), {"max_abs": 9}, pcmm.RangeError, "past max_abs=9"),
        (np.array([2**64 - 1], np.uint64), {"max_abs": 9}, pcmm.RangeError, "past max_abs=9"),
        ([1], {"max_abs": 2**40 + 1}, pcmm.RangeError, "Lower max_abs"),
        ([1.0], {"max_abs": 1.0, "bits": 42}, pcmm.RangeError, "Lower bits"),
        ([1.0], {}, ValueError, "need max_abs"),
        (torch.tensor([1]), {}, ValueError, "torch.int64 need max_abs"),
        ([0.0], {"max_abs": 0.0}, ValueError, "above 0"),
        ([0], {"max_abs": -1}, ValueError, "negative"),
        ([0.0], {"max_abs": float("inf")}, pcmm.RangeError, "max_abs holds NaN or inf"),
        ([0.0], {"max_abs": [1, 2]}, ValueError, "does not broadcast"),
        ([0.0], {"max_abs": 1, "bits": 1}, ValueError, "bits must be from 2"),
        ([0.0], {"max_abs": 1, "bits": 8.0}, TypeError, "bits must be an integer"),
        ([1j], {"max_abs": 1}, TypeError, "complex"),
        ("12", {"max_abs": 99}, TypeError, "str"),
        (np.ma.masked_equal([1, 2], 2), {"max_abs": 2}, TypeError, "masked"),
    ],
)
def test_bad_input_to_encrypt_is_refused_with_its_cause(x, options, error, message):
    with pytest.raises(error, match=message):
        encrypt(x, **options)


def test_the_largest_range_decrypts():
    x = [2**40, -(2**40)]
    assert KEY.decrypt(encrypt(x, max_abs=2**40)).tolist() == x


@pytest.mark.parametrize(
    ("max_abs", "readings", "dtype"),
    [
        (200.0, [[0, 3], [0.4, 3], (True, False), range(2)], torch.float32),
        (200.0, [0, 0.4], torch.float32),
        ([200, 9.0], [[0, 3], [0.4, 3]], torch.float32),
        (200, [[0, 3], [0.0, 3.0], [np.float32(0), 3]], torch.int64),
    ],
)
def test_pythons_numbers_are_integers_or_floats_as_max_abs_is(max_abs, readings, dtype):
    tensors = [encrypt(reading, max_abs=max_abs) for reading in readings]
    assert len({(repr(x), len(x.to_bytes())) for x in tensors}) == 1
    assert tensors[0].dtype == dtype
    for x, reading in zip(tensors, readings, strict=True):
        np.testing.assert_allclose(KEY.decrypt(x), np.array(reading, float), atol=0.05)


@pytest.mark.parametrize("clip", [False, True])
def test_a_fraction_in_a_list_is_refused_under_an_int_max_abs(clip):
    with pytest.raises(ValueError, match=r"fraction at index \[1\].* as a float") as caught:
        encrypt([1, 0.4375], max_abs=200, clip=clip)
    assert "4375" not in str(caught.value)
