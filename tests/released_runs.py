"""Runs whose checkpoints the first release wrote after seven steps, and their histories in that release."""

import numpy as np
import optax
from helpers import CE, blobs

import jaxnet as jn

X, Y = blobs()
NET = jn.blocks.mlp([4, 3], dropout=0.2)
WEIGHTS = {
    name: {"w": np.float32(np.arange(4 * size).reshape(4, size) % 5 - 2) / 4, "b": np.zeros(size, np.float32)}
    for name, size in (("dense_0", 4), ("dense_1", 3))
}
RUNS = {
    "recipe": {
        "x": X + 50,
        "metrics": [jn.metrics.top_k(2)],
        "penalty": jn.losses.L2(0.01),
        "class_weight": {0: 2},
    },
    "frozen": {"net": jn.Model(NET, WEIGHTS, {}), "freeze": "dense_0", "optimizer": optax.adam(0.01)},
    "split": {
        "net": jn.Dense(45),
        "y": np.arange(90) // 2,
        "validation": 0.05,
        "loss": lambda o, t: CE(o, t),
    },
    "grid": {"net": lambda dropout: jn.blocks.mlp([4, 3], dropout=dropout), "grid": {"dropout": [0.0, 0.2]}},
}


def train(name, **options):
    arguments = {"net": NET, "x": X, "y": Y, "loss": CE, "batch_size": 16, "epochs": 4} | RUNS[name] | options
    return jn.fit_many(**arguments)[-1] if "grid" in arguments else jn.fit(**arguments)
