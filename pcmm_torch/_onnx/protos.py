"""Models and tensors out of protobuf, with errors that name what is wrong."""

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, numpy_helper

from .._errors import FormatError
from .graphs import named
from .runtime import reason


def parse_model(data: bytes, origin: str) -> ModelProto:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = ModelProto()
    if not model.graph.output or not model.opset_import:
        raise FormatError(
            f"{origin} ({len(data)} bytes, starting {data[:12]!r}) is not an ONNX model, or is cut "
            "short. Give the .onnx file that your framework exported."
        )
    model.DiscardUnknownFields()
    return model


def to_array(tensor: TensorProto) -> np.ndarray:
    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(
            f"the tensor {named(tensor.name)} does not hold the data of its type and shape "
            f"({reason(error)}). Export the model again from its framework."
        ) from None
