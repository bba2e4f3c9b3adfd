"""The verifier service: owns the target model and every request."""
