"""Regression, two classes and many classes differ only in the last layer and the loss."""

import numpy as np
from exhibit import main, panels

import jaxnet as jn

BODY = jn.Sequential(jn.Dense(32), jn.ReLU())


def experiment(seed):
    x = np.random.default_rng(seed).uniform(-1, 1, size=(712, 2))
    radius, sector = np.hypot(*x.T), ((np.arctan2(*x.T) + np.pi) / (2 * np.pi) * 3).astype(int)
    tasks = {
        "regression": (radius, 1, jn.losses.mean_squared_error, jn.metrics.rmse),
        "two classes": (radius > 0.8, 1, jn.losses.binary_cross_entropy, jn.metrics.error_rate),
        "three classes": (sector, 3, jn.losses.cross_entropy, jn.metrics.error_rate),
    }
    results = {}
    for name, (y, outputs, loss, metric) in tasks.items():
        net = jn.Sequential(body=BODY, head=jn.Dense(outputs))
        run = jn.fit(net, x[:512], y[:512], loss=loss, seed=seed)
        score = jn.evaluate(run.model, x[512:], y[512:], loss=loss, metrics=[metric])[metric.name]
        results[name] = run.model, x[512:], y[512:], metric.name, score
    return results


def show(results):
    for ax, (name, (model, x, y, metric, score)) in zip(panels(3), results.items(), strict=True):
        print(f"{name}: test {metric} {score:.3f}")
        if name == "regression":
            ax.plot(y, model(x), ".")
            ax.set(xlabel="distance from the centre", ylabel="prediction")
        else:
            jn.plots.decision_surface(model, x, y, ax=ax)
        ax.set_title(name)


if __name__ == "__main__":
    main(experiment, show)
