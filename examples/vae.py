"""A variational autoencoder of handwritten digits, scored by its bound on held-out pictures' likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import research_data

import jaxnet as jn

options = research_data.options(__doc__)
x, x_test, _, _ = research_data.digits(options.seed)
x, x_test = np.float32(x > 0.5), np.float32(x_test > 0.5)
CODE, WARM_UP = 8, optax.linear_schedule(0.0, 1.0, 200)


def sample(moments, key, add_loss):
    mean, log_variance = moments
    add_loss("kl", (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum(axis=-1) / 2, WARM_UP)
    return mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)


@jn.graph
def vae(x):
    h = jn.ELU()(jn.Dense(128)(x))
    code = jn.Function(sample)(jn.Dense(CODE)(h, name="mean"), jn.Dense(CODE)(h, name="log_variance"))
    return jn.blocks.mlp([128, 64], activation=jn.ELU())(code, name="decoder")


def reconstruction(logits, pixels):
    return optax.sigmoid_binary_cross_entropy(logits, pixels).sum(axis=-1)


run = jn.fit(vae, x, x, loss=reconstruction, epochs=60 if options.quick else 200, seed=options.seed)

score = jn.evaluate(run.model, x_test, x_test, loss=reconstruction)["loss"]
ink = (x.sum(axis=0) + 1) / (len(x) + 2)
baseline = -np.log(np.where(x_test, ink, 1 - ink)).sum(axis=1).mean()
print(f"nats for a held-out picture, at most {score:.1f}; independent pixels {baseline:.1f}")
print(f"of which the code takes {run.history['kl'][-1]:.1f} in training")
