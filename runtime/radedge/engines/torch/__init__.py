"""The torch engine: ONNX graphs on cuDNN and cuBLAS, for a GPU with no TensorRT."""
