"""The built-in layers, one family to a file. They take batches, with channels last."""
