"""Tensor parallelism: a target whose weights and KV are split over several processes."""
