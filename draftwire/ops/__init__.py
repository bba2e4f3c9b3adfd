"""Bindings of the compiled kernels, each beside the torch reference that specifies it."""
