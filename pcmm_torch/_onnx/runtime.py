"""Models and tensors out of protobuf, and onnxruntime sessions that can reach no file."""

import functools
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError
from onnx import (
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    external_data_helper,
    helper,
    numpy_helper,
)

from .._errors import FormatError, UnsupportedError
from .._io.terminal import escape
from .graphs import all_nodes, all_tensors, named, subgraphs

Opsets = Mapping[str, int]

MOST_AXES = 64  # as in numpy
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
    return escape(" ".join(text.split()), limit=400)


def private_reason(error: Exception) -> str:
    """The `reason` for a failure on an input, with ? for each number that may have come from it.

    The node's name stays, and so do shapes and the range that was allowed.
    """
    node, mark, message = reason(error).rpartition("Status Message:")
    public_or_number = r"(\{[-\d, ]*\}|range \[[-\d, ]*\])|(?<![\w.])-?\d[\d.e+]*"
    return node + mark + re.sub(public_or_number, lambda found: found[1] or "?", message)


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


def parse_model(data: bytes, origin: str) -> ModelProto:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = ModelProto()
    if not model.graph.output or not model.opset_import:
        raise FormatError(
            f"{origin} ({len(data)} bytes) is not an ONNX model, or is cut short. "
            "Give the .onnx file that your framework exported."
        )
    for name in _names(model):
        if isinstance(name, bytes):  # which protobuf gives for text that is not UTF-8
            raise FormatError(
                f"{origin} has the name {name[:80]!r}, which is not UTF-8, so the file is damaged. "
                "Copy or export it again."
            )
    for node in all_nodes(model.graph.node):
        # Two readers of the graph might each go by another one.
        if len({item.name for item in node.attribute}) < len(node.attribute):
            raise FormatError(
                f"{origin} has a {named(node.op_type)} node with two attributes of one name, so "
                "the file is damaged. Copy or export it again."
            )
    model.DiscardUnknownFields()
    return model


def _names(model: ModelProto) -> Iterator[str | bytes]:
    """Those that something refers to. A node's own name and a comment may be in any encoding."""
    nodes = list(all_nodes([*model.graph.node, *(n for f in model.functions for n in f.node)]))
    yield from (opset.domain for part in (model, *model.functions) for opset in part.opset_import)
    for graph in (model.graph, *(graph for node in nodes for graph in subgraphs(node))):
        yield from (value.name for value in (*graph.input, *graph.output, *graph.initializer))
    for node in nodes:
        yield from (node.op_type, node.domain, *node.input, *node.output)
        yield from (item.name for item in node.attribute)


def to_array(tensor: TensorProto) -> np.ndarray:
    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(
            f"the tensor {named(tensor.name)} does not hold the data of its type and shape "
            f"({reason(error)}). Export the model again from its framework."
        ) from None
