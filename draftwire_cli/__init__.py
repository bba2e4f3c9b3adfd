"""The `draftwire` command."""
