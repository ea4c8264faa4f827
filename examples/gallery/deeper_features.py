"""Deeper layers respond to larger patterns, and their units come to stand for whole digits."""

import jax
import numpy as np
from exhibit import digits, main, panels

import jaxnet as jn

LAYERS = "conv_0", "conv_1", "conv_2"


@jax.jit
def middle_units(model, x):
    seen = jn.trace(model, x).activations
    return [seen[path][:, seen[path].shape[1] // 2, seen[path].shape[2] // 2] for path in LAYERS]


def experiment(seed):
    x, y = digits(seed)
    x = x.reshape(-1, 8, 8, 1)
    hidden = [jn.Conv(16, (3, 3), padding="valid"), jn.ReLU()] * 3
    net = jn.Sequential(*hidden, jn.GlobalAveragePool(), jn.Dense(10))
    options = {"loss": jn.losses.cross_entropy, "optimizer": jn.Recipe(0.02), "epochs": 20, "batch_size": 32}
    model = jn.fit(net, x[:512], y[:512], seed=seed, **options).model

    # After the test images come one of them, and 64 copies of it with one pixel brightened.
    x, y, facts = x[512:1024], y[512:1024], {}
    probes = x[:1] + np.eye(65, 64, -1).reshape(65, 8, 8, 1)
    for path, units in zip(LAYERS, middle_units(model, np.concatenate([x, probes])), strict=True):
        responses, plain, brightened = np.split(np.array(units), [512, 513])
        by_digit = np.array([responses[y == digit].mean(axis=0) for digit in range(10)])
        pixels = (abs(brightened - plain).max(axis=1) > 1e-4).sum()
        facts[path] = pixels, by_digit[y].var(axis=0).sum() / responses.var(axis=0).sum()
    return model, x, facts


def show(result):
    model, x, facts = result
    for ax, (path, (pixels, share)) in zip(panels(3), facts.items(), strict=True):
        print(
            f"{path}: a unit sees {pixels} pixels, and the digit's class explains {share:.0%} of its variance"
        )
        jn.plots.preferred_input(model, path, 0, x, ax=ax)


if __name__ == "__main__":
    main(experiment, show)
