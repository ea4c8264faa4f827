"""A diffusion model of handwritten digits, scored by how near its samples come to held-out pictures."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import research_data

import jaxnet as jn

options = research_data.options(__doc__)
x, x_test, _, _ = research_data.digits(options.seed)
STEPS, WIDTH = 50, 192


@jn.graph
def denoiser(noisy, angle):
    time = jn.blocks.mlp([32, WIDTH], activation=jn.SiLU())(angle)
    h = jn.Dense(WIDTH)(noisy)
    for _ in range(2):
        h = h + jn.Dense(WIDTH)(jn.SiLU()(jn.Dense(WIDTH)(jn.LayerNorm()(h + time))))
    return jn.Dense(64)(h)


def noised(pictures, key):
    """Each picture is turned towards noise by an angle from 0 to a right angle."""
    how_far, direction = jax.random.split(key)
    angle = jax.random.uniform(how_far, (len(pictures), 1), maxval=jnp.pi / 2)
    return jnp.cos(angle) * pictures + jnp.sin(angle) * jax.random.normal(direction, pictures.shape), angle


@jn.graph
def training(x):
    noisy = jn.Function(noised)(x)
    return denoiser(noisy[0], noisy[1], name="denoiser") - x


epochs = 100 if options.quick else 600
run = jn.fit(training, 2 * x - 1, loss=lambda error: (error**2).mean(-1), epochs=epochs, seed=options.seed)
model = jn.Model(denoiser, run.model.params["denoiser"], {})

samples = np.random.default_rng(options.seed).normal(size=(1000, 64))
angles = np.linspace(np.pi / 2, 0, STEPS + 1)
for angle, smaller in itertools.pairwise(angles):
    clean = model((samples, np.full((len(samples), 1), angle))).clip(-1, 1)
    samples = np.cos(smaller) * clean + np.sin(smaller) * (samples - np.cos(angle) * clean) / np.sin(angle)
score, baseline = research_data.compare_samples((samples + 1) / 2, x, x_test, options.seed)
