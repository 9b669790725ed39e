"""What `thinbit tune`, `quantize`, `eval` and `generate` do. Messages put an argument's name in backticks."""
