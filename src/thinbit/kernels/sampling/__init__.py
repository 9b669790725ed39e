"""Choosing each sequence's next token on the GPU."""
