"""Guided decoding, through llguidance."""
