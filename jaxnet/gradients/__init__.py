"""Losses of whole networks, their gradients by either path, and the check that the two agree."""
