"""Traces, metrics and logs, as both services give them."""
