"""What a diffusion transformer does between its products: norms, GELU, RoPE and attention."""
