"""The loaded module: its arguments, its copies, and the client halves that it refuses."""

import copy
import dataclasses
import hashlib
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import pcmm_torch as pcmm
from pcmm_torch import paillier
from pcmm_torch._bundle.folder import read_manifest
from pcmm_torch._client.links import Link
from pcmm_torch._load import _onnx_module
from pcmm_torch._onnx.run.client_half import ClientHalf
from tests.onnx.models import normal, parse

X, INDEX = torch.from_numpy(normal(1, 4)), torch.tensor([2, 0])


@pytest.fixture
def module(bundle):
    model = parse(
        """(float[1, 4] self, int32[N] index) => (float[1, N] y) {
            h = MatMul(self, w)
            y = Gather<axis = 1>(h, index)
        }""",
        w=normal(4, 3),
    )
    pcmm.export(model, bundle)
    return pcmm.load(bundle)


def test_inputs_go_in_order_or_by_name_in_any_form(module):
    y = module(X, INDEX)
    assert torch.equal(module(X.double().numpy(), index=[2, 0]), y)
    assert torch.equal(module.forward(index=INDEX, self=X.clone().requires_grad_()), y)
    assert module(X, INDEX[:0]).shape == (1, 0)
    assert not module.training


def test_the_ports_describe_the_graph(module, bundle):
    assert module.inputs == (("self", (1, 4), np.float32), ("index", ("N",), np.int32))
    assert ClientHalf.parse((bundle / "client.onnx").read_bytes()).ports() == (
        module.inputs,
        module.outputs,
    )
    assert "'index' (any,) -> 'y' (1, any)" in repr(module)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((X,), {}, TypeError, "takes the inputs 'self', 'index'"),
        ((X, INDEX), {"index": INDEX}, TypeError, "each once"),
        ((X,), {"idx": INDEX}, TypeError, "'idx' by name"),
        ((X.T, INDEX), {}, ValueError, r"shape \(4, 1\), but the model takes \(1, 4\)"),
        ((X.expand(2, 4), INDEX), {}, ValueError, "one sample at a time"),
        ((X, INDEX.float()), {}, TypeError, "takes int32, not floats"),
        ((X, INDEX << 40), {}, pcmm.RangeError, "int32 cannot hold"),
        ((X.double() * 1e300, INDEX), {}, pcmm.RangeError, "float32 cannot hold"),
        ((X, INDEX + 9), {}, ValueError, r"cannot run.*bounds, idx=\? .* range \[-\d"),
        (("text", INDEX), {}, TypeError, "integers or real numbers"),
    ],
)
def test_a_bad_call_is_refused_with_the_reason(module, args, kwargs, error, message):
    with pytest.raises(error, match=message):
        module(*args, **kwargs)


def test_copies_threads_and_paillier_give_the_same(module, bundle):
    wide = pcmm.load(bundle, key=paillier.SecretKey.generate(bits=2048))
    modules = [wide, copy.deepcopy(module), pickle.loads(pickle.dumps(module)), *[module] * 8]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda m: m(X, INDEX), modules))
    assert all(torch.equal(y, results[0]) for y in results)


def test_it_takes_no_skeleton_and_is_not_exported_again(module, bundle, tmp_path):
    with pytest.raises(ValueError, match="Leave out model="):
        pcmm.load(bundle, model=torch.nn.Linear(4, 3))
    with pytest.raises(pcmm.UnsupportedError, match="loaded from an ONNX bundle"):
        pcmm.export(module, tmp_path / "again")


def test_telemetry_is_off_before_onnxruntime_is_imported():
    script = """if True:
        import os, sys
        seen = []
        def note(event, args):
            if event == "import" and args[0] == "onnxruntime":
                seen.append(os.environ["ORT_DISABLE_TELEMETRY"])
                os._exit(0 if seen == ["1"] else 1)
        sys.addaudithook(note)
        import pcmm_torch._onnx
        sys.exit(2)
    """
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


def build_from(bundle, model):
    """A client from `model`, under a manifest that vouches for it."""
    data, manifest = model.SerializeToString(), read_manifest(bundle)
    half = manifest.client._replace(size=len(data), sha256=hashlib.sha256(data).hexdigest())
    manifest = dataclasses.replace(manifest, client=half)
    return _onnx_module(manifest, data, Link(transport=pcmm.Evaluator(bundle)))


def branch(*nodes, initializers=()):
    graph = helper.make_graph(nodes, "branch", [], [], initializers)
    return helper.make_node("If", ["flag"], ["unused"], then_branch=graph, else_branch=graph)


@pytest.mark.parametrize("place", ["initializer", "constant", "subgraph", "sparse", "function"])
def test_a_client_half_with_external_data_is_refused(module, bundle, place):
    model = onnx.load(bundle / "client.onnx")
    assert torch.equal(build_from(bundle, model)(X, INDEX), module(X, INDEX))
    tensor = numpy_helper.from_array(np.zeros(4, np.uint8), "outside")
    onnx.external_data_helper.set_external_data(tensor, "notes.txt")
    constant = helper.make_node("Constant", [], ["outside"], value=tensor)
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "sparse":
        model.graph.sparse_initializer.add().values.CopyFrom(tensor)
    elif place == "function":
        model.functions.add(name="F", domain="local").node.append(constant)
    else:
        inner = branch(branch(initializers=[tensor]))
        model.graph.node.append(constant if place == "constant" else inner)
    with pytest.raises(pcmm.FormatError, match="external data in 'outside'"):
        build_from(bundle, model)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("domain", "operator"), [("local", "Relu"), ("", "Peek"), ("com.microsoft", "EPContext")]
)
def test_a_client_half_with_a_custom_operator_is_refused(module, bundle, domain, operator, nested):
    model = onnx.load(bundle / "client.onnx")
    node = helper.make_node(operator, [], ["unused"], domain=domain)
    model.graph.node.append(branch(node) if nested else node)
    with pytest.raises(pcmm.FormatError, match=f"custom operator '.*{operator}'"):
        build_from(bundle, model)


@pytest.mark.parametrize(
    "change",
    [{"layers": ["other"]}, {"layers": []}, {"shape": [2, 4, 3]}, {"kind": "conv"}, {"input": "z"}],
)
def test_a_call_that_does_not_fit_is_refused(module, bundle, change):
    model = onnx.load(bundle / "client.onnx")
    description = json.loads(model.metadata_props[0].value)
    description["calls"][0] |= change
    model.metadata_props[0].value = json.dumps(description)
    with pytest.raises(pcmm.FormatError):
        build_from(bundle, model)
