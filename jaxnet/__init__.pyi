from . import blocks, initializers, losses, metrics
from .adapters import load_lora, lora, merge_lora, save_lora
from .blocks.residual import Residual
from .blocks.tracing import graph
from .core.context import Context
from .core.errors import DataError, ShapeError
from .core.graph import Graph, Node
from .core.layer import Layer
from .core.reuse import shared
from .core.sequential import Sequential
from .export.formats import export_onnx, export_stablehlo
from .families.pretrained import pretrained
from .generation.generate import generate
from .gradients.check import check_gradients
from .gradients.objective import Batch, value_and_grad
from .inspection import plots
from .inspection.attribute import attribute
from .inspection.diagnose import diagnose
from .inspection.explain import explain
from .inspection.intervene import intervene
from .inspection.patch import patch
from .inspection.rates import find_rate
from .inspection.report import report
from .inspection.summary import summary
from .inspection.trace import trace
from .io.archive import FileError
from .io.model_file import load
from .io.pretrained import pretrained_resnet
from .io.pytorch import load_pytorch
from .layers.activations import GELU, LeakyReLU, PReLU, ReLU, Sigmoid, SiLU, Softmax, Tanh
from .layers.attention import Attention
from .layers.cells import Cell
from .layers.convolution import Conv, ConvTranspose, LocallyConnected
from .layers.dense import Dense
from .layers.dropout import Dropout
from .layers.embedding import Embedding, Unembedding
from .layers.ensemble import Ensemble
from .layers.exponential_units import ELU, Softplus
from .layers.foreign import from_equinox, from_flax
from .layers.function import Function
from .layers.gates import GLU
from .layers.low_rank import LowRank
from .layers.merging import Add, Concatenate, InnerProduct, MatMul, Multiply
from .layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from .layers.numbers import NumberEmbedding
from .layers.pooling import AveragePool, GlobalAveragePool, GlobalMaxPool, MaxPool
from .layers.positions import LearnedPositions, RelativePositions, SinusoidalPositions
from .layers.recurrent import GRU, LSTM, RNN, Bidirectional, Recurrent
from .layers.remat import Remat
from .layers.segments import Gather, SegmentSum
from .layers.shaping import Flatten, Pad, Reshape, Transpose
from .layers.standardize import Standardize
from .layers.stopping import StochasticDepth, StopGradient
from .layers.tokens import Bias, ClassToken, Patches, TakePosition
from .layers.upsampling import Upsample
from .runtime.model import Model
from .runtime.surgery import cut, replace
from .training.evaluate import evaluate
from .training.fit import fit
from .training.options import Every
from .training.own_step import Step
from .training.recipe import Recipe
from .training.run import DivergenceError, Run, load_run, save
from .training.runs import Runs
from .training.sweep import fit_many

__version__: str

__all__ = [
    "ELU",
    "GELU",
    "GLU",
    "GRU",
    "LSTM",
    "RNN",
    "Add",
    "Attention",
    "AveragePool",
    "Batch",
    "BatchNorm",
    "Bias",
    "Bidirectional",
    "Cell",
    "ClassToken",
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
    "Gather",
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
    "LowRank",
    "MatMul",
    "MaxPool",
    "Model",
    "Multiply",
    "Node",
    "NumberEmbedding",
    "PReLU",
    "Pad",
    "Patches",
    "RMSNorm",
    "ReLU",
    "Recipe",
    "Recurrent",
    "RelativePositions",
    "Remat",
    "Reshape",
    "Residual",
    "Run",
    "Runs",
    "SegmentSum",
    "Sequential",
    "ShapeError",
    "SiLU",
    "Sigmoid",
    "SinusoidalPositions",
    "Softmax",
    "Softplus",
    "Standardize",
    "Step",
    "StochasticDepth",
    "StopGradient",
    "TakePosition",
    "Tanh",
    "Transpose",
    "Unembedding",
    "Upsample",
    "attribute",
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
    "from_equinox",
    "from_flax",
    "generate",
    "graph",
    "initializers",
    "intervene",
    "load",
    "load_lora",
    "load_pytorch",
    "load_run",
    "lora",
    "losses",
    "merge_lora",
    "metrics",
    "patch",
    "plots",
    "pretrained",
    "pretrained_resnet",
    "replace",
    "report",
    "save",
    "save_lora",
    "shared",
    "summary",
    "trace",
    "value_and_grad",
]
