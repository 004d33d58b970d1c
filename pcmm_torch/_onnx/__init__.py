"""ONNX models: cut at their linear nodes for `export`, and run by onnxruntime between them."""

import os

from .._io.extras import require

require("onnx", "onnx", "onnxruntime", purpose="an ONNX model")

# onnxruntime reads this when it is imported. Its function for the purpose comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

onnxruntime.disable_telemetry_events()  # in case the program imported it before us
