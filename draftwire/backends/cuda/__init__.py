"""The CUDA path: CUDA C++ for sampling, and Triton and cuBLAS in graphs for the model."""
