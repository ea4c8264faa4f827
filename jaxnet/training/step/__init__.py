"""The training step, and the compiled loop around it."""
