"""With no hidden layer, a network is linear or logistic regression."""

import numpy as np
import optax
from exhibit import main, panels
from sklearn.linear_model import LinearRegression, LogisticRegression

import jaxnet as jn


def experiment(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(300, 6))
    signal = x @ rng.uniform(-1, 1, 6) + 0.5
    tasks = {
        "linear": (signal + rng.normal(size=300), jn.losses.half_squared_error, LinearRegression()),
        "logistic": (
            signal + rng.logistic(size=300) > 0,
            jn.losses.binary_cross_entropy,
            LogisticRegression(tol=1e-10),
        ),
    }
    pairs = {}
    for name, (y, loss, classic) in tasks.items():
        run = jn.fit(
            jn.Dense(1), x, y, loss=loss, optimizer=optax.sgd(1.0), batch_size=None, epochs=500, seed=seed
        )
        classic.fit(x, y, sample_weight=np.full(300, 1e9))  # so that its default penalty counts for nothing
        params = run.model.params
        pairs[name] = np.append(classic.coef_, classic.intercept_), np.append(params["w"], params["b"])
    return pairs


def show(pairs):
    for ax, (name, (classic, network)) in zip(panels(2), pairs.items(), strict=True):
        print(f"{name} regression: the coefficients differ by at most {abs(classic - network).max():.1e}")
        ax.axline((0, 0), slope=1, color="0.7")
        ax.plot(classic, network, "o")
        ax.set(xlabel="scikit-learn's coefficient", ylabel="the network's weight", title=f"{name} regression")


if __name__ == "__main__":
    main(experiment, show)
