"""The kernels of a decoding step other than its products. They run on compute capability 8.0 and later."""
