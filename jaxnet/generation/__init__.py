"""Continuing sequences of ids, one token at a time."""
