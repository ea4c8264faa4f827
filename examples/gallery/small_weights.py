"""A sigmoid network with small weights is nearly linear, and grows non-linear as it trains."""

import numpy as np
import optax
from exhibit import main, panels

import jaxnet as jn

X = np.linspace(-2, 2, 64)[:, None]
Y = np.sin(2.5 * X) + X
EPOCHS, EVERY = 2000, 20


def bend(outputs):
    """The share of the outputs' variance that no straight line explains."""
    return 1 - np.corrcoef(X[:, 0], outputs[:, 0])[0, 1] ** 2


def experiment(seed):
    small = jn.initializers.small
    net = jn.Sequential(jn.Dense(8, initializer=small), jn.Sigmoid(), jn.Dense(1, initializer=small))
    outputs = []
    jn.fit(
        net,
        X,
        Y,
        loss=jn.losses.mean_squared_error,
        optimizer=optax.adam(0.01),
        epochs=EPOCHS,
        callbacks=jn.Every(lambda run: outputs.append(run.model(X)), epochs=EVERY),
        seed=seed,
    )
    return outputs


def show(outputs):
    left, right = panels(2)
    left.plot(X, Y, ".", color="0.7", label="targets")
    for index in 0, 14, len(outputs) - 1:
        print(f"epoch {(index + 1) * EVERY}: {bend(outputs[index]):.3%} of the variance is not linear")
        left.plot(X, outputs[index], label=f"epoch {(index + 1) * EVERY}")
    left.set(xlabel="input", ylabel="output")
    left.legend(fontsize=8)
    right.semilogy(range(EVERY, EPOCHS + 1, EVERY), [bend(y) for y in outputs])
    right.axhline(bend(Y), color="0.5", linestyle=":", label="the targets")
    right.legend(fontsize=8)
    right.set(xlabel="epoch", ylabel="non-linear share of the variance")


if __name__ == "__main__":
    main(experiment, show)
