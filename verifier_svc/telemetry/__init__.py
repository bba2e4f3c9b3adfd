"""What the verifier tells of its calls and its steps."""
