"""Saving, loading, importing and exporting quantized checkpoints."""
