"""The operations that a model runs on, once for each device."""
