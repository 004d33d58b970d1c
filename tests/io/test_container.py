"""The container, with the safetensors package as the oracle."""

import json
import os
import stat

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import pcmm_torch as pcmm
from pcmm_torch._io.container import pack, peek, read_container, unpack, write_container
from pcmm_torch._io.files import write_atomically
from pcmm_torch._torch.client_half import _raw, _tensor

ARRAYS = {
    "bytes": np.arange(5, dtype=np.uint8),
    "transposed": np.arange(6).reshape(2, 3).T,
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.int16),
    "bfloat16": torch.tensor([[1.5, -2.0], [3.0, 4.0]], dtype=torch.bfloat16)[:, 0],
    "mask": torch.tensor([True, False]),
}
STORED = {k: _raw(k, a) if torch.is_tensor(a) else a for k, a in ARRAYS.items()}


def packed():
    return pack("test.kind", 2, {"count": "7", "note": "é\n"}, STORED)


def with_header(change):
    data = packed()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[8 + length :]


def test_safetensors_and_the_container_read_the_same_arrays():
    theirs, ours = safetensors.torch.load(packed()), unpack(packed(), "test.kind", 2)
    assert set(theirs) == set(ours.names) == set(STORED)
    for name, array in ARRAYS.items():
        torch.testing.assert_close(theirs[name], torch.as_tensor(array), rtol=0, atol=0)
        torch.testing.assert_close(_tensor(ours.raw(name)), theirs[name], rtol=0, atol=0)


def test_a_copy_made_by_safetensors_keeps_its_checksum(tmp_path):
    checksum = write_container(tmp_path / "a", "test.kind", 1, {"x": "y"}, STORED)
    with safetensors.safe_open(tmp_path / "a", "pt") as file:
        metadata = file.metadata()
    safetensors.torch.save_file(
        safetensors.torch.load_file(tmp_path / "a"), tmp_path / "b", metadata
    )
    assert read_container(tmp_path / "b", "test.kind", 1).checksum == checksum


def test_every_cut_and_every_altered_byte_is_refused():
    data = packed()
    for index in range(len(data)):
        altered = bytearray(data)
        altered[index] ^= 1
        for damaged in (data[:index], altered):
            with pytest.raises(pcmm.FormatError):
                unpack(damaged, "test.kind", 2)
    with pytest.raises(pcmm.FormatError, match="1 bytes past its end"):
        unpack(data + b"\0", "test.kind", 2)


@pytest.mark.parametrize(
    ("name", "entry", "message"),
    [
        ("bytes", {"shape": [2**40]}, "'bytes' needs 1099511627776 bytes"),
        ("bytes", {"shape": [-5]}, "'bytes' has the impossible shape"),
        ("empty", {"shape": [0, 2**62, 2**62]}, "'empty' has the impossible shape"),
        ("bytes", {"dtype": ["U8"]}, "'bytes' has the unknown dtype"),
        ("bytes", {"data_offsets": [0, 5]}, "starts at byte"),
        ("__metadata__", {"count": 7}, "is not a map of strings"),
    ],
)
def test_a_bad_header_names_the_field(name, entry, message):
    with pytest.raises(pcmm.FormatError, match=message):
        peek(with_header(lambda header: header[name].update(entry)))


def test_deeply_nested_json_is_a_format_error():
    text = b'{"a":' + b"[" * 100_000
    with pytest.raises(pcmm.FormatError, match="not valid JSON"):
        peek(len(text).to_bytes(8, "little") + text)


def test_another_format_and_a_newer_version_are_told_apart():
    with pytest.raises(pcmm.FormatError, match=r"'test\.kind', where 'other' is needed"):
        unpack(packed(), "other", 2)
    with pytest.raises(pcmm.FormatError, match=r"version 2 .* up to version 1\. Upgrade"):
        unpack(packed(), "test.kind", 1)
    assert unpack(packed(), "test.kind", 3).text("note") == "é\n"


def test_typed_access_checks_what_it_returns():
    container = peek(bytearray(packed()))
    assert container.integer("count", 0, 7) == 7
    view = container.array("transposed", (np.int8, np.int64), (None, 2))
    assert np.array_equal(view, ARRAYS["transposed"])
    assert not view.flags.writeable
    for access, message in [
        (lambda: container.integer("count", 0, 6), "'count' is 7, not from 0 to 6"),
        (lambda: container.hex("note"), "'note' is not hexadecimal"),
        (lambda: container.choice("count", ["a", "b"]), "not one of a, b"),
        (lambda: container.json("absent"), "'absent' is missing"),
        (lambda: container.array("bytes", np.int8), "has dtype U8, not I8"),
        (lambda: container.array("bytes", np.uint8, (None, 1)), r"not \(any, 1\)"),
    ]:
        with pytest.raises(pcmm.FormatError, match=message):
            access()


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    def chunks():
        yield b"new"
        raise KeyboardInterrupt

    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        write_atomically(tmp_path / "file", chunks())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_write_follows_a_link_and_names_the_path_that_failed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_atomically(tmp_path / "link", [b"data"], private=True)
    assert (tmp_path / "real").read_bytes() == b"data"
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o600
    with pytest.raises(FileNotFoundError, match="absent/file"):
        write_atomically(tmp_path / "absent" / "file", [b""])
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="device or a pipe"):
        write_atomically(tmp_path / "pipe", [b""])
