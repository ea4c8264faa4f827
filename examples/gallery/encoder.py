"""The 8-3-8 encoder: squeezed through three sigmoid units, eight patterns get nearly binary codes."""

import numpy as np
import optax
from exhibit import main, panels

import jaxnet as jn

X, EPOCHS, EVERY = np.eye(8), 5000, 100


def experiment(seed):
    small = jn.initializers.small
    net = jn.Sequential(
        jn.Dense(3, initializer=small), jn.Sigmoid(), jn.Dense(8, initializer=small), jn.Sigmoid()
    )
    codes = []
    run = jn.fit(
        net,
        X,
        X,
        loss=jn.losses.half_squared_error,
        optimizer=optax.sgd(0.3),
        batch_size=1,
        epochs=EPOCHS,
        callbacks=jn.Every(lambda run: codes.append(jn.cut(run.model, "sigmoid_0")(X)), epochs=EVERY),
        seed=seed,
    )
    return run, np.array(codes)


def show(result):
    run, codes = result
    for pattern, code in zip(X.astype(int), codes[-1], strict=True):
        print(*pattern, " -> ", *(f"{value:.2f}" for value in code))
    print(f"{len(np.unique(codes[-1].round(), axis=0))} distinct codes after rounding")
    left, middle, right = panels(3)
    jn.plots.curves(run, ax=left)
    middle.plot(range(EVERY, EPOCHS + 1, EVERY), codes[:, 0], label=[f"unit {i}" for i in range(3)])
    middle.set(xlabel="epoch", ylabel="code of pattern 0", ylim=(0, 1))
    middle.legend(fontsize=8)
    right.figure.colorbar(
        right.imshow(codes[-1], cmap="cividis", vmin=0, vmax=1, aspect="auto"), label="value"
    )
    right.set(xlabel="hidden unit", ylabel="pattern", xticks=range(3))


if __name__ == "__main__":
    main(experiment, show)
