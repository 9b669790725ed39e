"""The inner loop of calibrated rounding."""
