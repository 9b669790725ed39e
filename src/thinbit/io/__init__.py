"""Checkpoints, Hugging Face models, and the user's text files."""
