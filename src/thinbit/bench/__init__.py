"""What `thinbit bench` does. The module of each benchmark has a `run` that returns its `Results`."""
