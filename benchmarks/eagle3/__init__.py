"""Trains a small EAGLE-3 head on a CPU, to prove the serving path on real weights."""
