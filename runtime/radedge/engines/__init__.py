"""The engines that run ONNX graphs. base.py has their contract, and selection.py chooses among them."""
