"""Files as they come: with external data, damaged, or not ONNX at all."""

import random

import onnx
import pytest

import pcmm_torch as pcmm
from tests.onnx.models import normal, parse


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


@pytest.mark.parametrize(
    "data", [b"", b"a,b\n1,2\n", b"PK\x03\x04", model().SerializeToString()[:99]]
)
def test_a_file_that_is_not_onnx_is_refused(tmp_path, bundle, data):
    (tmp_path / "x.onnx").write_bytes(data)
    with pytest.raises(pcmm.FormatError, match=r"x\.onnx.* is not an ONNX model"):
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
