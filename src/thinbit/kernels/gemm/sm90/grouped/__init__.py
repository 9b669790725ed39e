"""H100 kernels for a layer of experts. None waits for the GPU, so all can be captured in a graph."""
