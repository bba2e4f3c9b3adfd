"""The scheduler and the step. They know nothing of drafters."""
