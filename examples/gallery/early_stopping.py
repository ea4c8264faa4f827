"""Validation error falls and then rises, and its lowest value is an optimistic estimate of test error."""

import numpy as np
import optax
from exhibit import main, panels

import jaxnet as jn

EPOCHS = 200


def experiment(seed):
    rng = np.random.default_rng(seed)

    def draw(rows):
        x = rng.normal(size=(rows, 8))
        return x, x[:, 0] + np.tanh(2 * x[:, 1]) + rng.normal(size=rows)

    (x, y), (x_pool, y_pool) = draw(60), draw(4096)
    net = jn.Sequential(jn.Dense(48), jn.Tanh(), jn.Dense(1, initializer=jn.initializers.small))
    errors = []
    run = jn.fit(
        net,
        x,
        y,
        loss=jn.losses.mean_squared_error,
        optimizer=optax.adam(0.01),
        epochs=EPOCHS,
        validation=(x_pool, y_pool),
        callbacks=lambda run: errors.append((run.model(x_pool)[:, 0] - y_pool) ** 2),
        seed=seed,
    )
    # Each 8 rows of the pool serve in turn to pick the epoch to stop at, and all the others as the test set.
    validation = np.reshape(errors, (EPOCHS, -1, 8)).mean(axis=2)
    test = (validation.sum(axis=1, keepdims=True) - validation) / (validation.shape[1] - 1)
    return run, validation.min(axis=0), np.take_along_axis(test, validation.argmin(axis=0)[None], 0)[0]


def show(result):
    run, promised, delivered = result
    curve = run.history["val_loss"]
    print(f"validation loss {curve[0]:.2f} at first, {curve.min():.2f} at best, {curve[-1]:.2f} at last")
    print(
        f"over {len(promised)} small validation sets: best {promised.mean():.2f}, test {delivered.mean():.2f}"
    )
    left, right = panels(2)
    jn.plots.curves(run, ax=left)
    right.hist(delivered - promised, 25)
    right.axvline(0, color="0.3", linestyle=":")
    right.axvline((delivered - promised).mean(), color="C1", label="mean")
    right.set(xlabel="test loss minus best validation loss", ylabel="validation sets")
    right.legend()


if __name__ == "__main__":
    main(experiment, show)
