"""Loads a checkpoint onto our kernels, and runs it over paged KV."""
