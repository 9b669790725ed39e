"""What `thinbit tune` and `thinbit quantize` do, callable from Python."""
