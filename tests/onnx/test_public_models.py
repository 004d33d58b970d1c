"""Models that other people exported, from several frameworks, against onnxruntime."""

import gzip

import numpy as np
import onnx
import pytest

import pcmm_torch as pcmm
from tests.onnx.models import arrays, assert_close, distance, reference, session

LINEAR = ("Gemm", "MatMul", "Conv", "LinearClassifier")
# How each MNIST model wants its pixels.
PIXELS = {
    "zoo_mnist8": lambda x: x / 255,
    "tribuo_cnn": lambda x: x,
    "tribuo_skl_lr": lambda x: x[:, ::-1],
    "external-data/mnist": lambda x: (x / 255 - 0.1307) / 0.3081,
    "espdl_mlp": lambda x: x / 255,
}
SMALL = [*PIXELS, "moose_mlp", "tfl_sine"]
LARGE = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("espdl_nhwc", "qdq", "ultraface_slim")
]


def sample_shape(oracle):
    return [size if isinstance(size, int) else 1 for size in oracle.get_inputs()[0].shape]


def uniform(oracle, count):
    return np.random.default_rng(0).random((count, *sample_shape(oracle)), np.float32)


@pytest.mark.parametrize("name", [*SMALL, *LARGE])
def test_every_linear_node_runs_encrypted_as_it_is_simulated(test_data, bundle, name):
    path = test_data / "onnx" / f"{name}.onnx"
    report = pcmm.export(path, bundle)
    assert len(report.layers) == sum(n.op_type in LINEAR for n in onnx.load(path).graph.node)
    assert not any(n.op_type in LINEAR for n in onnx.load(bundle / "client.onnx").graph.node)
    (x,) = uniform(session(path), 1)
    assert_close(arrays(pcmm.load(bundle)(x)), arrays(pcmm.load(bundle, simulate=True)(x)), 0)


@pytest.mark.parametrize("name", [*SMALL, *LARGE])
def test_results_are_close_to_onnxruntime_s(test_data, bundle, name):
    path = test_data / "onnx" / f"{name}.onnx"
    pcmm.export(
        path, bundle, **({} if name == "qdq" else {"weight_bits": 14, "activation_bits": 14})
    )
    oracle, module = session(path), pcmm.load(bundle, simulate=True)
    inputs = uniform(oracle, 20)
    ours = zip(*(arrays(module(x)) for x in inputs), strict=True)
    theirs = zip(*(reference(oracle, x) for x in inputs), strict=True)
    for got, expected in zip(ours, theirs, strict=True):
        assert distance(got, expected) < (0.02 if name == "qdq" else 0.01)


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PIXELS)
def test_mnist_models_give_onnxruntime_s_class(test_data, bundle, name, count):
    path = test_data / "onnx" / f"{name}.onnx"
    data = gzip.decompress((test_data / "mnist" / "t10k-images-idx3-ubyte.gz").read_bytes())
    pixels = np.frombuffer(data, np.uint8, offset=16).reshape(-1, 784)[:count]
    pcmm.export(path, bundle)
    oracle, module = session(path), pcmm.load(bundle, simulate=True)
    batch, *shape = oracle.get_inputs()[0].shape
    batches = PIXELS[name](pixels.astype(np.float32)).reshape(-1, 1 if batch == 1 else 100, *shape)
    ours = np.concatenate([arrays(module(x))[-1] for x in batches])
    theirs = np.concatenate([reference(oracle, x)[-1] for x in batches])
    same = (ours.argmax(1) == theirs.argmax(1)).sum()
    print(f"{name}: {same} of {count}")
    assert same >= 0.993 * count
