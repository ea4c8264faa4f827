"""Two hidden units learn noisy XOR from some starts, and logistic regression from none."""

import jax
import numpy as np
import optax
from exhibit import main, panels

import jaxnet as jn

CORNERS, TRUTH = np.array([[0, 1], [1, 1], [1, 0], [0, 0]], np.float32), np.array([0.9, 0.1, 0.9, 0.1])
STARTS, EVERY = 40, 250


def probabilities(model):
    return np.ravel(jax.nn.sigmoid(model(CORNERS)))


def experiment(seed):
    rng = np.random.default_rng(seed)
    which = rng.integers(4, size=80_000)
    x, y = CORNERS[which], rng.random(len(which)) < TRUTH[which]
    options = {
        "loss": jn.losses.binary_cross_entropy,
        "optimizer": optax.sgd(0.02),
        "batch_size": 4,
        "epochs": 1,
    }
    net = jn.blocks.mlp([2, 1])
    runs = jn.fit_many(net, x, y, seeds=range(seed * STARTS, (seed + 1) * STARTS), **options)
    misses = np.array([abs(probabilities(run.model) - TRUTH).max() for run in runs])
    # A member of a sweep equals the lone run of its seed, so the best start can be replayed and watched.
    models = []
    watch = jn.Every(lambda run: models.append(run.model), steps=EVERY)
    jn.fit(net, x, y, seed=runs.best.settings["seed"], callbacks=watch, **options)
    return misses, models, jn.fit(jn.Dense(1), x, y, seed=seed, **options).model


def show(result):
    misses, models, logistic = result
    for margin in 0.03, 0.1:
        print(f"{(misses < margin).sum()} of {STARTS} starts end within {margin} of the truth")
    print("truth for 01, 11, 10, 00:", TRUTH)
    print("the start with the lowest training loss:", probabilities(models[-1]).round(3))
    print("logistic regression:", probabilities(logistic).round(3))
    (over_time, space), (surface, flat) = panels(2, rows=2)
    steps = EVERY * np.arange(1, len(models) + 1)
    over_time.plot(steps, [probabilities(model) for model in models], label=["01", "11", "10", "00"])
    over_time.set(xlabel="step", ylabel="probability of 1", ylim=(0, 1), title="the best start")
    over_time.legend(title="input", ncols=2, fontsize=8)
    classes = {"y": TRUTH > 0.5, "classes": ["agree", "differ"]}
    jn.plots.hidden(models, "relu_0", CORNERS, **classes, ax=space).set_title("its hidden units, with trails")
    jn.plots.decision_surface(models[-1], CORNERS, **classes, ax=surface).set_title("its decision surface")
    jn.plots.decision_surface(logistic, CORNERS, **classes, ax=flat).set_title("logistic regression")


if __name__ == "__main__":
    main(experiment, show)
