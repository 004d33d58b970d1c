"""ONNX models: cut at their linear nodes for `export`, and run by onnxruntime between them."""

import os

# onnxruntime reads this when it is imported. Its function for the purpose comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

try:
    import onnx as _onnx  # noqa: F401
    import onnxruntime as _onnxruntime
except ImportError as _error:
    raise ImportError(
        f"ONNX models need the extra 'onnx' ({_error}). In a clone, run pip install '.[onnx]'"
    ) from _error

_onnxruntime.disable_telemetry_events()  # in case the program imported it before us

__all__: list[str] = []
