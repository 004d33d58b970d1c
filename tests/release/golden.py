"""Makes the golden files that every later release must open: python -m tests.release.golden

A folder that exists is never written again. The keys in them are public, and protect nothing.
"""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

import pcmm_torch as pcmm

from .advanced import advanced

FILES = Path(__file__).parent / "files"
PASSWORD = "golden"

WEIGHTS = torch.tensor([[3, 0, -7], [0, 0, 0], [5, 5, -127], [1, -1, 0]])
INTEGERS = torch.tensor([[1, -2], [0, 9], [-9, 4]])
REALS = torch.tensor([[0.5, -48.0], [-3.5, 112.0]], dtype=torch.float64)
REAL_RANGES = torch.tensor([3.5, 112.0])  # at 4 bits, each real is a whole number of steps
SAMPLES = ((torch.arange(12) * 5 % 11 - 5) / 7).reshape(2, 2, 3)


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


def gls254(folder):
    keys_and_tensors(folder, pcmm.SecretKey.generate(curve="gls254"))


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


def defaults(folder):
    """Automatic bits, which tell a drowned result, and the hashes and a pickle of both curves."""
    pcmm.export(pcmm.convert(exact_model()), folder / "pytorch.pcmm")
    pcmm.export(onnx_model(), folder / "onnx.pcmm")
    private = pcmm.convert(exact_model(), curve="gls254")
    (folder / "gls254.pickle").write_bytes(pickle.dumps(private))
    results = {
        "pytorch": private(SAMPLES).detach(),
        "onnx": pcmm.load(folder / "onnx.pcmm")(SAMPLES[0]),
    }
    save_file(results, folder / "results.safetensors")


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


def exact_model():
    """`torch_model` without the steps whose last bits depend on the CPU."""
    first, _, second, _, third = torch_model()
    return nn.Sequential(first, nn.ReLU(), second, third)


def attention_model():
    model = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    for index, tensor in enumerate(model.parameters()):
        tensor.data = torch.cos(torch.arange(tensor.numel()) * 2.0 + index).reshape(tensor.shape)
    return model.eval()


def pickles(folder):
    """Each thing by `pickle` and by `torch.save`, and the results that the layers gave."""
    from pcmm_torch import paillier

    release = FILES / pcmm.__version__
    key = pcmm.SecretKey.load(release / "elgamal" / "secret")
    things = {
        "tensor": key.public_key.encrypt(REALS, max_abs=REAL_RANGES, bits=4),
        "public": key.public_key,
        "paillier-public": paillier.PublicKey.load(release / "paillier" / "public"),
        "plan": pcmm.Plan.compile(WEIGHTS),
        "linear": pcmm.EncryptedLinear.from_float(WEIGHTS.float(), torch.ones(4)),
        "conv": pcmm.EncryptedConv.from_float(torch_model()[0], per_channel=True),
        "converted": pcmm.convert(exact_model()),
        "simulated": pcmm.convert(exact_model(), weight_bits=5, simulate=True),
        "attention": pcmm.convert(attention_model(), weight_bits=14),
        "loaded": pcmm.load(release / "bundles" / "pytorch.pcmm", model=torch_model()),
        "loaded-onnx": pcmm.load(release / "bundles" / "onnx.pcmm"),
        "evaluator": pcmm.Evaluator(release / "bundles" / "onnx.pcmm"),
    }
    things["report"] = pcmm.summary(things["converted"], SAMPLES)
    enc = key.public_key.encrypt(SAMPLES, max_abs=1.0)
    results = {name: key.decrypt(things[name](enc)) for name in ("linear", "conv")}
    results |= {name: things[name](SAMPLES).detach() for name in ("converted", "simulated")}
    results["loaded-onnx"] = things["loaded-onnx"](SAMPLES[0])
    save_file(results, folder / "results.safetensors")
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
        torch.save(thing, folder / f"{name}.pt")


def requests(folder):
    """All that a client sends to the server of pytorch.pcmm, and the body of each reply."""
    from tests.server.parties import in_thread
    from tests.server.relay import relay_to

    release = FILES / pcmm.__version__
    key = pcmm.SecretKey.load(release / "elgamal" / "secret")
    bundle = release / "bundles" / "pytorch.pcmm"
    with in_thread(bundle, token=PASSWORD) as server, relay_to(server) as relay:
        pcmm.load(relay.url, model=torch_model(), key=key, token=PASSWORD)(SAMPLES)
    for index, exchange in enumerate(relay.exchanges):
        head = b"\r\n".join(exchange.head.strip().splitlines())
        (folder / f"{index}.request").write_bytes(head + b"\r\n\r\n" + exchange.request)
        (folder / f"{index}.reply").write_bytes(exchange.reply)


def main():
    schemes = elgamal, gls254, paillier, packed, tfhe
    for make in (*schemes, plans, bundles, defaults, pickles, requests, advanced):
        if not (folder := FILES / pcmm.__version__ / make.__name__).exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (draft := Path(scratch, "draft")).mkdir()
                make(draft)
                draft.rename(folder)
            print(f"wrote {folder}")


if __name__ == "__main__":
    main()
