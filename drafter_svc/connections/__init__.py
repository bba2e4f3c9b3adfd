"""The streams to verifiers."""
