"""Runs transformers' own modules on our operations, over the paged KV cache."""
