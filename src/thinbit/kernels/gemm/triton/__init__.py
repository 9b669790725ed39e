"""8-bit GEMMs for any NVIDIA GPU. Only `entries` is imported with thinbit: the others need Triton."""
