"""Published transformers, in the files that `transformers` writes, as graphs of built-in layers."""
