"""One way to train on any table: an ensemble whose members each hold out another part of the rows."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from jaxnet.core.graph import Graph, Node
from jaxnet.core.layer import Layer
from jaxnet.core.sequential import Sequential
from jaxnet.initializers import Normal
from jaxnet.layers.activations import SiLU
from jaxnet.layers.dense import Dense
from jaxnet.layers.dropout import Dropout
from jaxnet.layers.embedding import Embedding
from jaxnet.layers.merging import Concatenate
from jaxnet.layers.numbers import NumberEmbedding
from jaxnet.layers.shaping import Flatten, Reshape
from jaxnet.tables.reading.frames import Numbers
from jaxnet.tables.splits import Fold
from jaxnet.tables.targets import Classes, Targets
from jaxnet.training.recipe import Recipe
from jaxnet.training.runs import Runs
from jaxnet.training.sweep import fit_many

MEMBERS = 6
_RECIPE = Recipe(learning_rate=0.02, weight_decay=0.2)
_MOST_NUMBERS_WITH_WAVES = 200


class Settings(NamedTuple):
    net: Layer | None = None
    members: int = MEMBERS
    epochs: int | None = None
    seed: int = 0
    progress: bool = False


def seed_from(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31))


def _answers(rows: int, targets: Targets) -> int:
    """How many there are to learn, which sets the size of the networks and the length of their training."""
    outputs = math.prod(targets.shape)
    return rows * (outputs - 1 if isinstance(targets, Classes) else outputs)


def network(x: dict[str, np.ndarray], ids: int, targets: Targets, body: Layer | None) -> Graph:
    """Features of the inputs side by side, then the body, then a dense `head` that suits the targets."""
    rows, numbers = x["numbers"].shape
    features = {
        "numbers": NumberEmbedding(4 if body is None and numbers <= _MOST_NUMBERS_WITH_WAVES else 0),
        "flags": NumberEmbedding(0),
        "steps": NumberEmbedding(0),
        "ids": Sequential(Embedding(max(ids, 1), 8), Flatten()),
    }
    nodes = [Node(f"from_{name}", features[name], name) for name in x]
    if len(nodes) > 1:
        nodes.append(Node("features", Concatenate(), tuple(node.name for node in nodes)))
    if body is None:
        hidden: list[Layer] = [Dense(128 if _answers(rows, targets) < 100_000 else 256), SiLU()]
        if isinstance(targets, Classes):
            hidden.append(Dropout(0.1))
        body = Sequential(*hidden * 3)
    # Members start from the trend, or from even odds, and so add no noise if they stop early.
    head = Dense(math.prod(targets.shape), initializer=Normal(0.0))
    rest = {"body": body, "head": head, "outputs": Reshape(targets.shape)}
    for name, layer in rest.items():
        nodes.append(Node(name, layer, nodes[-1].name))
    return Graph(tuple(nodes), tuple(x))


def train(
    net: Graph,
    x: dict[str, np.ndarray],
    y: np.ndarray,
    weights: Numbers,
    targets: Targets,
    folds: list[Fold],
    settings: Settings,
) -> Runs:
    """Without folds, each member trains on every row."""
    folds = _evened(folds)
    trained = len(folds[0][0]) if folds else len(y)
    batches = math.ceil(trained / (256 * _growth(len(y), 4)))
    steps = 800 * _growth(_answers(len(y), targets), 10)
    epochs = settings.epochs or int(np.clip(math.ceil(steps / batches), 2, 250))
    calls: list[dict[str, Any]] = [{"seeds": range(settings.seed, settings.seed + settings.members)}]
    if folds:
        # The folds of one call share their first weights, and members that start apart average better.
        pairs = np.array_split(np.arange(settings.members) % len(folds), settings.members // 2)
        # With this patience the schedule always runs its course, and each member keeps its best epoch.
        calls = [
            {"seeds": [settings.seed + number], "folds": [folds[fold] for fold in pair], "patience": epochs}
            for number, pair in enumerate(pairs)
        ]
    found: list[Runs] = []
    for call in calls:
        runs = fit_many(
            net,
            x,
            y,
            loss=targets.loss,
            optimizer=_RECIPE,
            epochs=epochs,
            batch_size=math.ceil(trained / batches),
            sample_weight=weights / weights.mean() if np.ptp(weights) else None,
            progress=settings.progress,
            **call,
        )
        expected = len(call.get("folds", call["seeds"]))
        if len(runs) < expected or any(run.stopped == "interrupted" for run in runs):
            raise KeyboardInterrupt  # a grid search must not go on with a half-trained model
        found.append(runs)
    runs = replace(found[0], members=tuple(run for runs in found for run in runs))
    if not runs.ranked:
        raise FloatingPointError("every member diverged. Look at the network with jn.diagnose")
    return runs


def _growth(count: int, most: float) -> float:
    """A factor that is 1 up to a count of 5,000, and then grows as its cube root."""
    return min(max(count / 5000, 1) ** (1 / 3), most)


def _evened(folds: list[Fold]) -> list[Fold]:
    """Folds of nearly one size are trimmed to the same, so that they share a compiled program."""
    sizes = np.array([[*map(len, fold)] for fold in folds])
    if not folds or np.ptp(sizes[:, 1]) > max(0.03 * sizes[0].sum(), 1):
        return folds
    rng, (most_trained, most_held) = np.random.default_rng(0), sizes.min(axis=0)
    return [
        (np.sort(rng.permutation(rows)[:most_trained]), np.sort(rng.permutation(held)[:most_held]))
        for rows, held in folds
    ]
