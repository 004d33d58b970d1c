"""Whole models from ONNX and Hugging Face, over HTTP."""

import dataclasses
import hashlib
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import pcmm_torch as pcmm
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch.cli import main
from tests.server.parties import TOKEN, in_thread


@pytest.fixture(scope="module")
def onnx_bundle(tmp_path_factory):
    random = np.random.default_rng(0)
    shapes = {"kernel": (3, 1, 3, 3), "matrix": (4, 48), "bias": (4,)}
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["x", "kernel"], ["a"], name="../a b/conv?\u00e9"),
            helper.make_node("Relu", ["a"], ["b"]),
            helper.make_node("Flatten", ["b"], ["c"]),
            helper.make_node("Gemm", ["c", "matrix", "bias"], ["y"], transB=1),
        ],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 1, 6, 6])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 4])],
        [numpy_helper.from_array(random.standard_normal(s, "f"), n) for n, s in shapes.items()],
    )
    folder = tmp_path_factory.mktemp("onnx")
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "net.onnx")
    pcmm.export(folder / "net.onnx", folder / "net.pcmm")
    return folder / "net.pcmm"


def test_an_onnx_model_gives_the_in_process_result_to_python_and_to_pcmm_infer(
    onnx_bundle, tmp_path, monkeypatch
):
    x = torch.randn(5, 1, 6, 6)
    expected = pcmm.load(onnx_bundle)(x)
    np.save(tmp_path / "x.npy", x.numpy())
    monkeypatch.setenv("PCMM_TOKEN", TOKEN)
    with in_thread(onnx_bundle, token=TOKEN) as server:
        assert torch.equal(pcmm.load(server.url, token=TOKEN)(x), expected)
        infer = ["infer", server.url, str(tmp_path / "x.npy"), "-o", str(tmp_path / "y.npy")]
        assert main([*infer, "--digest", "0" * 64]) == 1
        assert main([*infer, "--digest", read_manifest(onnx_bundle).digest]) == 0
        half = onnx.load_from_string(server.get("/v1/client").content)
    assert np.array_equal(np.load(tmp_path / "y.npy"), expected.numpy())
    assert max((np.prod(tensor.dims) for tensor in half.graph.initializer), default=0) <= 4


def reads_a_file(model):
    tensor = model.graph.initializer.add(name="loot", data_type=TensorProto.UINT8, dims=[8])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="notes.txt")


def has_a_custom_operator(model):
    model.opset_import.add(domain="com.example", version=1)
    model.graph.node.append(helper.make_node("Run", ["x"], ["loot"], domain="com.example"))


@pytest.mark.parametrize(
    ("spoil", "reason"), [(reads_a_file, "external"), (has_a_custom_operator, "com.example")]
)
def test_a_client_half_that_could_read_files_is_refused(
    onnx_bundle, tmp_path, monkeypatch, spoil, reason
):
    bundle = shutil.copytree(onnx_bundle, tmp_path / "net.pcmm")
    model, manifest = onnx.load(bundle / "client.onnx"), read_manifest(bundle)
    spoil(model)
    (bundle / "client.onnx").write_bytes(data := model.SerializeToString())
    half = manifest.client._replace(size=len(data), sha256=hashlib.sha256(data).hexdigest())
    (bundle / "manifest.json").write_bytes(dataclasses.replace(manifest, client=half).to_bytes())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("personal")
    with in_thread(bundle) as server, pytest.raises(pcmm.FormatError, match=reason):
        pcmm.load(server.url)


def served_and_in_process(model, skeleton, folder, run):
    private = pcmm.convert(model)
    pcmm.export(private, folder / "model.pcmm")
    with in_thread(folder / "model.pcmm") as server, torch.no_grad():
        served = run(pcmm.load(server.url, model=skeleton, timeout=600))
        return served, run(private), server.metric("pcmm_evaluation_seconds_count")


def test_a_hugging_face_model_generates_the_in_process_result_from_a_random_skeleton(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, pad_token_id=0)
    model, skeleton = (transformers.GPT2LMHeadModel(config).eval() for _ in range(2))

    def logits(each):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(each.generate(torch.tensor([[3, 1, 4]]), **options).logits)

    served, expected, requests = served_and_in_process(model, skeleton, tmp_path, logits)
    assert torch.equal(served, expected)
    assert not torch.allclose(logits(skeleton), expected, atol=0.01)
    assert requests >= (1 + 3) * 4  # an image and three tokens for each of the block's layers


@pytest.mark.slow
def test_minilm_gives_the_in_process_embedding_from_a_random_skeleton(tmp_path):
    transformers = pytest.importorskip("transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        model = transformers.AutoModel.from_pretrained(name)
        tokens = transformers.AutoTokenizer.from_pretrained(name)("A secret.", return_tensors="pt")
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    skeleton = transformers.AutoModel.from_config(model.config)
    served, expected, requests = served_and_in_process(
        model, skeleton, tmp_path, lambda each: each(**tokens).last_hidden_state
    )
    assert torch.equal(served, expected)
    assert requests >= 6 * 6 + 1
