"""Paillier under the shared tensor, plans and layers, with `phe` as the oracle."""

import importlib
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._io.container import pack, peek
from pcmm_torch._plan.matrix import METHODS
from pcmm_torch._tensor.tensor import read_header

phe = pytest.importorskip("phe")
paillier = pytest.importorskip("pcmm_torch.paillier", exc_type=ImportError)

# The arithmetic is the same at any size, and a real key would make these tests take minutes.
PHE_PUBLIC, PHE_SECRET = phe.generate_paillier_keypair(n_length=512)
KEY = paillier.SecretKey.from_phe(PHE_SECRET)
encrypt = KEY.public_key.encrypt
phe_decrypt = np.vectorize(PHE_SECRET.decrypt, otypes=[object])


@pytest.fixture(autouse=True)
def small_keys_encrypt(monkeypatch):
    monkeypatch.setattr("pcmm_torch.paillier._arithmetic.SAFE_BITS", 512)


def test_a_key_under_2048_bits_decrypts_what_was_stored_but_encrypts_no_more(monkeypatch):
    stored = encrypt([4], max_abs=4).to_bytes()
    monkeypatch.undo()
    key = paillier.SecretKey.from_bytes(KEY.to_bytes())
    assert key.decrypt(2 * pcmm.EncryptedTensor.from_bytes(stored)).item() == 8
    with pytest.raises(ValueError, match="512-bit Paillier key is too weak"):
        key.public_key.encrypt([4], max_abs=4)
    with pytest.raises(ValueError, match="too weak"):
        pcmm.convert(nn.Linear(1, 1), key=key)(torch.ones(1))


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=10)
@given(m=st.integers(1, 9), n=st.integers(1, 9), bits=st.integers(2, 16))
def test_phe_encrypts_we_multiply_and_phe_decrypts(method, m, n, bits):
    w, x = (
        torch.randint(1 - 2 ** (bits - 1), 2 ** (bits - 1), (m, n)),
        torch.randint(-9, 10, (n, 2)),
    )
    enc = paillier.from_phe([[PHE_PUBLIC.encrypt(v) for v in row] for row in x.tolist()], max_abs=9)
    product = pcmm.Plan.compile(w, method=method) @ enc
    assert phe_decrypt(paillier.to_phe(product)).tolist() == (w @ x).tolist()
    assert torch.equal(KEY.decrypt(product), w @ x)


def test_we_encrypt_phe_multiplies_and_we_decrypt():
    key = paillier.SecretKey.generate(bits=2048)
    a, b = paillier.to_phe(key.public_key.encrypt([5, -6], max_abs=6))
    assert key.public_key.bits == 2048
    assert key.decrypt(paillier.from_phe(a * -3 + b, max_abs=24)).item() == -21
    assert key.to_phe().decrypt(b) == -6


def test_floats_pass_to_and_from_phe_with_their_exponents():
    values = [0.1, -3.75, 1e-7, 2, 0.0]
    enc = paillier.from_phe([PHE_PUBLIC.encrypt(value) for value in values], max_abs=3.75)
    assert KEY.decrypt(enc).tolist() == values
    assert phe_decrypt(paillier.to_phe(enc)).tolist() == values
    ours = encrypt(torch.rand(2, 2).double(), max_abs=[1.0, 1e30])
    assert phe_decrypt(paillier.to_phe(ours)).tolist() == KEY.decrypt(ours).tolist()


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: torch.cat([x - x, -x, 0 * x + 5]),
        lambda x: F.pad(x, (1, 1)).sum(0) * torch.tensor([3, -2, 0, 1, 7]),
        lambda x: x[:0] + x[:0],
        lambda x: x[0, 0] * -4,
    ],
)
def test_tensor_operations_are_exact(operation):
    x = torch.randint(-9, 10, (2, 3))
    back = pickle.loads(pickle.dumps(operation(encrypt(x, max_abs=9))))
    assert torch.equal(KEY.decrypt(back), operation(x))


def test_layers_stack_far_past_the_range_of_the_curve():
    def from_float(module):
        kind = pcmm.EncryptedLinear if isinstance(module, nn.Linear) else pcmm.EncryptedConv
        return kind.from_float(module, weight_bits=16) if hasattr(module, "weight") else module

    front = nn.Conv1d(1, 2, 3, padding=1), nn.ConvTranspose1d(2, 2, 2, 2), nn.AvgPool1d(4)
    model = nn.Sequential(*front, nn.Flatten(), *(nn.Linear(4, 4) for _ in range(4)))
    x = torch.rand(1, 1, 4)
    result = nn.Sequential(*map(from_float, model))(encrypt(x, max_abs=1.0, bits=16))
    assert result.bound > 2**100
    torch.testing.assert_close(KEY.decrypt(result), model(x), atol=1e-4, rtol=0)


def test_a_converted_model_matches_its_simulation_past_the_range_of_the_curve():
    model, x = nn.Linear(4096, 1), torch.rand(4096)
    model.weight.data.fill_(1.0)
    options = {"weight_bits": 16, "activation_bits": 16, "key": KEY}
    expected = pcmm.convert(model, simulate=True, **options)(x)
    assert torch.equal(pcmm.convert(model, **options)(x), expected)


def test_results_may_fill_the_modulus_and_no_more():
    half = KEY.public_key.n // 2
    enc = encrypt([half, -half, 1], max_abs=half)
    assert KEY.decrypt(pcmm.EncryptedTensor.from_bytes((-enc).to_bytes())).tolist() == [
        -half,
        half,
        -1,
    ]
    for overflow in (lambda: enc + 1, lambda: enc * 2, enc.sum, lambda: paillier.to_phe(enc)):
        with pytest.raises(pcmm.RangeError):
            overflow()


def test_python_integers_appear_only_past_int64():
    enc = encrypt([-1], max_abs=1)
    assert torch.equal(KEY.decrypt(enc * (2**63 - 1)), torch.tensor([1 - 2**63]))
    (value,) = KEY.decrypt(enc * 2**100 - 3**70)
    assert (type(value), value) == (int, -(2**100) - 3**70)


def test_a_bound_from_phe_grows_past_int64():
    enc = paillier.from_phe([PHE_PUBLIC.encrypt(2**62)], max_abs=np.int64(2**62)) * 2**30
    assert enc.bound == 2**92
    assert KEY.decrypt(pcmm.EncryptedTensor.from_bytes(enc.to_bytes())).tolist() == [2**92]


def test_results_leave_with_fresh_randomness():
    zeros = encrypt([1, 2], max_abs=2) * 0
    numbers = [*paillier.to_phe(zeros), *paillier.to_phe(zeros)]
    assert len({number.ciphertext(be_secure=False) for number in numbers} - {1}) == 4
    assert zeros.to_bytes() != zeros.to_bytes()


@pytest.mark.parametrize("number", [0, PHE_SECRET.p, PHE_PUBLIC.nsquare + 1], ids=["0", "p", "big"])
def test_a_number_that_is_no_ciphertext_is_refused(number):
    with pytest.raises(pcmm.FormatError, match="ciphertext 0 is not a unit"):
        paillier.from_phe([phe.EncryptedNumber(PHE_PUBLIC, number)], max_abs=1)
    fields = peek(encrypt(1, max_abs=1).to_bytes()).fields
    arrays = {"ciphertexts": np.frombuffer(number.to_bytes(128), np.uint8), "scale": np.array(1.0)}
    with pytest.raises(pcmm.FormatError, match="ciphertext 0 is not a unit"):
        pcmm.EncryptedTensor.from_bytes(pack("pcmm.tensor", 1, fields, arrays))


def test_keys_and_ranges_that_do_not_fit_are_refused():
    other, _ = phe.generate_paillier_keypair(n_length=512)
    curve = pcmm.SecretKey.generate()
    with pytest.raises(pcmm.KeyMismatchError):
        paillier.from_phe([PHE_PUBLIC.encrypt(1), other.encrypt(1)], max_abs=1)
    with pytest.raises(pcmm.KeyMismatchError):
        curve.decrypt(encrypt(1, max_abs=1))
    with pytest.raises(pcmm.UnsupportedError, match="only Paillier"):
        paillier.to_phe(curve.public_key.encrypt(1, max_abs=1))
    with pytest.raises(pcmm.DecryptionError, match="understated"):
        KEY.decrypt(paillier.from_phe([PHE_PUBLIC.encrypt(10)], max_abs=9))
    with pytest.raises(TypeError, match="found a int"):
        paillier.from_phe([1], max_abs=1)
    with pytest.raises(ValueError, match="from 2048"):
        paillier.SecretKey.generate(bits=1024)


def test_keys_come_back_from_their_files(tmp_path):
    KEY.save(tmp_path / "key")
    KEY.public_key.save(tmp_path / "key.pub")
    enc = paillier.PublicKey.load(tmp_path / "key.pub").encrypt([4], max_abs=4)
    assert paillier.SecretKey.load(tmp_path / "key").decrypt(enc).item() == 4
    with pytest.raises(pcmm.FormatError, match=r"pcmm\.paillier\.secret"):
        paillier.PublicKey.load(tmp_path / "key")


@pytest.mark.parametrize(
    ("n", "p", "problem"),
    [
        (PHE_PUBLIC.n, PHE_SECRET.p + 2, "does not divide n"),
        (PHE_PUBLIC.n, 0, "does not divide n"),
        ((2**19 - 1) * PHE_PUBLIC.n, PHE_SECRET.p, "two different primes"),
        (2**9000 + 1, 3, "512 to 8192 bits"),
    ],
    ids=["no factor", "zero", "three primes", "too long"],
)
def test_a_file_that_holds_no_key_is_refused_without_showing_its_prime(n, p, problem):
    fields, secret = {"n": n.to_bytes(1200).hex()}, np.frombuffer(p.to_bytes(64), np.uint8)
    with pytest.raises(pcmm.FormatError, match=problem) as caught:
        paillier.SecretKey.from_bytes(pack("pcmm.paillier.secret", 1, fields, {"secret": secret}))
    assert not re.search("[0-9a-f]{8}", str(caught.value))


def test_a_converted_model_keeps_its_key_out_of_what_it_prints_and_saves():
    private = pcmm.convert(nn.Sequential(nn.Linear(2, 2)), key=KEY)
    private(torch.ones(2))
    state = pickle.dumps([private, private.state_dict()]) + repr(private).encode()
    p = PHE_SECRET.p
    for form in (p.to_bytes(32), p.to_bytes(32, "little"), b"%d" % p, b"%x" % p):
        assert form not in state


def test_the_core_runs_without_gmpy2_and_names_the_extra():
    data = encrypt([1, 2], max_abs=2).to_bytes()
    assert read_header(data) == ("paillier", (2,), 2, 512, False)
    script = (
        "import sys; sys.modules['gmpy2'] = None; import pcmm_torch as pcmm;"
        "key = pcmm.SecretKey.generate();"
        "print(key.decrypt(key.public_key.encrypt(3, max_abs=3)).item());"
        "pcmm.EncryptedTensor.from_bytes(sys.stdin.buffer.read())"
    )
    run = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True)
    assert run.stdout == b"3\n"
    assert b"pip install '.[paillier]'" in run.stderr


def test_the_ledger_example_prints_exact_totals(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "paillier_ledger.py"))
    assert "scenario 1: 5,242,678,303,000,000,003,813 (73 bits" in capsys.readouterr().out


def test_the_benchmark_checks_and_times_every_phase():
    rows = importlib.import_module("benchmarks.paillier").compare(2048, 2, 3)
    assert [row["phase"] for row in rows] == ["encrypt", "evaluate", "re-randomise", "decrypt"]


P, Q = int(PHE_SECRET.p), int(PHE_SECRET.q)


@pytest.mark.parametrize(
    ("n", "flaw"),
    [
        (65537 * P * Q, "has a factor below"),
        (2**607 - 1, "is a prime"),
        (P**3, "is a perfect power"),
        ((2**300 - 153) * (2**300 + 157), "nearly equal"),
    ],
    ids=["small factor", "prime", "cube", "close factors"],
)
def test_a_modulus_that_is_factored_at_once_is_no_key(n, flaw):
    with pytest.raises(ValueError, match=flaw):
        paillier.PublicKey(n)
