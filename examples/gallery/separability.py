"""A perceptron converges only on linearly separable classes, and a hidden layer can make them so."""

import numpy as np
import optax
from exhibit import main, panels
from sklearn.datasets import make_circles

import jaxnet as jn


def perceptron(x, y, seed):
    """The share of mistakes in each epoch of the perceptron rule."""
    options = {"optimizer": optax.sgd(1.0), "batch_size": 1, "epochs": 100, "seed": seed}
    run = jn.fit(
        jn.Dense(1), x, 2 * y - 1, loss=jn.losses.perceptron, metrics=[jn.metrics.error_rate], **options
    )
    return run.history["error_rate"]


def experiment(seed):
    x, y = make_circles(100, noise=0.08, factor=0.4, random_state=seed)
    net = jn.blocks.mlp([6, 1], activation=jn.Tanh())
    model = jn.fit(net, x, y, loss=jn.losses.binary_cross_entropy, optimizer=jn.Recipe(0.03), seed=seed).model
    hidden = jn.cut(model, "tanh_0")(x)
    return model, x, y, {"inputs": perceptron(x, y, seed), "hidden units": perceptron(hidden, y, seed)}


def show(result):
    model, x, y, mistakes = result
    left, middle, right = panels(3)
    jn.plots.decision_surface(model, x, y, ax=left)
    # Two directions in the hidden space: the output's weights, and the widest one at right angles to them.
    hidden, w = jn.cut(model, "tanh_0")(x), np.ravel(model.params["dense_1"]["w"])
    along = hidden @ w / np.linalg.norm(w)
    rest = hidden - np.outer(along, w / np.linalg.norm(w))
    across = rest @ np.linalg.svd(rest - rest.mean(axis=0))[2][0]
    for label, marker in enumerate("os"):
        middle.scatter(along[y == label], across[y == label], s=14, color=f"C{label}", marker=marker)
    middle.set(xlabel="hidden units, along the output's weights", ylabel="hidden units, across them")
    for name, curve in mistakes.items():
        print(f"a perceptron on the {name}: {curve[-1]:.0%} mistakes in the last epoch")
        right.plot(curve, label=f"on the {name}")
    right.set(xlabel="epoch", ylabel="a perceptron's share of mistakes")
    right.legend()


if __name__ == "__main__":
    main(experiment, show)
