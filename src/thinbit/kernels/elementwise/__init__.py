"""Memory-bound kernels between the GEMMs: norms, activations, RoPE and residual adds."""
