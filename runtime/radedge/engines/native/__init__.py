"""The native engine: ONNX graphs compiled to radedge's own kernels. It needs only the driver and NVRTC.

conversions.py  casts and Q/DQ pairs → how each value is stored
planner.py      a graph → steps: convolutions, products with weights, and loops for all else
operators.py    each operator, as a formula for one element of its result (values.py)
convolution.py  a convolution's tile and kernel
product.py      a product's weights and kernel
loops.py        the other kernels
compiler.py     steps → a plan: machine code, launches and memory
engine.py       caches a plan, and queues it
"""
