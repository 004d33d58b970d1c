import pickle

import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch import tfhe
from pcmm_torch._io.container import pack, peek

read_tensor = tfhe.EncryptedIntegers.from_bytes


def rewritten(data, fields=(), **arrays):
    """The message with some parts replaced, under a checksum that is right."""
    old = peek(data)
    kept = {name: old.fields[name] for name in ("scheme", "fingerprint")}
    arrays = {name: old.array(name) for name in old.names} | arrays
    return pack(old.fields["format"], 1, kept | dict(fields), arrays)


def test_rearranging_matches_torch(model_keys):
    key, _ = model_keys
    values = torch.arange(-6, 6).reshape(3, 4)
    x = key.encrypt(values, bits=3)
    for view in [
        lambda t: t.T,
        lambda t: t[1, 2],
        lambda t: t[..., None, 1:],
        lambda t: t[torch.tensor([2])],
        lambda t: t[values > 0],
        lambda t: t.reshape(2, -1),
        lambda t: list(t)[2],
    ]:
        assert torch.equal(key.decrypt(read_tensor(view(x).to_bytes())), view(values))


def test_operators_point_to_the_evaluation_key(model_keys):
    x = model_keys[0].encrypt([1, 2])
    for call in (lambda: x + x, lambda: np.ones(2) * x, lambda: torch.ones(2) @ x, lambda: bool(x)):
        with pytest.raises(pcmm.UnsupportedError, match=r"ev\.add"):
            call()


def test_a_server_computes_from_bytes_alone(keys):
    key, ev = keys
    server = tfhe.EvaluationKey.from_bytes(ev.to_bytes())
    x = read_tensor(key.encrypt([5, -6], bits=3).to_bytes())
    # The reply has negated ciphertexts, known zeros, a known one, and elements of unequal width.
    reply = server.add(server.scale(server.relu(x), [-4, 16]), 1).to_bytes()
    assert key.decrypt(read_tensor(reply)).tolist() == [-19, 1]


def test_tensors_and_evaluation_keys_come_back_from_files(model_keys, tmp_path):
    key, ev = model_keys
    ev.save(tmp_path / "ev")
    key.encrypt([5, -6], bits=3).save(tmp_path / "x")
    ev, x = tfhe.EvaluationKey.load(tmp_path / "ev"), tfhe.EncryptedIntegers.load(tmp_path / "x")
    assert key.decrypt(ev.relu(x)).tolist() == [5, 0]
    assert key.fingerprint == ev.fingerprint == x.fingerprint
    with pytest.raises(pcmm.FormatError, match="over the limit of 5"):
        tfhe.EncryptedIntegers.load(tmp_path / "x", max_digits=5)


def test_tensors_and_evaluation_keys_pickle(model_keys):
    key, ev = model_keys
    ev, x = pickle.loads(pickle.dumps((ev, key.encrypt([5, -6]))))
    assert key.decrypt(ev.sign(x)).tolist() == [1, -1]


def test_a_fresh_digit_travels_in_12_bytes_and_a_known_one_carries_no_ciphertext(real_keys):
    key, ev = real_keys
    assert len(key.encrypt([0] * 100, bits=10).to_bytes()) < 12 * 1000 + 500
    assert len(ev.add(one := key.encrypt(1, bits=1), one).to_bytes()) < 17_500


def test_any_altered_or_cut_message_is_refused(keys):
    key, ev = keys
    x = key.encrypt([1, 2], bits=2)
    messages = [
        (read_tensor, x.to_bytes()),
        (read_tensor, x[0].to_bytes()),
        (tfhe.SecretKey.from_bytes, key.to_bytes()),
        (tfhe.EvaluationKey.from_bytes, ev.to_bytes()),
    ]
    for read, data in messages:
        for place in (0, 30, 150, len(data) // 2, len(data) - 1):
            with pytest.raises(pcmm.FormatError):
                read(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
            with pytest.raises(pcmm.FormatError):
                read(data[:place])
    with pytest.raises(pcmm.FormatError, match=r"pcmm\.tfhe\.secret"):
        tfhe.EvaluationKey.from_bytes(key.to_bytes())


def test_sizes_and_indices_are_checked_under_a_right_checksum(keys):
    key, ev = keys
    x = key.encrypt([1, 2], bits=2)
    fresh, whole = x.to_bytes(), x[:].to_bytes()
    for message, data in [
        ("past the 4", rewritten(fresh, digits=np.array([[2, 3], [4, -6]], np.int32))),
        ("past the 4", rewritten(whole, digits=np.full((2, 2), -(2**31), np.int32))),
        ("no digit", rewritten(fresh, digits=np.zeros((2**40, 0), np.int32))),
        ("whole words", rewritten(fresh, seeded=np.zeros(47, np.uint8))),
        ("98 ciphertexts for 4", rewritten(fresh, seeded=np.zeros(800, np.uint8))),
        ("has shape", rewritten(whole, ciphertexts=np.zeros((4, 8), np.uint8))),
        ("fingerprint", rewritten(fresh, {"fingerprint": "\x1b[2J"})),
        ("max_elements", rewritten(fresh, digits=np.zeros((2**40, 0, 1), np.int32))),
        ("raise max_digits", rewritten(fresh, digits=np.zeros((2**16 + 1, 1), np.int32))),
    ]:
        with pytest.raises(pcmm.FormatError, match=message):
            read_tensor(data)
    with pytest.raises(pcmm.FormatError, match="4 digits, over the limit of 3"):
        read_tensor(fresh, max_digits=3)
    with pytest.raises(pcmm.UnsupportedError, match="'other'"):
        read_tensor(rewritten(fresh, {"scheme": "other"}))
    with pytest.raises(pcmm.FormatError, match="has shape"):
        ev.from_bytes(rewritten(ev.to_bytes(), key=np.zeros(9, np.uint8)))
    secret = peek(key.to_bytes()).array("secret")
    for wrong in (secret[:9], 2 * secret):
        with pytest.raises(pcmm.FormatError, match="bytes of 0 or 1"):
            key.from_bytes(rewritten(key.to_bytes(), secret=wrong))


def test_a_ciphertext_of_noise_gives_no_number_and_stops_the_key(native):
    key = tfhe.SecretKey.generate()
    data = key.encrypt([7], bits=8)[:].to_bytes()
    shape = peek(data).shape("ciphertexts")
    noise = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    with pytest.raises(pcmm.DecryptionError):
        key.decrypt(read_tensor(rewritten(data, ciphertexts=noise)))
    with pytest.raises(pcmm.DecryptionError, match="has stopped"):
        key.decrypt_to_list(read_tensor(data))
    assert key.from_bytes(key.to_bytes()).decrypt(read_tensor(data)).tolist() == [7]
