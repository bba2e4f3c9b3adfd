"""Loads a transformers model onto our kernels, and runs it over paged KV."""
