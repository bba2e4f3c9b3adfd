"""`make gpu-check`: tests, sanitizes and times the CUDA path on a GPU."""
