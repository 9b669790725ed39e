"""GEMMs with a quantized weight, and the one registry that lists them."""
