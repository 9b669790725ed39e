"""Autoquant: capture, time, sensitivity, solve, verify."""
