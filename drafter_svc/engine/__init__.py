"""The drafter's step, and its copy of each verifier's sequences."""
