"""Training: one compiled step, and the host code that feeds, watches and saves it."""
