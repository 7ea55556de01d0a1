"""INT8, FP16 and BF16 variants of a bundle, and the gate that admits them."""
