"""What a training step does between its products. `plain` defines each result, and the Triton kernels match it."""
