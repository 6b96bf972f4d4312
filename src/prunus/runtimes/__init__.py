"""Execution and export: PyTorch, ONNX Runtime and OpenVINO."""
