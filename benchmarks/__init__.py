"""Measurements and checks that need more than the tests have. They are not installed."""
