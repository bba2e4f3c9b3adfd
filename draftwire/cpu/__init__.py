"""The CPU path: our C++ kernels inside a transformers model."""
