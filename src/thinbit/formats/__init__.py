"""Element types, schemes, scales and packing, in plain torch. Kernels are checked against this package."""
