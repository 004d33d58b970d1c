"""Setting the limits, and what happens past each."""

import json
import math
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pcmm_torch as pcmm
from pcmm_torch._io.container import write_container
from pcmm_torch._plan.matrix import store_plan
from tests.isolation import ROOT, isolated, linux_only, memory_cap

KEY = pcmm.SecretKey.generate()


def zeros(*shape, max_abs=1):
    return KEY.public_key.encrypt(torch.zeros(shape, dtype=torch.int64), max_abs=max_abs)


def test_python_overrides_the_environment_in_every_thread(monkeypatch):
    default = pcmm.get_limits()["max_layers"]
    monkeypatch.setenv("PCMM_MAX_LAYERS", "2**5")
    assert pcmm.get_limits()["max_layers"] == 32 != default
    thread = threading.Thread(target=pcmm.set_limits, kwargs={"max_layers": 7})
    thread.start()
    thread.join()
    try:
        assert pcmm.get_limits()["max_layers"] == 7
    finally:
        pcmm.set_limits(max_layers=None)
    assert pcmm.get_limits()["max_layers"] == 32


@pytest.mark.parametrize("text", ["0", "-1", "1e6", "lots", "2**999"])
def test_a_variable_that_is_no_positive_integer_is_named(text, monkeypatch):
    monkeypatch.setenv("PCMM_MAX_ELEMENTS", text)
    with pytest.raises(ValueError, match="PCMM_MAX_ELEMENTS must be a positive integer"):
        pcmm.get_limits()


@pytest.mark.parametrize("bad", [{"elements": 1}, {"max_elements": 0}, {"max_elements": 1.5}])
def test_a_bad_setting_changes_nothing(bad):
    before = pcmm.get_limits()
    with pytest.raises((TypeError, ValueError), match="elements"):
        pcmm.set_limits(max_layers=3, **bad)
    assert pcmm.get_limits() == before


def test_the_page_lists_every_limit_with_its_default():
    page = (ROOT / "docs" / "api.md").read_text()
    rows = re.findall(r"^\| `(max_\w+)` \| (?:2\*\*(\d+)|([\d,]+))", page, re.MULTILINE)
    stated = {name: 2 ** int(bits) if bits else int(n.replace(",", "")) for name, bits, n in rows}
    assert stated.items() >= pcmm.get_limits().items()


def sized_calls(folder):
    """For a limit: calls that reach exactly the given amount of it."""
    enc, wide = zeros(3, 4), zeros(3, max_abs=2**24)
    data, weights = enc.to_bytes(), torch.ones(5, 3, dtype=torch.int8)
    enc.save(folder / "tensor")
    pcmm.Plan.compile(weights).save(folder / "plan")
    KEY.save(folder / "key")
    reading = [
        lambda: pcmm.EncryptedTensor.from_bytes(data),
        lambda: pcmm.EncryptedTensor.load(folder / "tensor"),
    ]
    return [
        ("max_elements", 12, [*reading, lambda: zeros(3, 4), lambda: zeros(12, 0), lambda: -enc]),
        ("max_elements", 20, [lambda: weights @ enc, lambda: F.pad(enc, (0, 0, 1, 1))]),
        ("max_elements", 24, [lambda: torch.cat([enc, enc]), lambda: enc.expand(2, 3, 4)]),
        ("max_dimensions", 2, [*reading, lambda: zeros(1, 1), lambda: wide[None]]),
        ("max_file_bytes", len(data), reading),
        ("max_header_bytes", int.from_bytes(data[:8], "little"), reading),
        ("max_header_bytes", len(KEY.to_bytes()), [lambda: pcmm.SecretKey.load(folder / "key")]),
        ("max_plan_side", 5, [lambda: pcmm.Plan.compile(weights.T)]),
        ("max_plan_side", 5, [lambda: pcmm.Plan.load(folder / "plan")]),
        ("max_giant_steps", 9, [lambda: KEY.decrypt(wide)]),
    ]


def test_each_limit_admits_its_value_and_refuses_one_more(tmp_path, monkeypatch):
    for name, amount, calls in sized_calls(tmp_path):
        variable = f"PCMM_{name.upper()}"
        for call in calls:
            monkeypatch.setenv(variable, str(amount))
            call()
            monkeypatch.setenv(variable, str(amount - 1))
            with pytest.raises(pcmm.RangeError, match=f"{name}={amount - 1}.*{variable}") as caught:
                call()
            assert isinstance(caught.value, pcmm.FormatError)
        monkeypatch.delenv(variable)


def test_no_setting_admits_more_axes_than_a_file_holds(monkeypatch):
    monkeypatch.setenv("PCMM_MAX_DIMENSIONS", "99")
    assert pcmm.EncryptedTensor.from_bytes(zeros(*[1] * 30).to_bytes()).ndim == 30
    with pytest.raises(pcmm.RangeError, match="30 or fewer"):
        zeros(*[1] * 31)


def test_a_pipe_is_read_to_its_end_and_no_further_than_the_limit(monkeypatch):
    data = zeros(3).to_bytes()

    def load():
        reader, writer = os.pipe()
        with os.fdopen(reader, "rb"):
            with os.fdopen(writer, "wb") as pipe:
                pipe.write(data)
            return pcmm.EncryptedTensor.load(f"/dev/fd/{reader}")

    assert load().to_bytes() == data
    monkeypatch.setenv("PCMM_MAX_FILE_BYTES", str(len(data) - 1))
    with pytest.raises(pcmm.FormatError, match="at least"):
        load()


def hollow(path, shape, format="pcmm.tensor", header_bytes=0):
    """A tensor's file that is one hole after its header, so it takes no room on the disk."""
    size = math.prod(shape) * 66
    points = {"dtype": "U8", "shape": [*shape, 2, 33], "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": {"format": format, "version": "1"}, "points": points})
    path.write_bytes((header_bytes or len(header)).to_bytes(8, "little") + header.encode())
    os.truncate(path, 8 + (header_bytes or len(header)) + size)
    return path


def refuse_with_little_memory(folder):
    path, load = Path(folder, "file"), pcmm.EncryptedTensor.load
    one, many = zeros(1), zeros(1, max_abs=2**40).expand(100_000)
    fields, arrays = store_plan(pcmm.Plan.compile(torch.ones(1, 1).long().to_sparse())._matrix)
    tall = Path(folder, "plan")
    write_container(tall, "pcmm.plan", 1, fields | {"rows": str(2**31 - 1)}, arrays)
    wide = torch.sparse_coo_tensor([[0], [0]], [1], (1, 2**31 - 1), check_invariants=True)
    column, row = pcmm.Plan.compile(np.ones((20_000, 1), np.int8)), one.expand(1, 20_000)
    for message, call in [
        ("max_elements", lambda: load(hollow(path, [2**27 + 1]))),
        ("max_elements", lambda: load(hollow(path, [0, 2**40]))),
        ("max_dimensions", lambda: load(hollow(path, [2**26] + [1] * 16))),
        ("max_file_bytes", lambda: load(hollow(path, [2**30]))),
        ("max_header_bytes", lambda: load(hollow(path, [1], header_bytes=99_000_000))),
        ("is needed", lambda: pcmm.Plan.load(hollow(path, [2**26]))),
        ("max_header_bytes", lambda: pcmm.PublicKey.load(hollow(path, [2**26]))),
        ("max_header_bytes", lambda: pcmm.SecretKey.load("/dev/zero")),
        ("safetensors", lambda: load("/dev/zero")),
        ("max_plan_side", lambda: pcmm.Plan.load(tall)),
        ("max_plan_side", lambda: pcmm.Plan.compile(wide)),
        ("max_giant_steps", lambda: KEY.decrypt(many)),
        ("max_elements", lambda: KEY.public_key.encrypt(torch.ones(1).expand(2**33), max_abs=1)),
        ("max_elements", lambda: one.expand(2**33)),
        ("max_elements", lambda: F.pad(one, (0, 2**33))),
        ("max_elements", lambda: torch.cat([many] * 2000)),
        ("max_elements", lambda: column @ row),
    ]:
        with memory_cap(32 * 2**20), pytest.raises(pcmm.FormatError, match=message):
            call()


@linux_only
def test_what_is_past_the_defaults_is_refused_within_32_megabytes(tmp_path):
    isolated(refuse_with_little_memory, tmp_path)
