"""Runs whose checkpoints earlier releases wrote, and how they ended in those releases.

0.1.0 stopped each of `RUNS` after seven steps. 0.2.0 stopped each of `RUNS_0_2` in mid-epoch: running this
file with that release on the path writes them again.

Normal draws differ between versions of JAX, so nothing after a stop depends on any.
"""

import shutil
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import CE, MSE, blobs, noisy_net

import jaxnet as jn

FIXTURES = Path(__file__).parent / "fixtures"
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


@dataclass(frozen=True)
class Focal(jn.losses.CrossEntropy):
    def forward(self, outputs, targets):
        return super().forward(outputs, targets) ** 1.5


def kept_small(x, add_loss):
    add_loss("size", (x**2).mean(-1), weight=optax.linear_schedule(0, 0.2, 20))
    return jnp.tanh(x)


def weighted_batches():
    """Their mean weights differ from each other and from 1, so every rule for dividing gives other steps."""
    for index, rows in enumerate(np.split(np.arange(80), 5)):
        yield jn.Batch(X[rows], Y[rows], np.float32(rows % 4 + index) / 8)


@dataclass(frozen=True)
class NoisyDescent(jn.Step):
    def init(self, key, batch):
        return {"params": jn.Dense(3).init(key, batch.x)[0], "steps": jnp.zeros((), jnp.int32)}

    def update(self, state, batch, key):
        x = batch.x * jax.random.bernoulli(key, 0.8, batch.x.shape)
        (loss, _), grads = jn.value_and_grad(jn.Dense(3), CE)(state["params"], {}, x, batch.y)
        params = jax.tree.map(lambda p, g: p - g / (5 + state["steps"]), state["params"], grads)
        return {"params": params, "steps": state["steps"] + 1}, {"loss": loss}

    def model(self, state):
        return jn.Model(jn.Dense(3), state["params"], {})


def exact_run(optimizer):
    """Two steps in which no weight is rounded, since a checkpoint knows its first weights by a checksum."""
    model = jn.Model(jn.Sequential(jn.Dropout(0.5), jn.Dense(4)), {"dense_0": WEIGHTS["dense_0"]}, {})
    x, y = np.sign(X[:32]), np.eye(4, dtype=np.float32)[Y[:32]]
    return jn.fit(model, x, y, loss=MSE, optimizer=optimizer, batch_size=16, epochs=1)


ADAM, MOMENTUM = optax.adam(0.05), optax.sgd(0.125, 0.5)
LINEAR = jn.Model(jn.Dense(3), WEIGHTS["dense_1"], {})
RUNS_0_2 = {
    "recipe": lambda: {"x": 10 * X + 50, "validation": 0.2, "patience": 3},
    "averaged": lambda: {
        "net": noisy_net(),
        "optimizer": optax.adam(optax.cosine_decay_schedule(0.05, 24)),
        "freeze": "dense_1/b",
        "average": 0.9,
    },
    "own-code": lambda: {
        "net": jn.Sequential(jn.Dense(4), jn.Function(kept_small), jn.Dense(3)),
        "loss": Focal(),
        "class_weight": {0: 3.0},
        "optimizer": MOMENTUM,
    },
    "list": lambda: {"net": jn.Dense(3), "x": list(weighted_batches()), "y": None, "optimizer": MOMENTUM},
    "function": lambda: {"x": weighted_batches, "y": None, "optimizer": MOMENTUM},
    "step": lambda: {"net": NoisyDescent(), "validation": 0.2},
    "continued": lambda: {"net": exact_run(MOMENTUM), "optimizer": MOMENTUM},
    "continued-recipe": lambda: {"net": exact_run(jn.Recipe(0.0)), "optimizer": jn.Recipe(0.05)},
    # 0.2.0 went on with the default recipe, and not with the run's own.
    "continued-default": lambda: {"net": exact_run(jn.Recipe(0.0))},
    # Both files hold the fingerprint of the first member's optimiser.
    "rates": lambda: {"net": LINEAR, "grid": {"learning_rate": [0.01, 0.1]}, "group_size": 1},
    # Nine members in two groups of five.
    "stacked": lambda: {"net": jn.Dense(3), "grid": {"learning_rate": [0.01, 0.03, 0.1]}, "seeds": range(3)},
    # The first fold is finished, the second is stopped, and the third was never begun.
    "folds": lambda: {"net": LINEAR, "optimizer": ADAM, "folds": 3, "group_size": 1},
    # The first member climbs, and has run out of patience when the other is stopped.
    "patience": lambda: {
        "net": jn.Dense(3),
        "optimizer": lambda rate: optax.sgd(rate, 0.5),
        "grid": {"rate": [-0.02, 0.1]},
        "group_size": 2,
        "validation": 0.2,
        "patience": 1,
    },
    # 0.1.0 began it.
    "saved-again": lambda: RUNS["recipe"],
}
EPOCHS, STOP = 4, 13


def train_0_2(name, **options):
    """A list of the run, or of a sweep's members."""
    arguments = {"net": NET, "x": X, "y": Y, "loss": CE, "batch_size": 16, "epochs": EPOCHS}
    arguments |= RUNS_0_2[name]() | options
    return list(jn.fit_many(**arguments)) if arguments.keys() & {"grid", "folds"} else [jn.fit(**arguments)]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=np.float32)


def weights_of(run):
    return flat((run.model.params, run.model.state))


def summary(run):
    """Each history is lengthened with zeros, so that the members of a sweep stack."""
    history = {name: np.pad(values, (0, EPOCHS - len(values))) for name, values in run.history.items()}
    return history | {"steps": run.steps, "weights": weights_of(run)}


def recorded(name, when):
    """What 0.2.0 gave for each member.

    Args:
        when: "ended" for the `summary` of the unbroken run; "saved" for that after the last step before the
            stop, with the optimiser's state; or "returned" for the weights that the stopped call gave.
    """
    with np.load(FIXTURES / "runs-0.2.0" / f"{name}.npz") as file:
        arrays = {key.partition("/")[2]: file[key] for key in file if key.startswith(f"{when}/")}
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def record(name):
    folder, latest = FIXTURES / "runs-0.2.0" / name, {}

    def begin():
        shutil.rmtree(folder, ignore_errors=True)
        if name == "saved-again":
            shutil.copytree(FIXTURES / "runs" / "recipe", folder)

    def stop(run):
        latest[repr(run.settings)] = summary(run) | {"optimizer": flat(run.optimizer_state)}
        if run.steps == STOP and run.settings.get("fold") == 1:
            raise KeyboardInterrupt
        return run.steps == STOP and "fold" not in run.settings

    begin()
    ended = train_0_2(name, checkpoint=folder)
    begin()
    returned = train_0_2(name, checkpoint=folder, callbacks=[jn.Every(stop, steps=1)])
    found = {
        "ended": [summary(run) for run in ended],
        "saved": [latest[repr(run.settings)] for run in returned],
        "returned": [{"weights": weights_of(run)} for run in returned],
    }
    arrays = {f"{when}/{key}": [row[key] for row in rows] for when, rows in found.items() for key in rows[0]}
    np.savez_compressed(folder.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    assert jn.__version__ == "0.2.0"
    for name in RUNS_0_2:
        record(name)
