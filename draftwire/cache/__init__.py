"""The paged KV cache: who holds which pages, and the rows that a pass adds to them."""
