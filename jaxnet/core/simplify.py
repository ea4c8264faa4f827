"""Rewrites that make a network faster and leave its function, gradients and parameter paths alone."""

from jaxnet.core.layer import Layer


def simplify(net: Layer) -> Layer:
    """The network as `fit`, `evaluate` and `model(x)` run it."""
    return net
