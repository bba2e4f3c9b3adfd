"""The OpenAI-compatible HTTP API: a thin front on the request path that gRPC takes."""
