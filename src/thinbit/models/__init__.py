"""Descriptions of model architectures: one reader for each family, and the built-in presets."""
