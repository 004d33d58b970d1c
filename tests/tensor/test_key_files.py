"""The optional schemes' secret keys leave a process only through `save` and `to_bytes`."""

import copy
import io
import pickle
import re
import sys

import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch import packed, paillier, tfhe
from pcmm_torch._io.container import peek
from tests.tfhe import model


@pytest.fixture(params=["paillier", "packed", "tfhe"])
def key(request, monkeypatch):
    if request.param == "paillier":
        return paillier.SecretKey.generate(bits=2048)
    if request.param == "packed":
        return packed.SecretKey.generate("ckks")
    monkeypatch.setitem(sys.modules, "pcmm_tfhe_native", model)
    return tfhe.SecretKey.generate()


def end_of_secret(key):
    return peek(key.to_bytes()).array("secret").tobytes()[-48:]


def test_a_key_is_never_pickled_or_duplicated(key):
    for write in (pickle.dumps, lambda key: torch.save({"key": key}, io.BytesIO())):
        with pytest.raises(TypeError, match="not pickled"):
            write(key)
    assert copy.copy(key) is copy.deepcopy(key) is key


def test_a_key_shows_only_its_public_fingerprint(key):
    fingerprint = getattr(key, "public_key", key).fingerprint
    assert re.findall("[0-9a-f]{4,}", repr(key)) == [fingerprint]
    assert end_of_secret(key).hex() not in str(peek(key.to_bytes()).fields)


def test_what_a_key_hands_out_holds_no_secret(key):
    if isinstance(key, packed.SecretKey):
        layer = packed.EncryptedLinear.from_float(
            torch.nn.Linear(2, 2), key.public_key, max_abs=(1, 1)
        )
        public = [key.public_key, key.evaluation_key(layer.job), layer, layer.state_dict()]
    elif isinstance(key, tfhe.SecretKey):
        public = [key.evaluation_key(), key.encrypt([1], bits=2)]
    else:
        public = [key.public_key, key.public_key.encrypt([1], max_abs=1)]
    assert end_of_secret(key) in key.to_bytes()
    assert end_of_secret(key) not in pickle.dumps(public)


def test_a_password_seals_the_file(key, tmp_path):
    path = tmp_path / "key"
    key.save(path, password="open")
    assert path.stat().st_mode & 0o777 == 0o600
    assert end_of_secret(key) not in path.read_bytes()
    assert key.load(path, password="open").to_bytes() == key.to_bytes()
    for password, problem in ((None, "is protected"), ("shut", "does not open")):
        with pytest.raises(pcmm.FormatError, match=problem):
            key.load(path, password=password)
    with pytest.raises(pcmm.FormatError, match="has no password"):
        key.from_bytes(key.to_bytes(), password="open")


def test_a_key_is_replaced_only_on_request(key, tmp_path):
    key.save(path := tmp_path / "key")
    data = path.read_bytes()
    for thing in (key, pcmm.SecretKey.generate(), pcmm.Plan.compile([[1]])):
        with pytest.raises(FileExistsError, match="lost"):
            thing.save(path)
    assert path.read_bytes() == data
    key.save(path, password="open", overwrite=True)
    assert path.read_bytes() != data
