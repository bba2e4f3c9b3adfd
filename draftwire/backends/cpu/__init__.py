"""The CPU path: a blueprint run by our C++ kernels."""
