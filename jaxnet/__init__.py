"""Neural networks as pure functions on JAX."""

from jaxnet import blocks, initializers, losses, metrics
from jaxnet.blocks.residual import Residual
from jaxnet.core.errors import DataError, ShapeError
from jaxnet.core.graph import Graph, Node
from jaxnet.core.layer import Context, Layer
from jaxnet.core.model import Model
from jaxnet.core.sequential import Sequential
from jaxnet.core.surgery import cut, replace
from jaxnet.export.formats import export_onnx, export_stablehlo
from jaxnet.gradients.check import check_gradients
from jaxnet.gradients.objective import Batch, value_and_grad
from jaxnet.inspection import plots
from jaxnet.inspection.diagnose import diagnose
from jaxnet.inspection.explain import explain
from jaxnet.inspection.rates import find_rate
from jaxnet.inspection.report import report
from jaxnet.inspection.summary import summary
from jaxnet.inspection.trace import trace
from jaxnet.io.archive import FileError
from jaxnet.io.model_file import load, save
from jaxnet.io.pretrained import pretrained_resnet
from jaxnet.io.pytorch import load_pytorch
from jaxnet.layers.activations import GELU, LeakyReLU, PReLU, ReLU, Sigmoid, SiLU, Softmax, Tanh
from jaxnet.layers.attention import Attention
from jaxnet.layers.cells import Cell
from jaxnet.layers.convolution import Conv, ConvTranspose, LocallyConnected
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.embedding import Embedding, Unembedding
from jaxnet.layers.ensemble import Ensemble
from jaxnet.layers.function import Function
from jaxnet.layers.merging import Add, Concatenate, InnerProduct, MatMul, Multiply
from jaxnet.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxnet.layers.numbers import NumberEmbedding
from jaxnet.layers.pooling import AveragePool, GlobalAveragePool, GlobalMaxPool, MaxPool
from jaxnet.layers.positions import LearnedPositions, SinusoidalPositions
from jaxnet.layers.recurrent import GRU, LSTM, RNN, Bidirectional, Recurrent
from jaxnet.layers.remat import Remat
from jaxnet.layers.shaping import Flatten, Reshape
from jaxnet.layers.standardize import Standardize
from jaxnet.layers.upsampling import Upsample
from jaxnet.training.evaluate import evaluate
from jaxnet.training.fit import fit
from jaxnet.training.many import fit_many
from jaxnet.training.options import Every
from jaxnet.training.recipe import Recipe
from jaxnet.training.run import DivergenceError, Run
from jaxnet.training.runs import Runs

__version__ = "0.1.0"

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "Add",
    "Attention",
    "AveragePool",
    "Batch",
    "BatchNorm",
    "Bidirectional",
    "Cell",
    "Concatenate",
    "Context",
    "Conv",
    "ConvTranspose",
    "DataError",
    "Dense",
    "DivergenceError",
    "Dropout",
    "Embedding",
    "Ensemble",
    "Every",
    "FileError",
    "Flatten",
    "Function",
    "GlobalAveragePool",
    "GlobalMaxPool",
    "Graph",
    "GroupNorm",
    "InnerProduct",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "LearnedPositions",
    "LocallyConnected",
    "MatMul",
    "MaxPool",
    "Model",
    "Multiply",
    "Node",
    "NumberEmbedding",
    "PReLU",
    "RMSNorm",
    "ReLU",
    "Recipe",
    "Recurrent",
    "Remat",
    "Reshape",
    "Residual",
    "Run",
    "Runs",
    "Sequential",
    "ShapeError",
    "SiLU",
    "Sigmoid",
    "SinusoidalPositions",
    "Softmax",
    "Standardize",
    "Tanh",
    "Unembedding",
    "Upsample",
    "blocks",
    "check_gradients",
    "cut",
    "diagnose",
    "evaluate",
    "explain",
    "export_onnx",
    "export_stablehlo",
    "find_rate",
    "fit",
    "fit_many",
    "initializers",
    "load",
    "load_pytorch",
    "losses",
    "metrics",
    "plots",
    "pretrained_resnet",
    "replace",
    "report",
    "save",
    "summary",
    "trace",
    "value_and_grad",
]
