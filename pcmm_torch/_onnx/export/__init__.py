"""Cuts an ONNX model into encrypted layers and the client's graph."""
