"""A linear autoencoder finds the principal subspace, and autoencoders can pre-train a deep network."""

import jax
import numpy as np
import optax
from exhibit import digits, main, panels

import jaxnet as jn

MSE, WIDTH, DEPTH = jn.losses.mean_squared_error, 32, 5


def principal_angles(x, seed):
    """Between the decoder's subspace and that of three principal components, in degrees, as training goes."""
    x = x - x.mean(axis=0, dtype=float)
    components, angles = np.linalg.svd(x, full_matrices=False)[2][:3], []

    def measure(run):
        learned = np.linalg.qr(np.array(run.model.params["decoder"]["dense_0"]["w"], float).T)[0]
        angles.append(np.degrees(np.arccos(np.linalg.svdvals(components @ learned).clip(max=1))))

    options = {"optimizer": optax.sgd(2.0, momentum=0.9), "epochs": 400, "callbacks": measure}
    jn.fit(jn.blocks.autoencoder([64, 3]), x, x, loss=MSE, batch_size=None, seed=seed, **options)
    return np.array(angles)


def pretrained(model, x, seed):
    """Each hidden layer in turn learns to encode the one before it."""
    params = dict(model.params)
    for layer in range(DEPTH):
        net = jn.Sequential(jn.Dense(WIDTH), jn.Sigmoid(), jn.Dense(x.shape[1]))
        run = jn.fit(net, x, x, loss=MSE, optimizer=jn.Recipe(0.1, 0), epochs=100, seed=seed + layer)
        params[f"dense_{layer}"], x = run.model.params["dense_0"], jn.cut(run.model, "sigmoid_0")(x)
    return jn.Model(model.net, params, model.state)


def experiment(seed):
    x, y = digits(seed)
    (x, y), test = (x[:512], y[:512]), (x[512:1024], y[512:1024])
    net = jn.blocks.mlp([WIDTH] * DEPTH + [10], activation=jn.Sigmoid())
    fresh = jn.Model(net, *net.init(jax.random.key(seed), x))
    runs = jn.fit_many(
        {"random": fresh, "pre-trained": pretrained(fresh, x, seed)},
        x,
        y,
        loss=jn.losses.cross_entropy,
        metrics=[jn.metrics.accuracy],
        optimizer=lambda method: optax.sgd(0.1, momentum=0.9) if method == "SGD" else optax.adam(0.003),
        grid={"method": ["SGD", "Adam"]},
        validation=test,
        epochs=300,
        seeds=[seed],
    )
    return principal_angles(x, seed), runs


def show(result):
    angles, runs = result
    print("angles to the principal subspace, in degrees:", angles[-1].round(3))
    left, right = panels(2)
    left.plot(angles, label=["smallest", "middle", "largest"])
    left.set(xlabel="epoch", ylabel="degrees from the PCA subspace", title="a linear autoencoder")
    left.legend(title="principal angle", fontsize=8)
    for run in runs:
        name = "{net}, {method}".format(**run.settings)
        print(f"{name}: test accuracy {run.history['val_accuracy'][-1]:.1%}")
        right.plot(run.history["val_accuracy"], label=name)
    right.set(xlabel="epoch", ylabel="test accuracy", title=f"{DEPTH} sigmoid layers")
    right.legend(fontsize=8)


if __name__ == "__main__":
    main(experiment, show)
