"""Contrastive pre-training on digits without labels, then a linear probe on five labels for each digit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import research_data

import jaxnet as jn

options = research_data.options(__doc__)
x, x_test, y, y_test = research_data.digits(options.seed)
labelled = np.concatenate([np.flatnonzero(y == digit)[:5] for digit in range(10)])


def view(pictures, key, train):
    """In training: each picture, moved by up to a pixel and with some noise."""
    if not train:
        return pictures
    move, noise = jax.random.split(key)
    shifts = jax.random.uniform(move, (2, len(pictures), 1, 1), minval=-1)
    down, across = jax.nn.relu(1 - abs(np.subtract.outer(range(8), range(8))[None, None] + shifts))
    moved = down @ pictures.reshape(-1, 8, 8) @ across
    return moved.reshape(-1, 64) + 0.25 * jax.random.normal(noise, pictures.shape)


def info_nce(codes):
    """Each view must pick its twin from the whole batch."""
    a, b = (code / jnp.linalg.norm(code, axis=1, keepdims=True) for code in codes)
    return optax.softmax_cross_entropy_with_integer_labels(a @ b.T / 0.5, jnp.arange(len(a))).mean()


@jn.graph
def twins(x):
    encoder, projection = jn.shared(jn.blocks.mlp([256, 64])), jn.shared(jn.blocks.mlp([64, 32]))
    a, b = jn.Function(view)(x), jn.Function(view)(x)
    return projection(encoder(a, name="encoder")), projection(encoder(b))


run = jn.fit(twins, x, loss=info_nce, epochs=200 if options.quick else 600, seed=options.seed)
untrained = jn.Model(twins, *twins.init(jax.random.key(options.seed), x))


def probe(*body):
    net, scoring = jn.Sequential(*body, head=jn.Dense(10)), {"loss": jn.losses.cross_entropy}
    model = jn.fit(net, x[labelled], y[labelled], trainable="head", epochs=1000, **scoring).model
    return np.mean(model(x_test).argmax(axis=1) == y_test)


score, baseline = (probe(jn.cut(model, "encoder")) for model in (run.model, untrained))
print(f"accuracy on held-out digits {score:.1%}; before pre-training {baseline:.1%}; on pixels {probe():.1%}")
