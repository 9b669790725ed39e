"""The general fast path: a model's repeated blocks under torch.compile, and its recurring calls as CUDA graphs."""
