"""Kernels, by operation and then by backend."""
