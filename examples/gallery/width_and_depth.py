"""One hidden layer can represent or approximate anything, but depth can do it with far fewer parameters."""

import itertools

import numpy as np
from exhibit import main, panels

import jaxnet as jn

BITS = np.array(list(itertools.product([0.0, 1.0], repeat=4)))
WIDTHS, DEPTHS = [2, 4, 16], range(1, 9)


def model_of(*layers):
    """A ReLU network with these (weights, biases)."""
    params = {
        f"dense_{i}": {"w": np.array(w, float), "b": np.array(b, float)} for i, (w, b) in enumerate(layers)
    }
    return jn.Model(jn.blocks.mlp([len(b) for _, b in layers]), params, {})


def wrong_bits():
    """Each hidden unit detects one row of a truth table, and each output is one of all 65,536 functions."""
    tables = np.array(list(itertools.product([0, 1], repeat=16))).T
    model = model_of((2 * BITS.T - 1, 1 - BITS.sum(axis=1)), (tables, np.zeros(2**16)))
    return int((model(BITS, batch_size=16) != tables).sum())


def sawtooth(depth):
    """Each layer of two units folds the interval in half, and so doubles the number of straight pieces."""
    fold = ([[2, 2], [-4, -4]], [0, -0.5])
    return model_of(([[1, 1]], [0, -0.5]), *[fold] * (depth - 1), ([[2], [-4]], [0]))


def experiment(seed):
    x = np.linspace(-2, 2, 128)[:, None]
    runs = jn.fit_many(
        lambda width: jn.blocks.mlp([width, 1], activation=jn.Tanh()),
        x,
        np.sin(5 * x) + abs(x),
        loss=jn.losses.mean_squared_error,
        optimizer=jn.Recipe(0.1, weight_decay=0),
        grid={"width": WIDTHS},
        seeds=range(3 * seed, 3 * seed + 3),
    )
    # With one input, a hidden ReLU adds at most one kink and costs three parameters.
    points, deep, shallow = np.linspace(0, 1, 1025)[:, None], [], []
    for model in map(sawtooth, DEPTHS):
        kinks = np.count_nonzero(np.diff(model.net.apply(model.params, {}, points)[0][:, 0], 2))
        deep.append(jn.summary(model, points).parameters)
        shallow.append(3 * kinks + 1)
    return wrong_bits(), runs, deep, shallow


def show(result):
    wrong, runs, deep, shallow = result
    print(f"all 65,536 Boolean functions of 4 bits from 16 hidden units: {wrong} wrong values")
    print(runs)
    print(
        f"a sawtooth of {2 ** DEPTHS[-1]} pieces: {deep[-1]} parameters deep, at least {shallow[-1]} shallow"
    )
    left, right = panels(2)
    jn.plots.sweep(runs, "width", ax=left).set(yscale="log", xlabel="hidden units", title="sin 5x + |x|")
    right.loglog([2**d for d in DEPTHS], deep, marker="o", label="two units a layer")
    right.loglog([2**d for d in DEPTHS], shallow, marker="s", label="one hidden layer, at least")
    right.set(xlabel="straight pieces", ylabel="parameters", title="an exact sawtooth")
    right.legend()


if __name__ == "__main__":
    main(experiment, show)
