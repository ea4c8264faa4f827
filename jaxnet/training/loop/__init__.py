"""The host's side of training: history, stopping and checkpoints."""
