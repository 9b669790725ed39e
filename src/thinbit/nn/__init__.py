"""The quantized layers, plans, and converting a model in place."""
