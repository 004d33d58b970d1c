"""onnxruntime sessions that can reach no file, and the models that they are made from."""

import functools
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import onnxruntime
from onnx import (
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    external_data_helper,
    helper,
)

from .._display.terminal import inert
from .._errors import UnsupportedError
from .graphs import all_tensors, named

Opsets = Mapping[str, int]

OLDEST_OPSET = 7
_OLDEST_IR = 7
_LARGEST_MODEL = 2**31 - 1  # protobuf's limit


def external_tensors(model: ModelProto) -> list[TensorProto]:
    tensors = all_tensors(model)
    return [t for t in tensors if external_data_helper.uses_external_data(t) or t.external_data]


def make_model(
    opsets: Opsets,
    nodes: Iterable[NodeProto],
    inputs: Iterable[ValueInfoProto],
    outputs: Iterable[ValueInfoProto],
    initializers: Iterable[TensorProto] = (),
) -> ModelProto:
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    oldest = helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model = ModelProto(ir_version=max(oldest, _OLDEST_IR), producer_name="pcmm-torch")
    model.opset_import.extend(imports)
    model.graph.name = "client"
    model.graph.node.extend(nodes)
    model.graph.input.extend(inputs)
    model.graph.output.extend(outputs)
    model.graph.initializer.extend(initializers)
    return model


def untyped(names: Sequence[str]) -> list[ValueInfoProto]:
    """Outputs whose types onnxruntime is to infer."""
    return [ValueInfoProto(name=name) for name in names]


def serialized(model: ModelProto) -> bytes:
    if (size := sum(tensor.ByteSize() for tensor in model.graph.initializer)) > _LARGEST_MODEL:
        raise UnsupportedError(
            f"the client would hold {size} bytes of weights, and an ONNX file has room for 2 GB. "
            "Encrypt more of the layers, or export the model from PyTorch."
        )
    data: bytes = model.SerializeToString()
    return data


def reason(error: Exception) -> str:
    """An error of onnxruntime or onnx on one line, without its codes and source paths."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"/\S+\.(?:cc|h):\d+ (?:[^\n(]*::[^\n(]*\([^\n]*?\)(?: const)? )?", "", text)
    return inert(" ".join(text.split()), limit=400)


def open_session(model: ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # Fused nodes round differently from one machine to the next. Idle pools would spin on the
    # cores that encryption needs, and a model has a session between every two layers.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    data = serialized(model)
    with tempfile.TemporaryDirectory() as empty:  # or else the working directory would be searched
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", empty
        )
        try:
            return onnxruntime.InferenceSession(
                data, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except MemoryError:
            raise
        except Exception as error:  # its errors have no base class of their own
            raise UnsupportedError(
                f"onnxruntime {onnxruntime.__version__} cannot run the model: {reason(error)}"
            ) from None


def run_interruptibly(
    session: onnxruntime.InferenceSession, names: Sequence[str], feeds: Mapping[str, Any]
) -> list[Any]:
    """In another thread, because Python handles no signal while this one is in onnxruntime."""
    options = onnxruntime.RunOptions()
    with ThreadPoolExecutor(1, "pcmm-onnx") as pool:
        try:
            run = pool.submit(session.run, names, feeds, options)
            while not run.done():
                wait([run], timeout=0.1)  # once polars is imported, no signal ends a wait
            results: list[Any] = run.result()
        finally:
            options.terminate = True
    return results


def parse_type(text: str) -> TypeProto:
    """From onnxruntime's spelling, such as `seq(tensor(float))`."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "tensor":
        return helper.make_tensor_type_proto(TensorProto.DataType.Value(inner.upper()), None)
    if kind == "seq":
        return helper.make_sequence_type_proto(parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(parse_type(inner))
    raise UnsupportedError(f"a value of type {named(text)} cannot pass an encrypted layer.")


@functools.cache
def newest_opset() -> int:
    """The last opset that both onnx and onnxruntime know. onnxruntime tells only by refusing."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ())
    node = helper.make_node("Neg", ["x"], ["y"])
    for version in range(defs.onnx_opset_version(), OLDEST_OPSET, -1):
        try:
            open_session(make_model({"": version}, [node], [x], untyped(["y"])))
        except UnsupportedError:
            continue
        return version
    return OLDEST_OPSET
