"""The gRPC and HTTP APIs, and the path that every request takes to the engine."""
