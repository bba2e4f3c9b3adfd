"""Lets a draft model guess for a target that has another tokenizer, by way of text."""
