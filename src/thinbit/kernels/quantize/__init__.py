"""One-pass casts between floats and the formats on a GPU, with the same bits as `formats`."""
