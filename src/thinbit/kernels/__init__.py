"""The kernels that multiply by an encoded weight, and the one registry that lists them."""
