"""Choosing each sequence's next token."""
