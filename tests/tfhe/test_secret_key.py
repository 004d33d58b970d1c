import sys

import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch import tfhe


@pytest.mark.parametrize(
    ("values", "bits"),
    [
        (torch.tensor([[65535, -65535], [0, 1]]), 16),
        (torch.tensor([-(2**63), 2**63 - 1]), 64),
        (torch.tensor([True, False]), 1),
        (np.array([-128, 127], np.int8), 8),
        (torch.zeros(2, 0, dtype=torch.int64), 3),
        (-5, 3),
    ],
)
def test_decrypt_undoes_encrypt(keys, values, bits):
    key, _ = keys
    x = key.encrypt(values, bits=bits)
    assert (x.shape, x.bits) == (torch.as_tensor(values).shape, bits)
    assert torch.equal(key.decrypt(x), torch.as_tensor(values).long())


def test_encryption_is_fresh_whatever_the_seed_and_its_size_hides_the_value(real_keys):
    key, _ = real_keys
    messages = []
    for value in (0, 0, -255):
        torch.manual_seed(0)
        messages.append(key.encrypt(value, bits=8).to_bytes())
    assert len({message[-100:-40] for message in messages}) == 3
    assert len(set(map(len, messages))) == 1


def test_bad_values_are_refused(model_keys):
    key, _ = model_keys
    with pytest.raises(pcmm.RangeError, match=r"the value at index \[1\] needs over 4 bits"):
        key.encrypt(torch.tensor([15, -16]), bits=4)
    for values in (torch.tensor([1.0]), [1, 2.5], np.ones(2), "12", None, [[1], [2, 3]]):
        with pytest.raises(TypeError, match="expected integers"):
            key.encrypt(values)
    for bits in (0, 65):
        with pytest.raises(ValueError, match="from 1 to 64"):
            key.encrypt(0, bits=bits)


def test_a_wrong_key_is_refused(keys):
    with pytest.raises(pcmm.KeyMismatchError):
        tfhe.SecretKey.generate().decrypt(keys[0].encrypt(3))


def test_a_wrong_key_under_the_right_name_gives_no_number(real_keys):
    key, _ = real_keys
    impostor = tfhe.SecretKey(key.fingerprint, tfhe.SecretKey.generate()._secret)
    with pytest.raises(pcmm.DecryptionError):
        impostor.decrypt(key.encrypt(3))


def test_a_saved_key_is_private_and_still_decrypts(keys, tmp_path):
    key, _ = keys
    key.save(tmp_path / "key")
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
    assert tfhe.SecretKey.load(tmp_path / "key").decrypt(key.encrypt(-77)).item() == -77


def test_without_the_native_package_the_error_names_the_make_target(monkeypatch):
    monkeypatch.setitem(sys.modules, "pcmm_tfhe_native", None)
    with pytest.raises(ImportError, match="make tfhe"):
        tfhe.SecretKey.generate()
