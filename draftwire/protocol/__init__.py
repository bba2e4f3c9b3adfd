"""The messages of both gRPC services, as dataclasses."""
