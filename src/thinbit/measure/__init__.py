"""Timing, divergence between outputs, facts about the device, and the disk cache."""
