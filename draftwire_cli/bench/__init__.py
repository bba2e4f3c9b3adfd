"""`draftwire bench`: speed and acceptance length on a file of prompts."""
