"""CUDA kernels. Only `entries` is imported with thinbit: the others need Triton."""
