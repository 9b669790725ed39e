"""Benchmarks of single layers and casts, as `thinbit bench` runs them."""
