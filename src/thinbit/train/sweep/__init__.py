"""Finding the fastest way to train a model, by trials in child processes."""
