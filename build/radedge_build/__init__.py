"""The build stage: PyTorch models, checkpoint import and ONNX export."""
