"""The files of every release so far open, and mean what they meant."""

import pickle

import pytest
import torch
from safetensors.torch import load_file

import pcmm_torch as pcmm

from .golden import FILES, INTEGERS, PASSWORD, REALS, SAMPLES, WEIGHTS, exact_model, torch_model


@pytest.fixture(params=sorted(path.name for path in FILES.iterdir()))
def release(request):
    return FILES / request.param


def test_this_release_has_its_files():
    assert (FILES / pcmm.__version__).is_dir(), "run python -m tests.release.golden"


def in_any_release(*names):
    folders = sorted(folder for name in names for folder in FILES.glob(f"*/{name}"))
    return [pytest.param(folder, id=f"{folder.parent.name}-{folder.name}") for folder in folders]


@pytest.mark.parametrize("folder", in_any_release("elgamal", "gls254", "paillier"))
def test_keys_and_tensors(folder):
    module = pytest.importorskip("pcmm_torch.paillier") if folder.name == "paillier" else pcmm
    key = module.SecretKey.load(folder / "secret")
    locked = module.SecretKey.load(folder / "secret-with-password", password=PASSWORD)
    assert key.public_key == locked.public_key == module.PublicKey.load(folder / "public")
    for name, values in {
        "integers": INTEGERS,
        "product": WEIGHTS @ INTEGERS,
        "reals": REALS,
    }.items():
        found = key.decrypt(pcmm.EncryptedTensor.load(folder / name))
        torch.testing.assert_close(found, values, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["bitplane", "cussen", "schoolbook", "sparse"])
def test_plans(release, name):
    plan = pcmm.Plan.load(release / "plans" / name)
    key = pcmm.SecretKey.load(release / "elgamal" / "secret")
    product = plan @ pcmm.EncryptedTensor.load(release / "elgamal" / "integers")
    assert torch.equal(key.decrypt(product), WEIGHTS @ INTEGERS)


def test_a_bundle_from_pytorch(release):
    x, skeleton = torch.linspace(-1, 1, 12).reshape(2, 2, 3), torch_model().to("meta")
    private = pcmm.load(release / "bundles" / "pytorch.pcmm", model=skeleton)
    torch.testing.assert_close(private(x), torch_model()(x), rtol=0, atol=0.01)


def test_a_bundle_from_onnx(release):
    pytest.importorskip("onnxruntime")
    x, w = INTEGERS.T.float(), WEIGHTS.float()
    private = pcmm.load(release / "bundles" / "onnx.pcmm")
    torch.testing.assert_close(private(x), (x @ w.T + 1).relu() @ w, rtol=0.005, atol=0.1)


@pytest.mark.parametrize("curve", ["p256", "gls254"])
@pytest.mark.parametrize("folder", in_any_release("defaults"))
def test_automatic_bits_give_the_same_results_and_both_curves_check_them(folder, curve):
    pytest.importorskip("onnxruntime")
    then, options = load_file(folder / "results.safetensors"), {"curve": curve, "verify": True}
    private = pcmm.load(folder / "pytorch.pcmm", model=exact_model().to("meta"), **options)
    assert torch.equal(private(SAMPLES), then["pytorch"])
    assert torch.equal(pcmm.load(folder / "onnx.pcmm", **options)(SAMPLES[0]), then["onnx"])
    unpickled = pickle.loads((folder / "gls254.pickle").read_bytes())
    assert torch.equal(unpickled(SAMPLES), then["pytorch"])


def test_packed_keys_jobs_and_products(release):
    packed, folder = pytest.importorskip("pcmm_torch.packed"), release / "packed"
    key, job = packed.SecretKey.load(folder / "secret"), packed.Matmul.load(folder / "matmul")
    product = packed.EncryptedMatrix.load(folder / "product")
    assert torch.equal(job.decrypt(product, key), WEIGHTS @ INTEGERS)

    job, x = packed.SparseMatvec.load(folder / "sparse-matvec"), INTEGERS[:, 0]
    left, right = job.encrypt_left(WEIGHTS, key.public_key), job.encrypt_right(x, key.public_key)
    product = job.multiply(left, right, key.evaluation_key(job))
    assert torch.equal(job.decrypt(product, key), WEIGHTS @ x)
    job, public = packed.LinearJob.load(folder / "linear-job"), packed.SecretKey.generate("ckks")
    assert job.encrypt_left(torch.ones(2, 8), public.public_key).to_bytes()


def test_tfhe_keys_and_integers(release):
    pytest.importorskip("pcmm_tfhe_native")
    from pcmm_torch import tfhe

    key = tfhe.SecretKey.load(release / "tfhe" / "secret")
    for name, values in {"integers": INTEGERS.tolist(), "sum": [-2]}.items():
        assert key.decrypt(tfhe.EncryptedIntegers.load(release / "tfhe" / name)).tolist() == values
