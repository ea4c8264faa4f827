"""Standard networks and parts of networks. Each is an ordinary graph."""

from jaxnet.blocks.dense import autoencoder, mlp
from jaxnet.blocks.resnet import resnet
from jaxnet.blocks.transformer import transformer_decoder, transformer_encoder

__all__ = [
    "autoencoder",
    "mlp",
    "resnet",
    "transformer_decoder",
    "transformer_encoder",
]
