"""A residual network of 152 layers trains where a plain one does not."""

from dataclasses import dataclass

import jax
from exhibit import digits, main, panels

import jaxnet as jn

WIDTH = 16


@dataclass(frozen=True)
class Repeated(jn.Layer):
    """Copies of a block, each with its own weights. As a loop they compile in the time of one."""

    block: jn.Layer
    count: int

    def init(self, key, x):
        return jax.vmap(lambda key: self.block.init(key, x))(jax.random.split(key, self.count))

    def forward(self, params, state, x, ctx):
        y, _ = jax.lax.scan(lambda x, own: self.block.apply(own, {}, x), x, params)
        return y, state, None


def network(block, depth):
    """A first layer, blocks of two, and a last one. Plain and residual differ only in the shortcuts."""
    layers = jn.LayerNorm(), jn.Dense(WIDTH), jn.ReLU(), jn.Dense(WIDTH)
    return jn.Sequential(
        jn.Dense(WIDTH), Repeated(block(*layers), depth // 2 - 1), jn.LayerNorm(), jn.Dense(10)
    )


def experiment(seed):
    x, y = digits(seed)
    return jn.fit_many(
        {
            "152 layers, residual": network(jn.Residual, 152),
            "152 layers, plain": network(jn.Sequential, 152),
            "6 layers, plain": network(jn.Sequential, 6),
        },
        x[:256],
        y[:256],
        loss=jn.losses.cross_entropy,
        metrics=[jn.metrics.accuracy],
        grid={"learning_rate": [0.0001, 0.001, 0.01]},
        batch_size=32,
        epochs=30,
        backprop="autodiff",
        seeds=[seed],
    )


def show(runs):
    print(runs)
    ax = jn.plots.sweep(runs, "learning_rate", "accuracy", by="net", ax=panels(1))
    ax.set(xlabel="learning rate", ylabel="training accuracy", ylim=(0, 1.05))
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)


if __name__ == "__main__":
    main(experiment, show)
