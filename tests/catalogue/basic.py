import jax
import jax.numpy as jnp
import numpy as np

import jaxnet as jn
from catalogue.case import Case, lengths, normal


def wave(params, x):
    return jnp.sin(x @ params["w"])


def wave_parameters(key, x):
    return {"w": jax.random.normal(key, (x.shape[-1], 2))}


rows, sequences, mask = normal(4, 3), normal(3, 5, 4), lengths(5, 2, 0, total=5)
pair = (sequences, normal(3, 5, 4, seed=1))

siamese = jn.Graph(
    [
        jn.Node("left", jn.Sequential(jn.Dense(3), jn.BatchNorm(), jn.Tanh()), "a"),
        jn.Node("right", jn.Sequential(jn.Dense(3), jn.BatchNorm(), jn.Tanh()), "b", shares="left"),
        jn.Node("again", jn.Dense(3), "right", shares="left/dense_0"),
        jn.Node("unused", jn.Dense(2), "a"),
        jn.Node("similarity", jn.InnerProduct(), ("left", "again")),
    ],
    inputs=("a", "b"),
    outputs=("similarity", "left"),
)

CASES = {
    "dense": Case(jn.Dense(2), rows),
    "dense without bias": Case(jn.Dense(2, bias=False, initializer=jn.initializers.small), sequences),
    "dense partly connected": Case(jn.Dense(2, connections=np.array([[1, 0], [0, 1], [1, 1]])), rows),
    "sigmoid": Case(jn.Sigmoid(), rows),
    "tanh": Case(jn.Tanh(), rows),
    "relu": Case(jn.ReLU(), rows),
    "leaky relu": Case(jn.LeakyReLU(0.2), rows),
    "prelu": Case(jn.PReLU(), sequences),
    "gelu": Case(jn.GELU(), rows),
    "silu": Case(jn.SiLU(), rows),
    "softmax": Case(jn.Softmax(), sequences),
    "dropout": Case(jn.Dropout(0.4), rows),
    "batch norm": Case(jn.BatchNorm(), rows),
    "batch norm padded": Case(jn.BatchNorm(), sequences, mask),
    "layer norm": Case(jn.LayerNorm(), sequences),
    "rms norm": Case(jn.RMSNorm(), sequences),
    "group norm": Case(jn.GroupNorm(2), normal(2, 3, 2, 6)),
    "group norm padded": Case(jn.GroupNorm(2), sequences, mask),
    "standardize": Case(jn.Standardize(np.array([1.0, 2, 3]), 2), rows),
    "number embedding": Case(jn.NumberEmbedding(2), sequences),
    "number scales": Case(jn.NumberEmbedding(0), rows),
    "flatten": Case(jn.Flatten(), sequences, mask),
    "reshape": Case(jn.Reshape([2, -1]), sequences),
    "add": Case(jn.Add(), (*pair, normal(3, 1, 4))),
    "multiply": Case(jn.Multiply(), (*pair, normal(3, 5, 1))),
    "concatenate": Case(jn.Concatenate(), (rows, normal(4, 2), rows)),
    "concatenate in time": Case(jn.Concatenate(1), pair, (mask, None)),
    "inner product": Case(jn.InnerProduct(), (sequences, normal(3, 1, 4))),
    "matmul": Case(jn.MatMul(), (normal(3, 2, 5), sequences), (None, mask)),
    "function": Case(jn.Function(wave, wave_parameters), rows, custom=(wave, wave_parameters)),
    "remat": Case(
        jn.Remat(jn.Sequential(jn.Dense(3), jn.BatchNorm(), jn.Dropout(0.3), jn.GELU())), sequences, mask
    ),
    "residual": Case(jn.Residual(jn.Dense(2), jn.Tanh(), shortcut=jn.Dense(2)), rows),
    "shared weights": Case(siamese, {"a": rows, "b": normal(4, 3, seed=1)}),
    "autoencoder": Case(jn.blocks.autoencoder((3, 4, 2), activation=jn.Tanh()), rows),
}
