"""Benchmarks of layers, casts and decoding, as `thinbit bench` runs them."""
