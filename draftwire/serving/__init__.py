"""What both services run on: ports, TLS, secrets and the model thread."""
