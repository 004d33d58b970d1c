"""Small ONNX models from text, and onnxruntime as their oracle."""

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper


def normal(*shape, dtype=np.float32):
    return np.random.default_rng([*shape, 7]).standard_normal(shape).astype(dtype)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def parse(text, opset=18, **weights):
    """A model from a graph in ONNX's text form, with `weights` as its initializers."""
    imports = f'"" : {opset}, "ai.onnx.ml" : 1, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def session(model):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or AVX2 saturates
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    given = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(given, options, providers=["CPUExecutionProvider"])


def reference(oracle, *inputs):
    """A session's outputs as arrays, with a ZipMap's dictionaries as rows."""
    names = [value.name for value in oracle.get_inputs()]
    outputs = oracle.run(None, dict(zip(names, inputs, strict=True)))
    zipped = [isinstance(y, list) and isinstance(y[0], dict) for y in outputs]
    return [
        np.array([[*row.values()] for row in y], np.float32) if is_zipped else np.asarray(y)
        for y, is_zipped in zip(outputs, zipped, strict=True)
    ]


def arrays(result):
    """A module's result as a list of arrays."""
    outputs = result if isinstance(result, tuple) else (result,)
    return [y.numpy() if isinstance(y, torch.Tensor) else np.array(y, object) for y in outputs]


def distance(got, expected):
    got, expected = (np.asarray(array, np.float64) for array in (got, expected))
    return np.linalg.norm(got - expected) / max(np.linalg.norm(expected), 1e-30)


def assert_close(got, expected, tolerance):
    """Floats within a relative L2 distance, and all else equal."""
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.dtype.kind == "f":
            np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
            assert distance(np.nan_to_num(ours), np.nan_to_num(theirs)) <= tolerance
        else:
            np.testing.assert_array_equal(ours, theirs)


def client_holds(bundle, weights):
    """Whether any one of the weights, an array or a tensor, is in the client half's bytes."""
    array = numpy_helper.to_array(weights) if isinstance(weights, onnx.TensorProto) else weights
    data = (bundle / "client.onnx").read_bytes()
    return any(value.tobytes() in data for value in array.ravel())
