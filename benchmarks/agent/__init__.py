"""Tool calls with real models: `python -m benchmarks.agent --help`."""
