"""The OpenAI-compatible HTTP API, on the same request path as gRPC."""
