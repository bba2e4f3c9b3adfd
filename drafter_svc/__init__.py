"""The drafter service: guesses token trees for a verifier."""
