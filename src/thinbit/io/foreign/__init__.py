"""Other libraries' quantized checkpoints. Each module reads the tensors of one into thinbit's formats."""
