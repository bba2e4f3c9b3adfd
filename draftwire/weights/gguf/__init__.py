"""Reads the GGUF files of llama.cpp."""
