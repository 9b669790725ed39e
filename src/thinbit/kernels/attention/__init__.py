"""Attention kernels: decoding, prefill, diffusion and training."""
