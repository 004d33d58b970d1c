"""Files as they come: with external data, damaged, or not ONNX at all."""

import random

import numpy as np
import onnx
import pytest

import pcmm_torch as pcmm
from tests.onnx.models import normal, parse, reference, session


def model():
    return parse(
        """(float[N, 2, 4] x) => (float[N, 3] y) {
            c = Conv<pads = [1, 1], strides = [2]>(x, k)
            f = Flatten(c)
            t = Transpose(w)
            y = Gemm<alpha = 2.0>(f, t, b)
        }""",
        k=normal(2, 2, 3), w=normal(3, 4), b=normal(3),
    )  # fmt: skip


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "net.onnx"
    onnx.save(model(), path, save_as_external_data=True, location="net.data", size_threshold=0)
    return path


def relocate(path, location):
    stored = onnx.load(path, load_external_data=False)
    stored.graph.initializer[0].external_data[0].value = location
    path.write_bytes(stored.SerializeToString())


def test_external_data_is_read_and_the_bundle_does_without_it(check, path, bundle):
    check(path, normal(1, 2, 4))
    (path.parent / "net.data").unlink()
    assert pcmm.load(bundle)(normal(1, 2, 4)).shape == (1, 3)


def test_missing_or_cut_external_data_is_named(path, bundle):
    (path.parent / "net.data").write_bytes(bytes(10))
    with pytest.raises(pcmm.FormatError, match=r"'net\.data', which cannot be read"):
        pcmm.export(path, bundle)
    (path.parent / "net.data").unlink()
    with pytest.raises(pcmm.FormatError, match=r"'net\.data', which is missing"):
        pcmm.export(path, bundle)
    with pytest.raises(pcmm.FormatError, match="not loaded"):
        pcmm.export(onnx.load(path, load_external_data=False), bundle)


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(path, bundle, tmp_path, way):
    outside = tmp_path / "outside.data"
    outside.write_bytes((path.parent / "net.data").read_bytes())
    (path.parent / "link").symlink_to(outside)
    relocate(path, {"parent": "../outside.data", "absolute": str(outside), "link": "link"}[way])
    with pytest.raises(pcmm.FormatError, match="outside the model's folder"):
        pcmm.export(path, bundle)
    assert not bundle.exists()


def cached(path, cache, shared=False):
    """The model and its data as Hugging Face's cache has them. Returns the model's link."""
    blobs, snapshot = cache / "models--a--b/blobs", cache / "models--a--b/snapshots/c/onnx"
    store = cache / "blobs"
    for folder in (blobs, snapshot, store / "a1", store / "b2"):
        folder.mkdir(parents=True)
    (store / ".huggingface-shared-blobs").touch()
    for name, blob in (("net.onnx", "a1"), ("net.data", "b2")):
        (path.parent / name).rename(store / blob / blob if shared else blobs / blob)
        if shared:
            (blobs / blob).symlink_to(f"../../blobs/{blob}/{blob}")
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    return snapshot / "net.onnx"


@pytest.mark.parametrize("way", ["cache", "shared cache", "lone link", "hard link"])
def test_a_model_behind_links_finds_its_data(simulated, path, tmp_path, way):
    if way == "lone link":
        (link := tmp_path / "latest.onnx").symlink_to(path)
    elif way == "hard link":
        (tmp_path / "twin").hardlink_to((link := path).with_suffix(".data"))
    else:
        link = cached(path, tmp_path / "hub", shared=way != "cache")
    x = normal(1, 2, 4)
    simulated(link, x, expected=reference(session(model()), x))


@pytest.mark.parametrize("hop", ["snapshots/c/onnx/net.data", "blobs/b2"])
def test_links_in_a_cache_lead_to_no_other_file(path, bundle, tmp_path, hop):
    (outside := tmp_path / "hub" / "notes").parent.mkdir()
    outside.write_bytes(path.with_suffix(".data").read_bytes())
    link = cached(path, tmp_path / "hub")
    (tmp_path / "hub/models--a--b" / hop).unlink()
    (tmp_path / "hub/models--a--b" / hop).symlink_to(outside)
    with pytest.raises(pcmm.FormatError, match="outside the model's folder"):
        pcmm.export(link, bundle)


FUNCTIONS = """
    <domain: "local", opset_import: ["" : 18]>
    Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]>
    Passing <given> (a) => (b) { b = local.Leaky <slope: float = @given> (a) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]>
    Steep <given: float = 3.0> (a) => (b) {
        flag = Constant <value = bool {1}> ()
        b = If(flag) <
            then_branch = yes () => (float[N] c) { c = local.Passing <given: float = @given> (a) },
            else_branch = no () => (float[N] c) { c = Identity(a) }>
    }
"""


@pytest.mark.parametrize(
    ("call", "slope"),
    [
        ("Leaky", 0.5),
        ("Leaky <slope = 0.25>", 0.25),
        ("Passing", 0.5),
        ("Passing <given = 2.0>", 2),
        ("Steep", 3),
        ("Steep <given = 4.0>", 4),
    ],
)
def test_a_function_keeps_its_default_attributes_at_any_depth(simulated, call, slope):
    body = f"{{ h = MatMul(x, w)  g = local.Passing <given = 1.0> (h)  y = local.{call} (g) }}"
    graph = parse(f"(float[2] x) => (float[2] y) {body} {FUNCTIONS}", w=np.eye(2, dtype="f"))
    simulated(graph, np.float32([-2, 2]), expected=[np.float32([-2 * slope, 2])])


@pytest.mark.parametrize(
    "data", [b"", b"a,b\n1,2\n", b"PK\x03\x04", model().SerializeToString()[:99]]
)
def test_a_file_that_is_not_onnx_is_refused(tmp_path, bundle, data):
    (tmp_path / "x.onnx").write_bytes(data)
    with pytest.raises(pcmm.FormatError, match=r"x\.onnx.* is not an ONNX model"):
        pcmm.export(tmp_path / "x.onnx", bundle)


def test_a_name_that_is_not_text_is_refused(tmp_path, bundle):
    (tmp_path / "x.onnx").write_bytes(
        model().SerializeToString().replace(b"Flatten", b"Fl\xe4tten")
    )
    with pytest.raises(pcmm.FormatError, match="not UTF-8"):
        pcmm.export(tmp_path / "x.onnx", bundle)


def test_an_opset_from_the_future_is_refused(bundle):
    future = model()
    future.opset_import[0].version = 999
    with pytest.raises(pcmm.UnsupportedError, match="opset 999"):
        pcmm.export(future, bundle)


def test_a_damaged_file_exports_or_gets_a_clear_error(tmp_path, bundle):
    data, draw, refused = model().SerializeToString(), random.Random(0), 0
    for _ in range(150):
        damaged = bytearray(data)
        damaged[draw.randrange(len(data))] = draw.choice([0, 1, 2, 7, 127, 255])
        (tmp_path / "x.onnx").write_bytes(damaged)
        try:
            pcmm.export(tmp_path / "x.onnx", bundle, overwrite=True)
        except pcmm.PcmmError:
            refused += 1
        except ValueError as error:
            refused += 1
            if "nothing to encrypt" not in str(error):
                raise
    assert 50 < refused < 150
