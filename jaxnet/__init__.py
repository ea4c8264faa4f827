"""Neural networks as pure functions on JAX."""

from jaxnet import blocks, initializers, losses, metrics
from jaxnet.blocks.residual import Residual
from jaxnet.core.errors import DataError, ShapeError
from jaxnet.core.graph import Graph, Node
from jaxnet.core.layer import Context, Layer
from jaxnet.core.model import Model
from jaxnet.core.sequential import Sequential
from jaxnet.gradients.check import check_gradients
from jaxnet.gradients.objective import Batch, value_and_grad
from jaxnet.layers.activations import GELU, LeakyReLU, PReLU, ReLU, Sigmoid, SiLU, Softmax, Tanh
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.function import Function
from jaxnet.layers.merging import Add, Concatenate, InnerProduct, MatMul, Multiply
from jaxnet.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxnet.layers.remat import Remat
from jaxnet.layers.shaping import Flatten, Reshape

__all__ = [
    "GELU",
    "Add",
    "Batch",
    "BatchNorm",
    "Concatenate",
    "Context",
    "DataError",
    "Dense",
    "Dropout",
    "Flatten",
    "Function",
    "Graph",
    "GroupNorm",
    "InnerProduct",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "MatMul",
    "Model",
    "Multiply",
    "Node",
    "PReLU",
    "RMSNorm",
    "ReLU",
    "Remat",
    "Reshape",
    "Residual",
    "Sequential",
    "ShapeError",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "blocks",
    "check_gradients",
    "initializers",
    "losses",
    "metrics",
    "value_and_grad",
]
