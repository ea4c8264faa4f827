"""How often `diagnose` names a planted mistake, and how often it faults a healthy run.

    python -m benchmarks.diagnoses --seeds 10 11 12

A mistake counts as found only if a finding of one of its expected kinds is among the results.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import jaxnet as jn

CE, BCE, MSE = jn.losses.cross_entropy, jn.losses.binary_cross_entropy, jn.losses.mean_squared_error


class Task(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    loss: Callable
    outputs: int


class Case(NamedTuple):
    """`expected` has the kinds of finding that name the mistake, and is empty for a healthy run."""

    name: str
    task: Task
    net: jn.Layer
    expected: tuple[str, ...] = ()
    options: dict = {}  # noqa: RUF012


def standardised(x):
    return ((x - x.mean(0)) / x.std(0)).astype(np.float32)


def tasks(seed: int) -> dict[str, Task]:
    rng = np.random.default_rng(seed)
    pixels, digits = datasets.load_digits(return_X_y=True)
    cells, benign = datasets.load_breast_cancer(return_X_y=True)
    wines, growers = datasets.load_wine(return_X_y=True)
    patients, progress = datasets.load_diabetes(return_X_y=True)
    plane = rng.uniform(-1, 1, (400, 2))
    inputs, friedman = datasets.make_friedman1(800, noise=1, random_state=seed)
    tokens = rng.integers(0, 8, (600, 10))
    return {
        "digits": Task(pixels / 16, digits, CE, 10),
        "cancer": Task(standardised(cells), benign, BCE, 1),
        "wine": Task(standardised(wines), growers, CE, 3),
        "xor": Task(plane, (plane.prod(1) > 0).astype(int), CE, 2),
        "moons": Task(*datasets.make_moons(400, noise=0.15, random_state=seed), BCE, 1),
        "friedman": Task(standardised(inputs), standardised(friedman) * 2, MSE, 1),
        "diabetes": Task(standardised(patients), standardised(progress), MSE, 1),
        "images": Task(pixels.reshape(-1, 8, 8, 1) / 16, digits, CE, 10),
        "tokens": Task(tokens, ((tokens < 4).sum(1) > 5).astype(int), CE, 2),
    }


def mlp(outputs, hidden=(32,), between=None, last=(), **dense):
    between = (jn.ReLU(),) if between is None else between
    layers = [layer for width in hidden for layer in (jn.Dense(width, **dense), *between)]
    return jn.Sequential(*layers, jn.Dense(outputs, **dense), *last)


def usual(name: str, outputs: int) -> jn.Layer:
    if name == "images":
        block = jn.Conv(8, (3, 3)), jn.BatchNorm(), jn.ReLU(), jn.MaxPool((2, 2))
        return jn.Sequential(*block, jn.Flatten(), jn.Dense(outputs))
    if name == "tokens":
        return jn.Sequential(jn.Embedding(8, 8), jn.GRU(16), jn.Dense(outputs))
    return mlp(outputs)


def equal_weights(key, shape, dtype):
    return jnp.full(shape, 0.1, dtype)


def poisson(outputs, counts):
    return (jnp.exp(outputs) - counts * outputs).sum(-1)


def rare(task: Task, seed: int) -> Task:
    """One row in 25 is positive, and the inputs give only a weak hint of which."""
    hint = standardised(task.x[:, 20]) + 2 * np.random.default_rng(seed).normal(size=len(task.x))
    return Task(task.x, (hint > np.quantile(hint, 0.96)).astype(int), BCE, 1)


def healthy(seed: int) -> Iterator[Case]:
    known = tasks(seed)
    for name, task in known.items():
        net = usual(name, task.outputs)
        yield Case(f"default recipe, {name}", task, net, options={"validation": 0.2, "patience": 10})
        yield Case(f"Adam, {name}", task, net, options={"optimizer": optax.adam(0.01)})
    digits, friedman, cancer = known["digits"], known["friedman"], known["cancer"]
    yield Case("pixels to 255", digits._replace(x=digits.x * 255), mlp(10))
    yield Case("targets near 200,000", friedman._replace(y=friedman.y * 2e4 + 2e5), mlp(1))
    yield Case("targets near 0.0001", friedman._replace(y=friedman.y * 1e-4), mlp(1))
    yield Case("dropout of 0.5", digits, mlp(10, (64,), (jn.ReLU(), jn.Dropout(0.5))))
    yield Case("six layers", digits, mlp(10, (32,) * 6, (jn.LayerNorm(), jn.GELU())))
    yield Case("one sigmoid layer", digits, mlp(10, between=(jn.Sigmoid(),)))
    yield Case("logistic regression", cancer, jn.Dense(1))
    yield Case("class weights", cancer, mlp(1), options={"class_weight": {0: 20.0, 1: 1.0}})
    yield Case("autoencoder", Task(digits.x, digits.x, MSE, 64), mlp(64, (16,), last=(jn.Sigmoid(),)))
    yield Case("linear autoencoder", Task(digits.x, digits.x, MSE, 64), mlp(64, (8,), ()))
    yield Case("absolute error", friedman._replace(loss=jn.losses.absolute_error), mlp(1))
    rng, x = np.random.default_rng(seed), friedman.x
    counts = Task(x, rng.poisson(np.exp(4 + 0.3 * x[:, :1])).astype(np.float32), poisson, 1)
    yield Case("a loss with an offset", counts, jn.Dense(1), options={"optimizer": optax.adam(0.05)})
    spoiled = friedman.y + 1000 * (rng.random(len(x)) < 0.05)
    yield Case(
        "outliers", Task(x, spoiled, jn.losses.huber, 1), mlp(1), options={"optimizer": optax.adam(0.01)}
    )
    yield Case(
        "a weak signal", Task(x, (0.6 * x[:, 0] + rng.logistic(size=len(x)) > 0) * 1, BCE, 1), jn.Dense(1)
    )
    encoder = jn.blocks.transformer_encoder(16, depth=1, heads=2, hidden=32)
    yield Case(
        "transformer",
        known["tokens"],
        jn.Sequential(jn.Embedding(8, 16), encoder, jn.GlobalAveragePool(), jn.Dense(2)),
    )


def planted(seed: int) -> Iterator[Case]:
    known, rng = tasks(seed), np.random.default_rng(seed)
    adam, equal = {"optimizer": optax.adam(0.003)}, equal_weights
    for name in "digits", "cancer", "friedman", "images", "tokens":
        task = known[name]._replace(y=rng.permutation(known[name].y))
        net = usual(name, task.outputs)
        yield Case(f"shuffled labels, {name}", task, net, ("unrelated targets",))
        yield Case(
            f"shuffled labels and validation, {name}", task, net, ("unrelated targets",), {"validation": 0.2}
        )
    for name in "digits", "xor", "friedman":
        task = known[name]
        n = task.outputs
        yield Case(f"equal weights, {name}", task, mlp(n, initializer=equal), ("identical units",), adam)
        yield Case(f"no activation, {name}", task, mlp(n, between=()), ("no activation",))
        yield Case(
            f"dropout of 0.95, {name}",
            task,
            mlp(n, between=(jn.ReLU(), jn.Dropout(0.95))),
            ("too much dropout",),
        )
        for depth in 6, 10:
            net = mlp(n, (32,) * depth, (jn.Sigmoid(),))
            yield Case(
                f"{depth} sigmoids, {name}",
                task,
                net,
                ("vanishing gradients",),
                {"optimizer": optax.sgd(0.1)},
            )
        yield Case(f"low rate, {name}", task, mlp(n), ("rate too low",), {"optimizer": optax.sgd(1e-5)})
        yield Case(
            f"high rate, {name}", task, mlp(n, (32, 32)), ("rate too high",), {"optimizer": optax.adam(3.0)}
        )
        yield Case(
            f"huge penalty, {name}",
            task,
            mlp(n),
            ("too much regularisation",),
            adam | {"penalty": jn.losses.L2(10.0)},
        )
    digits, friedman = known["digits"], known["friedman"]
    yield Case(
        "10 sigmoids, default recipe", digits, mlp(10, (32,) * 10, (jn.Sigmoid(),)), ("vanishing gradients",)
    )
    yield Case(
        "rare positives", rare(digits, seed), mlp(1), ("ignored class",), {"validation": 0.2, "patience": 5}
    )
    sigmoids = mlp(10, (32,) * 6, (jn.Sigmoid(),))
    yield Case(
        "6 sigmoids, Adam", digits, sigmoids, ("vanishing gradients",), {"optimizer": optax.adam(1e-3)}
    )
    yield Case("no hidden layer", known["xor"], jn.Dense(2), ("no hidden layer",))
    yield Case("sigmoid output", friedman, mlp(1, last=(jn.Sigmoid(),)), ("limited outputs",))
    yield Case("ReLU output", friedman, mlp(1, last=(jn.ReLU(),)), ("limited outputs",))
    yield Case("ReLU on logits", digits, mlp(10, last=(jn.ReLU(),)), ("limited outputs",))
    yield Case("100 outputs", digits, mlp(100), ("unused outputs",))
    yield Case("30 outputs, wine", known["wine"], mlp(30), ("unused outputs",))
    yield Case("one hidden unit", digits, mlp(10, (32, 1)), ("bottleneck",))
    yield Case(
        "raw targets", friedman._replace(y=friedman.y * 2e4 + 2e5), mlp(1), ("badly scaled targets",), adam
    )
    yield Case("raw pixels", digits._replace(x=digits.x * 255), mlp(10), ("badly scaled inputs",), adam)
    yield Case("three steps", digits, mlp(10), ("too few steps",), adam | {"epochs": 3, "batch_size": None})


def findings(case: Case, seed: int) -> list[str]:
    x, y, loss, _ = case.task
    options = {"epochs": 60, "batch_size": 32, "progress": False} | case.options
    try:
        run = jn.fit(case.net, x, y, loss=loss, seed=seed, **options)
    except jn.DivergenceError as error:
        run = error.run
    return [finding.kind for finding in jn.diagnose(run, x, y, loss=loss)]


def is_right(case: Case, kinds: list[str]) -> bool:
    return bool(set(case.expected) & set(kinds)) if case.expected else not kinds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12])
    counts = Counter()
    for seed in parser.parse_args().seeds:
        for case in *healthy(seed), *planted(seed):
            kinds = findings(case, seed)
            counts[bool(case.expected), is_right(case, kinds)] += 1
            counts["silent"] += bool(case.expected) and not kinds
            if not is_right(case, kinds):
                print(f"seed {seed}, {case.name}: {', '.join(kinds) or 'nothing'}", flush=True)
    mistakes, sound = (counts[kind, True] + counts[kind, False] for kind in (True, False))
    print(f"Named {counts[True, True]} of {mistakes} mistakes, and was silent on {counts['silent']}.")
    print(f"Faulted {counts[False, False]} of {sound} healthy runs.")


if __name__ == "__main__":
    main()
