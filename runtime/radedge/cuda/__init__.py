"""The CUDA layer. Importing it needs neither a GPU nor cuda-bindings."""
