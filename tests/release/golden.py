"""Makes the golden files that every later release must open: python -m tests.release.golden

A folder that exists is never written again. The keys in them are public, and protect nothing.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import pcmm_torch as pcmm

FILES = Path(__file__).parent / "files"
PASSWORD = "golden"

WEIGHTS = torch.tensor([[3, 0, -7], [0, 0, 0], [5, 5, -127], [1, -1, 0]])
INTEGERS = torch.tensor([[1, -2], [0, 9], [-9, 4]])
REALS = torch.tensor([[0.5, -48.0], [-3.5, 112.0]], dtype=torch.float64)
REAL_RANGES = torch.tensor([3.5, 112.0])  # at 4 bits, each real is a whole number of steps


def torch_model():
    """Every kind of layer, and a buffer, with weights that depend on no generator."""
    model = nn.Sequential(
        nn.Conv1d(2, 4, 2, padding=1, groups=2),
        nn.BatchNorm1d(4),
        nn.ConvTranspose1d(4, 1, 2, stride=2),
        nn.Tanh(),
        nn.Linear(8, 2),
    )
    for index, tensor in enumerate([*model.parameters(), model[1].running_mean]):
        tensor.data = torch.cos(torch.arange(tensor.numel()) * 2.0 + index).reshape(tensor.shape)
    return model.eval()


def onnx_model():
    """relu(x @ WEIGHTS' + 1) @ WEIGHTS, for a batch of rows of 3."""
    from onnx import TensorProto, helper, numpy_helper

    nodes = [
        helper.make_node("Gemm", ["x", "w", "b"], ["h"], "first", transB=1),
        helper.make_node("Relu", ["h"], ["r"]),
        helper.make_node("MatMul", ["r", "w"], ["y"], "second"),
    ]
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 3])] for name in "xy")
    constants = {"w": WEIGHTS.float().numpy(), "b": np.ones(4, np.float32)}
    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "golden", x, y, tensors)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def keys_and_tensors(folder, key):
    key.save(folder / "secret")
    key.save(folder / "secret-with-password", password=PASSWORD)
    key.public_key.save(folder / "public")
    integers = key.public_key.encrypt(INTEGERS, max_abs=9)
    integers.save(folder / "integers")
    (WEIGHTS @ integers).save(folder / "product")
    key.public_key.encrypt(REALS, max_abs=REAL_RANGES, bits=4).save(folder / "reals")


def elgamal(folder):
    keys_and_tensors(folder, pcmm.SecretKey.generate())


def paillier(folder):
    from pcmm_torch import paillier

    keys_and_tensors(folder, paillier.SecretKey.generate(bits=2048))


def plans(folder):
    for method in ("bitplane", "cussen", "schoolbook"):
        pcmm.Plan.compile(WEIGHTS, method=method).save(folder / method)
    pcmm.Plan.compile(WEIGHTS.to_sparse()).save(folder / "sparse")


def bundles(folder):
    pcmm.export(pcmm.convert(torch_model(), weight_bits=14), folder / "pytorch.pcmm")
    pcmm.export(onnx_model(), folder / "onnx.pcmm", weight_bits=14)


def packed(folder):
    """Evaluation keys and layers take megabytes, and are left out."""
    from pcmm_torch import packed

    key, job = packed.SecretKey.generate("bfv"), packed.Matmul(4, 3, 2, max_abs=(127, 9))
    left = job.encrypt_left(WEIGHTS, key.public_key)
    right = job.encrypt_right(INTEGERS, key.public_key)
    key.save(folder / "secret")
    job.save(folder / "matmul")
    job.multiply(left, right, key.evaluation_key(job)).save(folder / "product")
    packed.SparseMatvec.from_matrix(WEIGHTS, max_abs=(127, 9)).save(folder / "sparse-matvec")
    layer = packed.EncryptedLinear.from_float(
        torch_model()[4], packed.SecretKey.generate("ckks").public_key, max_abs=(1.0, 1.0), batch=2
    )
    layer.job.save(folder / "linear-job")


def tfhe(folder):
    """The evaluation key takes megabytes, and is left out."""
    from pcmm_torch import tfhe

    key = tfhe.SecretKey.generate()
    key.save(folder / "secret")
    key.encrypt(INTEGERS, bits=4).save(folder / "integers")
    key.evaluation_key().add(key.encrypt([-1], bits=1), key.encrypt([-1], bits=1)).save(
        folder / "sum"
    )


def main():
    for make in (elgamal, paillier, plans, bundles, packed, tfhe):
        if not (folder := FILES / pcmm.__version__ / make.__name__).exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (draft := Path(scratch, "draft")).mkdir()
                make(draft)
                draft.rename(folder)
            print(f"wrote {folder}")


if __name__ == "__main__":
    main()
