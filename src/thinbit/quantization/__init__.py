"""Calibrated rounding: it chooses better codes and scales, and stores nothing new."""
