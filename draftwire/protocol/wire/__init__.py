"""The one place that converts between our dataclasses and protobuf messages."""
