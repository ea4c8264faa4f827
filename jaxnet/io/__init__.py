"""The model file, and weights from elsewhere."""
