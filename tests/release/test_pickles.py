"""What users pickled with an earlier release loads and runs, though it names private modules."""

import io
import pickle
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import pcmm_torch as pcmm
from pcmm_torch import _pickles

from .golden import FILES, INTEGERS, REALS, SAMPLES, WEIGHTS, attention_model, torch_model


@pytest.fixture(params=sorted(path.name for path in FILES.iterdir()))
def release(request):
    return FILES / request.param


@pytest.fixture(params=["pickle", "pt"])
def stored(request, release):
    def load(name):
        path = release / "pickles" / f"{name}.{request.param}"
        if request.param == "pt":
            return torch.load(path, weights_only=False)
        return pickle.loads(path.read_bytes())

    return load


@pytest.fixture
def key(release):
    return pcmm.SecretKey.load(release / "elgamal" / "secret")


@pytest.fixture
def results(release):
    return load_file(release / "pickles" / "results.safetensors")


def test_a_tensor_a_key_and_a_plan(stored, key):
    assert stored("public") == key.public_key
    assert torch.equal(key.decrypt(stored("tensor")), REALS)
    enc = stored("public").encrypt(INTEGERS, max_abs=9)
    assert torch.equal(key.decrypt(stored("plan") @ enc), WEIGHTS @ INTEGERS)


def test_a_paillier_key(stored, release):
    paillier = pytest.importorskip("pcmm_torch.paillier")
    assert stored("paillier-public") == paillier.PublicKey.load(release / "paillier" / "public")


@pytest.mark.parametrize("name", ["linear", "conv"])
def test_a_layer_gives_the_same_bits(stored, key, results, name):
    enc = key.public_key.encrypt(SAMPLES, max_abs=1.0)
    assert torch.equal(key.decrypt(stored(name)(enc)), results[name])


@pytest.mark.parametrize("name", ["converted", "simulated"])
def test_a_converted_model_gives_the_same_bits_and_can_be_kept_again(
    stored, results, name, tmp_path
):
    private = stored(name)
    assert torch.equal(private(SAMPLES), results[name])
    assert torch.equal(pickle.loads(pickle.dumps(private))(SAMPLES), results[name])
    assert all(0 < layer.error < 0.1 for layer in pcmm.summary(private, SAMPLES).layers)
    assert len(pcmm.export(private, tmp_path / "again.pcmm").layers) == 3


def test_converted_attention(stored):
    x = torch.linspace(-1, 1, 24).reshape(2, 3, 4).sin()
    torch.testing.assert_close(stored("attention")(x), attention_model()(x), rtol=0, atol=0.02)


def test_a_model_that_was_loaded_from_a_bundle(stored):
    torch.testing.assert_close(stored("loaded")(SAMPLES), torch_model()(SAMPLES), rtol=0, atol=0.01)


def test_a_module_that_was_loaded_from_an_onnx_bundle(stored, results):
    pytest.importorskip("onnxruntime")
    assert torch.equal(stored("loaded-onnx")(SAMPLES[0]), results["loaded-onnx"])


def test_an_evaluator(stored, key):
    reply = stored("evaluator")("first", key.public_key.encrypt(INTEGERS.T, max_abs=9))
    rows = (WEIGHTS * 8191 / WEIGHTS.abs().amax(1, keepdim=True).clamp(min=1)).round().long()
    assert torch.equal(key.decrypt(reply), INTEGERS.T @ rows.T)


class NamesSeen(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.ours = set()

    def find_class(self, module, name):
        if module.startswith("pcmm_torch"):
            self.ours.add(f"{module}.{name}")
        return super().find_class(module, name)


def test_a_new_pickle_of_anything_names_the_entry_point_alone(release):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("gmpy2")
    for path in release.glob("*/*.pickle"):
        again = NamesSeen(pickle.dumps(pickle.loads(path.read_bytes())))
        again.load()
        assert again.ours == {"pcmm_torch._pickles.restore"}, path.name


def test_a_pickle_of_a_later_release_says_to_upgrade():
    class Later:
        def __reduce__(self):
            return _pickles.restore, (_pickles.VERSION + 1, "Plan", "__new__")

    with pytest.raises(pcmm.FormatError, match="Upgrade"):
        pickle.loads(pickle.dumps(Later()))


def test_a_pickle_opens_before_any_import_and_no_import_hook_is_left(release):
    script = """
import pickle, sys
plan = pickle.load(open(sys.argv[1], "rb"))
assert plan.shape == (4, 3)
assert not [hook for hook in sys.meta_path if type(hook).__module__.startswith("pcmm_torch")]
"""
    subprocess.run([sys.executable, "-c", script, release / "pickles" / "plan.pickle"], check=True)


def test_a_report(stored):
    report = stored("report")
    assert [layer["name"] for layer in report.to_dict()["layers"]] == ["0", "2", "3"]
    assert "Rounds          3" in str(report)
