"""Keys, jobs and ciphertexts as bytes and files, whole and damaged; and the optional extra."""

import struct
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
import zstandard

import pcmm_torch as pcmm
from pcmm_torch import packed
from pcmm_torch._io.container import pack
from tests.packed.parties import key_for


@pytest.fixture(scope="module")
def messages():
    key, job = key_for("bfv"), packed.Matmul(2, 3, 1, max_abs=(9, 9), method="bmm1")
    left = job.encrypt_left([[1, 2, 3], [4, 5, 6]], key.public_key)
    right = job.encrypt_right([[1], [1], [1]], key.public_key)
    evaluation_key = key.evaluation_key(job)
    return {
        "secret": key,
        "public": key.public_key,
        "evaluation": evaluation_key,
        "job": job,
        "sparse": packed.SparseMatvec.from_matrix(np.tri(3), max_abs=(1, 1)),
        "left": left,
        "product": job.multiply(left, right, evaluation_key),
    }


def rewritten(message, changes):
    """The message with other fields or arrays, under a checksum that fits them."""
    fields, arrays = map(dict, message._store())
    for name, value in changes.items():
        (fields if isinstance(value, str) else arrays)[name] = value
    return type(message).from_bytes(pack(message._FORMAT, 1, fields, arrays))


def test_a_saved_secret_key_is_private_and_still_decrypts(messages, tmp_path):
    messages["secret"].save(tmp_path / "key")
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
    key = packed.SecretKey.load(tmp_path / "key")
    assert key.public_key == messages["public"]
    assert messages["job"].decrypt(messages["product"], key).tolist() == [[6], [15]]


def test_cut_altered_and_mistaken_bytes_are_refused(messages):
    for message in messages.values():
        data = message.to_bytes()
        assert type(message).from_bytes(data).to_bytes() == data
        flipped = data[:-20] + bytes([data[-20] ^ 1]) + data[-19:]
        other = messages["public" if message is messages["secret"] else "secret"].to_bytes()
        for damaged in (b"", data[:-9], flipped, other):
            with pytest.raises(pcmm.FormatError):
                type(message).from_bytes(damaged)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("public", "scheme", "ckks"),
        ("public", "public_key", np.zeros(100, np.uint8)),
        ("evaluation", "steps", np.array([77])),
        ("evaluation", "steps", np.ones(5000, np.int64)),
        ("evaluation", "jobs", "3"),
        ("evaluation", "fingerprint", "\x1b[2J"),
        ("job", "block", "[2, 2, 2]"),
        ("job", "sizes", "[1, 2]"),
        ("job", "max_abs", '["9", 9]'),
        ("sparse", "chunks", np.array([[0, 4096, 2]], np.int32)),
        ("sparse", "chunks", np.array([[1, 3, 3]], np.int32)),
        ("sparse", "column_index", np.full(9, 3, np.int32)),
        ("sparse", "row_map", np.zeros(3, np.int32)),
        ("left", "ciphertext.0", np.zeros(0, np.uint8)),
        ("left", "ciphertexts", "1000000000"),
        ("left", "scale", "NaN"),
        ("left", "encoding", "rows"),
    ],
)
def test_well_formed_bytes_with_impossible_content_are_refused(messages, name, field, value):
    with pytest.raises(pcmm.FormatError):
        rewritten(messages[name], {field: value})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("job", {"sizes": "[100000, 100000, 100000]", "method": "block-bmm1"}),
        ("job", {"sizes": "[999, 999, 999]", "block": "[1, 1, 1]", "method": "block-bmm1"}),
        ("job", {"block": "[4000000, 4000001, 1]", "method": "bmm3"}),
        ("sparse", {"shape": "[2000000000, 3]"}),
        ("sparse", {"chunks": np.tile(np.int32([0, 1, 1]), (40_000, 1))}),
        ("product", {"shape": "[0, 2000000000, 2000000000, 1]"}),
    ],
)
def test_a_few_bytes_cannot_ask_for_more_than_the_limit(messages, name, changes):
    with pytest.raises(pcmm.FormatError, match="max_elements"):
        rewritten(messages[name], changes)


def seal_object(members, compression=0):
    header = struct.pack("<HBBBBxxQ", 0xA15E, 16, 4, 1, compression, 16 + len(members))
    return header + members


BOMB = seal_object(zstandard.compress(bytes(50_000_000)), compression=2)
OLD_BOMB = struct.pack("<HBBI8x", 0xA15E, 0, 2, len(BOMB)) + BOMB[16:]  # SEAL 3.4's header


def keys_of(count, part):
    return seal_object(bytes(32) + struct.pack("<QQ", count, 1) + seal_object(bytes(73) + part))


@pytest.mark.parametrize(
    ("name", "field", "data", "reason"),
    [
        ("public", "public_key", BOMB, "expands to over"),
        ("left", "ciphertext.0", BOMB, "expands to over"),
        ("evaluation", "galois_keys", BOMB, "expands to over"),
        ("left", "ciphertext.0", OLD_BOMB, "no header"),
        ("left", "ciphertext.0", seal_object(bytes(73) + BOMB), "second time"),
        ("left", "ciphertext.0", seal_object(bytes(73) + OLD_BOMB), "no header"),
        ("left", "ciphertext.0", seal_object(bytes(73) + seal_object(b"") + BOMB), "second time"),
        ("left", "ciphertext.0", seal_object(b"no frame", compression=2), "cannot be decompressed"),
        ("evaluation", "relin_keys", keys_of(1, BOMB), "second time"),
        ("evaluation", "relin_keys", keys_of(2**40, seal_object(b"")), "count of keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compressed_data_cannot_expand_without_end(messages, name, field, data, reason):
    with pytest.raises(pcmm.FormatError, match=reason):
        rewritten(messages[name], {field: np.frombuffer(data, np.uint8)})


def test_the_limit_counts_every_slot_and_comes_before_a_sparse_matrix_is_filled_in(
    messages, monkeypatch
):
    vast = scipy.sparse.coo_array((2**30, 2**30))
    with pytest.raises(pcmm.RangeError, match="max_elements"):
        messages["job"].encrypt_left(vast, messages["public"])
    with pytest.raises(pcmm.RangeError, match="max_elements"):
        packed.SparseMatvec.from_matrix(vast, max_abs=(1, 1))
    monkeypatch.setenv("PCMM_MAX_ELEMENTS", "4095")
    with pytest.raises(pcmm.FormatError, match="1 ciphertexts of 4096 values"):
        rewritten(messages["left"], {})


@pytest.mark.parametrize("scheme", ["bfv", "ckks"])
def test_a_product_under_the_wrong_label_gives_no_number_and_stops_the_key(scheme):
    key, other = key_for(scheme), packed.SecretKey.generate(scheme)
    job = packed.Matmul(1, 1, 1, max_abs=(9, 9))
    left, right = job.encrypt_left([[2]], key.public_key), job.encrypt_right([[3]], key.public_key)
    product = job.multiply(left, right, key.evaluation_key(job))
    with pytest.raises(pcmm.DecryptionError):
        job.decrypt(rewritten(product, {"fingerprint": other.public_key.fingerprint}), other)
    left, right = (
        job.encrypt_left([[2]], other.public_key),
        job.encrypt_right([[3]], other.public_key),
    )
    honest = job.multiply(left, right, other.evaluation_key(job))
    with pytest.raises(pcmm.DecryptionError, match="has stopped"):
        job.decrypt(honest, other)
    assert job.decrypt(honest, other.from_bytes(other.to_bytes())).item() == pytest.approx(
        6, abs=1e-3
    )


def test_an_unknown_scheme_is_refused():
    with pytest.raises(ValueError, match="'bfv' or 'ckks'"):
        packed.SecretKey.generate("bgv")


def test_importing_without_the_extra_names_it():
    script = "import sys; sys.modules['tenseal'] = None; from pcmm_torch import packed"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install '.[packed]'" in result.stderr
