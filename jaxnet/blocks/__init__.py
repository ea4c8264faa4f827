"""Standard networks and parts of networks. Each is an ordinary graph."""

from jaxnet.blocks.dense import autoencoder, mlp

__all__ = ["autoencoder", "mlp"]
