"""One way to train on any table: an ensemble whose members each hold out another part of the rows."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxnet.blocks.dense import mlp
from jaxnet.core.graph import Graph, Node
from jaxnet.core.layer import Layer
from jaxnet.core.sequential import Sequential
from jaxnet.layers.activations import SiLU
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.embedding import Embedding
from jaxnet.layers.merging import Concatenate
from jaxnet.layers.numbers import NumberEmbedding
from jaxnet.layers.shaping import Flatten, Reshape
from jaxnet.runtime.chunks import take
from jaxnet.tables.frames import Numbers
from jaxnet.tables.targets import Targets
from jaxnet.training.step.recipe import Recipe
from jaxnet.training.sweeps.fit_many import fit_many
from jaxnet.training.sweeps.runs import Runs

MEMBERS = 6
_RECIPE = Recipe(learning_rate=0.008, weight_decay=0.2)
_DROPOUT = 0.1
_MOST_NUMBERS_WITH_WAVES = 200
_FEW_ROWS = 64


class Encoded(NamedTuple):
    x: dict[str, np.ndarray]
    y: np.ndarray
    weights: Numbers


def merged(data: Encoded) -> Encoded:
    """A table with few distinct rows as just those, in a fixed order, each with the weight of its copies."""

    def distinct(data: Encoded) -> tuple[np.ndarray, np.ndarray]:
        rows = np.column_stack([*data.x.values(), data.y])
        return np.unique(rows, axis=0, return_index=True, return_inverse=True)[1:]

    if len(distinct(take(data, slice(20 * _FEW_ROWS)))[0]) > _FEW_ROWS:
        return data
    first, places = distinct(data)
    if len(first) > _FEW_ROWS:
        return data
    return take(data, first)._replace(weights=np.bincount(places.ravel(), data.weights))


def network(x: dict[str, np.ndarray], ids: int, targets: Targets, body: Layer | None) -> Graph:
    """Features of the inputs side by side, then the body, then a dense `head` that suits the targets."""
    rows, numbers = x["numbers"].shape
    features = {
        "numbers": NumberEmbedding(4 if body is None and numbers <= _MOST_NUMBERS_WITH_WAVES else 0),
        "flags": NumberEmbedding(0),
        "ids": Sequential(Embedding(max(ids, 1), 8), Flatten()),
    }
    nodes = [Node(f"from_{name}", features[name], name) for name in x]
    if len(nodes) > 1:
        nodes.append(Node("features", Concatenate(), tuple(node.name for node in nodes)))
    if body is None:
        hidden = mlp([128 if rows < 10_000 else 256] * 3, activation=SiLU(), dropout=_DROPOUT)
        body = Sequential(hidden=hidden, silu=SiLU(), dropout=Dropout(_DROPOUT))
    rest = {"body": body, "head": Dense(math.prod(targets.shape)), "outputs": Reshape(targets.shape)}
    for name, layer in rest.items():
        nodes.append(Node(name, layer, nodes[-1].name))
    return Graph(tuple(nodes), tuple(x))


def train(
    net: Graph, data: Encoded, targets: Targets, members: int, epochs: int | None, seed: int, progress: bool
) -> Runs:
    rows = len(data.y)
    # Merged rows that stand for several each are the whole population: none can be spared, or needs to be.
    holds_out = rows >= 2 * members and (rows > _FEW_ROWS or data.weights.sum() < 2 * rows)
    trained = math.ceil(rows * (members - 1) / members) if holds_out else rows
    growth = max(rows / 5000, 1) ** (1 / 3)
    batches = math.ceil(trained / min(128 * growth, 512))
    epochs = epochs or int(np.clip(math.ceil(2500 * growth / batches), 2, 250))
    split: dict[str, Any] = {"seeds": range(seed, seed + members)}
    if holds_out:
        # With this patience the schedule always runs its course, and each member keeps its best epoch.
        split = {"seeds": [seed], "folds": members, "patience": epochs}
    runs = fit_many(
        net,
        data.x,
        data.y,
        loss=targets.loss,
        optimizer=_RECIPE,
        epochs=epochs,
        batch_size=math.ceil(trained / batches),
        sample_weight=data.weights / data.weights.mean() if np.ptp(data.weights) else None,
        progress=progress,
        **split,
    )
    if len(runs) < members or any(run.stopped == "interrupted" for run in runs):
        raise KeyboardInterrupt  # a grid search must not go on with a half-trained model
    return runs
