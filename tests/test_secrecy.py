"""A secret key appears in no repr, log, error, state_dict, pickle or bundle."""

import base64
import copy
import io
import logging
import pickle
import traceback

import pytest
import torch
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from torch import nn

import pcmm_torch as pcmm

PASSWORD = "correct horse battery"
PIECE = 12


@pytest.fixture(scope="module", params=["elgamal", "paillier"])
def key(request):
    if request.param == "elgamal":
        return pcmm.SecretKey.generate()
    return pytest.importorskip("pcmm_torch.paillier").SecretKey.generate(bits=2048)


def secrets_of(key):
    """The secret numbers, and the part of a PEM file that spells them."""
    if isinstance(key, pcmm.SecretKey):
        number = load_pem_private_key(key.to_bytes(), None).private_numbers().private_value
        return [number], ["".join(key.to_bytes().decode().splitlines()[1:])[48:90].encode()]
    pytest.importorskip("phe")
    return [key.to_phe().p, key.to_phe().q], []


def leaks(key, output):
    """Whether `output` has a piece of the key, in any usual spelling."""
    data = output.encode() if isinstance(output, str) else output
    numbers, spellings = secrets_of(key)
    for number in numbers:
        big = number.to_bytes((number.bit_length() + 7) // 8)
        spellings += [big, big[::-1], big.hex().encode(), big.hex().upper().encode()]
        spellings += [str(number).encode(), base64.b64encode(big), repr(big).encode()]
    pieces = (text[i : i + PIECE] for text in spellings for i in range(0, len(text) - PIECE, 4))
    return PASSWORD.encode() in data or any(piece in data for piece in pieces)


@pytest.fixture
def private(key):
    model = pcmm.convert(nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 1)), key=key)
    model(torch.ones(3))
    return model


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def test_the_search_finds_a_key_that_is_there(key):
    number = secrets_of(key)[0][0]
    for output in (key.to_bytes(), pickle.dumps(number), f"{number}", f"{number:x}"[:30]):
        assert leaks(key, output)


def test_no_repr_or_log_has_the_key(key, private, caplog, capfd):
    with caplog.at_level(logging.DEBUG):
        report = pcmm.summary(private, torch.ones(3))
        enc = key.public_key.encrypt([1], max_abs=1)
        key.decrypt(enc)
    attributes = [vars(module) for module in private.modules()]
    shown = [key, key.public_key, enc, private, attributes, report, report.to_dict()]
    assert not leaks(key, "".join(f"{x} {x!r}" for x in shown))
    assert not leaks(key, caplog.text + "".join(capfd.readouterr()))


def test_no_error_has_the_key_or_its_password(key):
    data, locked = key.to_bytes(), key.to_bytes(password=PASSWORD)
    secret, public, other = type(key), type(key.public_key), pcmm.SecretKey.generate()
    calls = [
        lambda: key.decrypt(other.public_key.encrypt([1], max_abs=1)),
        lambda: key.decrypt(key),
        lambda: other.public_key.encrypt(key, max_abs=1),
        lambda: other.public_key.encrypt(data, max_abs=1),
        lambda: pickle.dumps(key),
        lambda: secret.from_bytes(data[:-40]),
        lambda: secret.from_bytes(data[40:]),
        lambda: secret.from_bytes(data.decode("latin-1")),
        lambda: secret.from_bytes(data, password=PASSWORD),
        lambda: secret.from_bytes(locked, password=PASSWORD + "!"),
        lambda: secret.load(data),
        lambda: secret.load(data.decode("latin-1")),
        lambda: public.load(data.decode("latin-1")),
        lambda: public.from_bytes(data),
        lambda: pcmm.EncryptedTensor.from_bytes(data),
        lambda: pcmm.convert(nn.Linear(1, 1), key=data),
    ]
    for call in calls:
        with pytest.raises((pcmm.PcmmError, TypeError, ValueError, OSError)) as caught:
            call()
        assert not leaks(key, "".join(traceback.format_exception(caught.value))), caught.value


def test_a_failure_that_a_server_can_cause_has_no_key_among_its_locals(key):
    enc = key.public_key.encrypt([100], max_abs=100)
    with pytest.raises(pcmm.DecryptionError) as caught:
        key.decrypt(enc._with(enc._cipher, bound=1))
    report = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    assert not leaks(key, "".join(report.format()))


def test_no_state_dict_or_pickled_model_has_the_key(key, private):
    for model in (private, copy.deepcopy(private)):
        assert not leaks(key, saved(model.state_dict()))
        assert not leaks(key, saved(model))
        assert not leaks(key, pickle.dumps(model))


def test_no_bundle_has_the_key(key, private, tmp_path):
    report = pcmm.export(private, tmp_path / "bundle")
    files = list((tmp_path / "bundle").iterdir())
    assert len(files) == 3
    assert not any(leaks(key, file.read_bytes()) for file in files)
    assert not leaks(key, f"{report} {report.to_dict()}")
