"""Drafting methods, one to a file."""
