"""What `fit` and `evaluate` mean: a plain, slow loop on `apply`, `jax.grad` and optax."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnet as jn


def named_key(seed, name):
    return jax.random.fold_in(jax.random.key(seed), np.uint32(zlib.crc32(name.encode())))


def rows_of(batch, rows):
    return jax.tree.map(lambda array: array[rows], batch)


def batches_of(batch, size):
    count = len(batch.y)
    return [rows_of(batch, slice(start, start + (size or count))) for start in range(0, count, size or count)]


def _weights(batch, values):
    """Which values are real, and what each weighs."""
    real = jnp.broadcast_to(batch.mask, values.shape) if batch.mask is not None and values.ndim > 1 else 1
    real = real * jnp.ones(values.shape)
    if batch.sample_weight is None:
        return real, real
    return real, real * jnp.expand_dims(batch.sample_weight, range(1, values.ndim))


def _sums(net, loss, params, state, batch, train, key):
    outputs, state = net.apply(params, state, batch.x, train=train, key=key, mask=batch.mask)
    values = loss(outputs, batch.y)
    values = values if values.ndim else jnp.full(len(batch.y), values)
    real, weights = _weights(batch, values)
    return (values * weights).sum(), weights.sum(), real.sum(), state


def evaluate(model, batch, loss, batch_size=None):
    """The weighted mean loss over these batches."""
    sums = jax.jit(functools.partial(_sums, model.net, loss, train=False, key=named_key(0, "(validation)")))
    parts = [sums(model.params, model.state, part)[:2] for part in batches_of(batch, batch_size)]
    return np.divide(*np.sum(parts, axis=0))


def train(net, data, loss, optimizer, epochs, batch_size=None, seed=0, validation=None, extras=lambda *_: {}):
    """The model, the history and the optimiser's state, for batches in their order.

    `extras(value, grads, loss_at)` gives what the optimiser needs beyond the gradient.
    """
    params, state = net.init(jax.random.key(seed), data.x)
    moments, history, number = optimizer.init(params), {"loss": []}, 0
    base, mean_weight = named_key(seed, "(training)"), 1
    if data.sample_weight is not None:
        _, weight, count, _ = jax.jit(lambda: _sums(net, loss, params, state, data, False, base))()
        mean_weight = weight / count

    @jax.jit
    def step(params, state, moments, batch, number):
        def mean_loss(params):
            key = jax.random.fold_in(base, number)
            total, weight, count, new_state = _sums(net, loss, params, state, batch, True, key)
            return total / (count * mean_weight), (total, weight, new_state)

        (value, (total, weight, new_state)), grads = jax.value_and_grad(mean_loss, has_aux=True)(params)
        updates, moments = optimizer.update(
            grads, moments, params, **extras(value, grads, lambda p: mean_loss(p)[0])
        )
        return optax.apply_updates(params, updates), new_state, moments, (total, weight)

    for _ in range(epochs):
        sums = []
        for batch in batches_of(data, batch_size):
            params, state, moments, part = step(params, state, moments, batch, number)
            sums.append(part)
            number += 1
        history["loss"].append(np.divide(*np.sum(sums, axis=0)))
        if validation is not None:
            history.setdefault("val_loss", []).append(
                evaluate(jn.Model(net, params, state), validation, loss, batch_size)
            )
    return jn.Model(net, params, state), history, moments
