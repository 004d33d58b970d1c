"""The manifest: its strict parser, and the digest that binds a bundle together."""

import dataclasses
import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._bundle.manifest import Manifest


def sealed(fields):
    """The fields as bytes, with the digest that the format's description gives them."""
    content = {name: value for name, value in fields.items() if name != "digest"}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return json.dumps(content | {"digest": hashlib.sha256(text.encode()).hexdigest()}).encode()


@pytest.fixture
def fields(bundle):
    return json.loads((bundle / "manifest.json").read_bytes())


def test_the_digest_follows_the_content_and_not_its_layout(bundle, fields):
    manifest = read_manifest(bundle)
    assert Manifest.parse(manifest.to_bytes()) == manifest
    assert Manifest.parse(sealed(fields)).digest == manifest.digest
    for half in (manifest.client, manifest.server):
        assert half.sha256 == hashlib.sha256((bundle / half.name).read_bytes()).hexdigest()
    changed = dataclasses.replace(manifest, server=manifest.server._replace(sha256="0" * 64))
    assert changed.digest != manifest.digest


def test_load_checks_a_given_digest(bundle, make_net):
    digest = read_manifest(bundle).digest
    pcmm.load(bundle, model=make_net(), digest=digest.upper())
    with pytest.raises(pcmm.FormatError, match=f"{digest}, not the expected 0+"):
        pcmm.load(bundle, model=make_net(), digest="0" * 64)
    for malformed in ("", digest[:12]):
        with pytest.raises(ValueError, match="64 hexadecimal digits"):
            pcmm.load(bundle, model=make_net(), digest=malformed)


@pytest.mark.parametrize("name", ["client.safetensors", "server.safetensors"])
def test_an_altered_or_cut_half_is_refused(bundle, make_net, name):
    data = (bundle / name).read_bytes()
    for damaged, message in ((data[:-1], "bytes"), (data[:-1] + bytes([data[-1] ^ 1]), "checksum")):
        (bundle / name).write_bytes(damaged)
        with pytest.raises(pcmm.FormatError, match=f"{name}.*{message}"):
            pcmm.load(bundle, model=make_net())


def test_an_edit_is_caught_by_the_digest(fields):
    fields["layers"][0]["geometry"]["stride"] = [2, 2]
    with pytest.raises(pcmm.FormatError, match="'digest' does not match"):
        Manifest.parse(json.dumps(fields).encode())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"version": 3}, pcmm.FormatError, "version 3.*Upgrade"),
        ({"version": True}, pcmm.FormatError, "not an integer"),
        ({"format": "other"}, pcmm.FormatError, "'format' is 'other'"),
        ({"schemes": ["rot13"]}, pcmm.UnsupportedError, "rot13"),
        ({"source": "../x"}, pcmm.FormatError, "'source'"),
        ({"layers": []}, pcmm.FormatError, "is empty"),
        ({"layers": [{}]}, pcmm.FormatError, r"layers\[0\].geometry' is missing"),
        ({"client": {"size": 2**60}}, pcmm.FormatError, "max_file_bytes"),
    ],
)
def test_a_wrong_field_is_named(fields, change, error, message):
    with pytest.raises(error, match=message):
        Manifest.parse(sealed(fields | change))


@pytest.mark.parametrize("data", [b"", b"[]", b"\xff", b"[" * 10**5, b'{"a":1,"a":2}', b"NaN"])
def test_what_is_no_json_object_is_refused(data):
    with pytest.raises(pcmm.FormatError, match="JSON"):
        Manifest.parse(data)


def test_a_manifest_that_misstates_the_server_half_is_refused(bundle, fields):
    for change, message in (({"plan": 0}, "not the plan of"), ({"output_bound": 4}, "bound")):
        layers = [fields["layers"][0], fields["layers"][1] | change]
        (bundle / "manifest.json").write_bytes(sealed(fields | {"layers": layers}))
        with pytest.raises(pcmm.FormatError, match=f"{message}.* layer '4'"):
            pcmm.Evaluator(bundle)


@pytest.mark.parametrize("limit", ["MAX_LAYERS", "MAX_HEADER_BYTES", "MAX_FILE_BYTES"])
def test_limits_apply(bundle, monkeypatch, limit):
    monkeypatch.setenv(f"PCMM_{limit}", "1")
    with pytest.raises(pcmm.FormatError, match=limit.lower()):
        pcmm.Evaluator(bundle)


def places(value):
    """Every (holder, key) in a JSON value."""
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@given(st.data())
def test_any_changed_value_is_read_back_or_refused_cleanly(fields, data):
    changed = json.loads(json.dumps(fields))
    holder, key = data.draw(st.sampled_from(list(places(changed))))
    holder[key] = data.draw(st.sampled_from([None, True, -1, 1.5, 3, 2**70, "x", [], [[]], {}]))
    try:
        manifest = Manifest.parse(sealed(changed))
    except pcmm.PcmmError:
        return
    assert json.loads(manifest.to_bytes()) == json.loads(sealed(changed))
