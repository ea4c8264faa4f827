"""A physics-informed network finds a spring's damping, and follows it far beyond the measurements.

The loss holds the network's second derivative, so training takes a third. Per-example gradients then show
which measurements pull hardest on the fitted network, which picks out a faulty one.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnet as jn

DAMPING, FREQUENCY = 1.5, 12
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()


def truth(t):
    """Solves u'' + 2 DAMPING u' + FREQUENCY² u = 0."""
    return np.exp(-DAMPING * t) * np.cos(np.sqrt(FREQUENCY**2 - DAMPING**2) * t)


times, everywhere, later = np.linspace(0, 0.4, 20), np.linspace(0, 1, 60), np.linspace(0.4, 1, 200)
measured = truth(times) + 0.01 * np.random.default_rng(0).normal(size=len(times))
net = jn.Sequential(jn.Standardize(0.5, 0.15), jn.blocks.mlp([32, 32, 1], activation=jn.Tanh()))
weights, state = net.init(jax.random.key(0), times[:, None])


def u(params, t):
    return net.apply(params["net"], state, jnp.reshape(t, (1, 1)))[0][0, 0]


def misfit(params, t, value):
    return (u(params, t) - value) ** 2


def residual(params, t):
    speed = jax.grad(u, 1)
    return (jax.grad(speed, 1)(params, t) + 2 * params["damping"] * speed(params, t)) / FREQUENCY**2 + u(
        params, t
    )


@jax.jit
def train(physics):
    def loss(params):
        data = jax.vmap(misfit, (None, 0, 0))(params, times, measured).mean()
        return data + physics * (jax.vmap(residual, (None, 0))(params, everywhere) ** 2).mean()

    def step(_, carry):
        updates, moments = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), moments

    steps = 3000 if options.quick else 20_000
    optimizer, params = optax.adam(optax.cosine_decay_schedule(0.01, steps)), {"net": weights, "damping": 0.0}
    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]


informed, plain = train(1.0), train(0.0)
score, baseline = (
    np.sqrt(np.mean((jax.vmap(u, (None, 0))(p, later) - truth(later)) ** 2)) for p in (informed, plain)
)
print(f"damping {informed['damping']:.2f}, which is truly {DAMPING}")
print(f"error beyond the measurements {score:.3f}; without the physics {baseline:.3f}")

faulty = measured + 0.1 * (np.arange(len(times)) == 7)
gradients = jax.vmap(jax.grad(misfit), (None, 0, 0))(informed, times, faulty)
suspect = jax.vmap(optax.tree.norm)(gradients).argmax()
print(f"with measurement 7 spoiled, the largest gradient is that of measurement {suspect}")
