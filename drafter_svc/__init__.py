"""The drafter service: proposes token trees for a verifier."""
