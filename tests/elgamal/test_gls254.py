"""Every backend of GLS254 against Pornin's crrl, and the curve's key files."""

import hashlib
import pickle
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import pcmm_torch as pcmm
from pcmm_torch import _native, paillier
from pcmm_torch._elgamal.compact import generators
from pcmm_torch._elgamal.points import GLS254, P256
from pcmm_torch._io.container import peek
from tests.server.parties import altered

CRRL = Path(__file__).parents[1] / "crrl"
ORDER = 2**253 + 83877821160623817322862211711964450037

needs_cargo = pytest.mark.skipif(not shutil.which("cargo"), reason="crrl is built with cargo")


@pytest.fixture(params=pcmm.backends(curve="gls254"))
def job(request):
    with pcmm.use_backend(request.param):
        yield GLS254.job()


def crrl(seed, count):
    command = ["cargo", "run", "--quiet", "--locked", "--", str(seed), str(count)]
    return subprocess.run(command, cwd=CRRL, stdout=subprocess.PIPE, text=True, check=True).stdout


def by_kind(text):
    """For each kind of line, an array of (fields, lines, 32)."""
    lines = defaultdict(list)
    for line in text.splitlines():
        kind, *fields = line.split()
        lines[kind].append([list(bytes.fromhex(field)) for field in fields])
    return {kind: np.array(rows, np.uint8).swapaxes(0, 1).copy() for kind, rows in lines.items()}


@pytest.fixture(scope="module", params=["stored", pytest.param("live", marks=needs_cargo)])
def vectors(request):
    return by_kind(
        (CRRL / "vectors.txt").read_text() if request.param == "stored" else crrl(1, 300)
    )


@needs_cargo
def test_the_stored_vectors_are_what_crrl_prints():
    assert (CRRL / "vectors.txt").read_text() == crrl(0, 24)


def test_multiples_of_the_generator_are_crrls(job, vectors):
    scalars, expected = vectors["base"]
    products = _native.multiply_base(job, _native.BaseTable(GLS254.backend()), scalars)
    assert np.array_equal(GLS254.encode(products), expected)


def test_multiples_of_any_point_are_crrls(job, vectors):
    for scalar, point, expected in zip(*vectors["multiple"], strict=True):
        product = _native.multiply(job, GLS254.decode(point), scalar.tobytes())
        assert np.array_equal(GLS254.encode(product), expected)


def test_sums_and_differences_are_crrls(job, vectors):
    a, b, total = map(GLS254.decode, vectors["sum"])
    assert np.array_equal(GLS254.encode(_native.add(job, a, b)), vectors["sum"][2])
    assert np.array_equal(_native.add(job, total, _native.negate(job, b)), a)


def test_bytes_decode_just_when_crrls_do(job, vectors):
    (valid,), (invalid,) = vectors["valid"], vectors["invalid"]
    assert np.array_equal(GLS254.encode(GLS254.decode(valid)), valid)
    for data in invalid:
        with pytest.raises(pcmm.FormatError, match=r"point 1 .*GLS254"):
            GLS254.decode(np.stack([valid[0], data]))


def test_the_generators_are_the_documented_ones(job):
    stream = hashlib.shake_256(b"PCMM-TORCH-V02-generators-GLS254").digest(32 * 200)
    strings = np.frombuffer(stream, np.uint8).reshape(-1, 32).copy()
    strings[:, [15, 31]] &= 0x7F
    expected = []
    for string in strings:
        try:
            expected.append(GLS254.decode(string))
        except pcmm.FormatError:
            continue
    assert np.array_equal(generators.__wrapped__(GLS254, 70), expected[:70])


def test_a_ciphertext_is_textbook_elgamal_under_the_key_in_its_file(job):
    key = pcmm.SecretKey.generate(curve="gls254")
    secret = peek(key.to_bytes()).array("secret", np.uint8).tobytes()
    values = [0, 1, -1, 2**40, -(2**40)]
    stored = peek(key.public_key.encrypt(values, max_abs=2**40).to_bytes())
    c1, c2 = GLS254.decode(stored.array("points", np.uint8)).swapaxes(0, 1).copy()
    scalars = np.array([list((value % ORDER).to_bytes(32)) for value in values], np.uint8)
    messages = _native.multiply_base(job, _native.BaseTable(GLS254.backend()), scalars)
    assert np.array_equal(_native.add(job, _native.multiply(job, c1, secret), messages), c2)


def test_native_tables_and_keys_refuse_a_job_of_the_other_curve():
    ours, theirs = GLS254.job(), P256.job()
    table, values = _native.CompactKey("gls254").table(GLS254.backend()), np.zeros((1, 1, 1), int)
    foreign_g = _native.FixedPoints(theirs, generators(P256, 1), tables=False)
    for call in (
        lambda: _native.CompactKey("gls254").table(P256.backend()),
        lambda: _native.LogTable(theirs, table, 8),
        lambda: _native.multiply_base(ours, _native.BaseTable(P256.backend()), np.ones(32, "u1")),
        lambda: _native.mask(theirs, table, foreign_g, values, 1),
        lambda: _native.mask(ours, table, foreign_g, values, 1),
        lambda: _native.mask(ours, table, _native.LayerKey(1, "p256"), values, 1),
    ):
        with pytest.raises(ValueError, match="another curve"):
            call()


@pytest.fixture(scope="module")
def key():
    return pcmm.SecretKey.generate(curve="gls254")


@pytest.mark.parametrize("password", [None, "open sesame"])
def test_keys_come_back_from_their_files(key, tmp_path, password):
    key.save(tmp_path / "secret", password=password)
    key.public_key.save(tmp_path / "public")
    public = pcmm.PublicKey.load(tmp_path / "public")
    assert public == key.public_key == pickle.loads(pickle.dumps(public))
    assert public.curve == "gls254"
    loaded = pcmm.SecretKey.load(tmp_path / "secret", password=password)
    assert loaded.decrypt(public.encrypt([3, -4], max_abs=9)).tolist() == [3, -4]
    assert (key._scalar in (tmp_path / "secret").read_bytes()) == (password is None)
    with pytest.raises(pcmm.FormatError, match="password"):
        pcmm.SecretKey.load(tmp_path / "secret", password=None if password else "needless")
    with pytest.raises(FileExistsError, match="secret key"):
        public.save(tmp_path / "secret")


def test_the_wrong_kind_of_key_is_named(key):
    with pytest.raises(pcmm.FormatError, match="holds a secret key"):
        pcmm.PublicKey.from_bytes(key.to_bytes())
    with pytest.raises(pcmm.FormatError, match="holds a public key"):
        pcmm.SecretKey.from_bytes(key.public_key.to_bytes())
    with pytest.raises(pcmm.FormatError, match="elgamal"):
        paillier.SecretKey.from_bytes(key.to_bytes())


@pytest.mark.parametrize("point", [bytes(32), b"\1" + bytes(31), b"\xff" * 32, bytes(33), b""])
def test_a_public_key_that_would_hide_nothing_or_is_no_point_is_refused(key, point):
    with pytest.raises(pcmm.FormatError, match="public_key"):
        pcmm.PublicKey.from_bytes(altered(key.public_key.to_bytes(), public_key=point.hex()))


@pytest.mark.parametrize("secret", [bytes(32), b"\7" * 32, b"\7" * 31])
def test_a_secret_that_does_not_go_with_its_public_key_is_refused(key, secret):
    with pytest.raises(pcmm.FormatError, match="goes with the public key"):
        pcmm.SecretKey.from_bytes(altered(key.to_bytes(), secret=np.frombuffer(secret, np.uint8)))


def test_a_secret_has_only_one_encoding(key):
    same = (int.from_bytes(key._scalar) + ORDER).to_bytes(32)
    with pytest.raises(pcmm.FormatError, match="goes with the public key"):
        pcmm.SecretKey.from_bytes(altered(key.to_bytes(), secret=np.frombuffer(same, np.uint8)))
