"""A mixture of linear experts for digits: a router picks two of six for each picture, and keeps all busy."""

import jax
import jax.numpy as jnp
import numpy as np
import research_data

import jaxnet as jn

options = research_data.options(__doc__)
x, x_test, y, y_test = research_data.digits(options.seed)
y, y_test = y % 2, y_test % 2  # odd or even, which no single linear model tells well
EXPERTS = 6


def route(logits, add_loss):
    chosen = logits >= jax.lax.top_k(logits, 2)[0][:, 1:]
    load, probability = chosen.mean(axis=0) / 2, jax.nn.softmax(logits).mean(axis=0)
    add_loss("balance", EXPERTS * (load * probability).sum(), 0.1)  # 1 when the load is even
    return jax.nn.softmax(jnp.where(chosen, logits, -jnp.inf))


@jn.graph
def mixture(x):
    gates = jn.Function(route)(jn.Dense(EXPERTS)(x, name="router"), name="gates")
    return sum(gates[:, i, None] * jn.Dense(2)(x, name=f"expert_{i}") for i in range(EXPERTS))


settings = {"loss": jn.losses.cross_entropy, "epochs": 100 if options.quick else None, "seed": options.seed}
model, linear = (jn.fit(net, x, y, **settings).model for net in (mixture, jn.Dense(2)))

score, baseline = (np.mean(m(x_test).argmax(axis=1) == y_test) for m in (model, linear))
loads = (jn.cut(model, "gates")(x_test) > 0).mean(axis=0)
print(f"accuracy on held-out digits {score:.1%}; one expert {baseline:.1%}")
print("share of the pictures that each expert sees:", loads.round(2))
