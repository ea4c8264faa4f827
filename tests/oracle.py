"""What `fit` and `evaluate` mean: a plain, slow loop on `apply`, `jax.grad` and optax."""

import functools
import itertools
import zlib
from dataclasses import dataclass
from types import SimpleNamespace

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
    if size is None:  # its arrays may then differ in their rows, as a graph's do
        return [batch]
    return [rows_of(batch, slice(start, start + size)) for start in range(0, len(batch.y), size)]


def shuffled(count, seed, epoch):
    """An epoch's order of rows. One generator shuffles as many epochs as make 2**14 rows."""
    together = max(1, 2**14 // count)
    generator = np.random.default_rng([seed, 0, epoch // together])
    return generator.permuted(np.tile(np.arange(count), (together, 1)), axis=1)[epoch % together]


def one_pass(data, batch_size=None, seed=None, epoch=0):
    """The batches of a list, a function or arrays. A `seed` shuffles arrays that make several batches."""
    if not isinstance(data, jn.Batch):
        return list(data() if callable(data) else data)
    if seed is not None and batch_size is not None and batch_size < len(data.y):
        data = rows_of(data, shuffled(len(data.y), seed, epoch))
    return batches_of(data, batch_size)


@dataclass(frozen=True)
class ByItsBackward(jn.Layer):
    """A unit without state whose `backward` serves `jax.grad`, as it serves `backprop="manual"`."""

    unit: jn.Layer

    def init(self, key, x):
        return self.unit.init(key, x)

    def forward(self, params, state, x, ctx):
        def forward(params, x):
            y, _, cache = self.unit.forward(params, {}, x, jn.Context())
            return y, (params, cache)

        function = jax.custom_vjp(lambda params, x: forward(params, x)[0])
        function.defvjp(forward, lambda kept, dy: self.unit.backward(*kept, dy))
        return function(params, x), state, None


def _weights(batch, values):
    """Which values are real, and what each weighs."""
    real = jnp.broadcast_to(batch.mask, values.shape) if batch.mask is not None and values.ndim > 1 else 1
    real = real * jnp.ones(values.shape)
    if batch.sample_weight is None:
        return real, real
    return real, real * jnp.expand_dims(batch.sample_weight, range(batch.sample_weight.ndim, values.ndim))


def _values(net, loss, params, state, batch, train, key):
    outputs, state = net.apply(params, state, batch.x, train=train, key=key, mask=batch.mask)
    values = loss(outputs, batch.y)
    return values if values.ndim else jnp.full(len(batch.y), values), state


def _sums(net, loss, params, state, batch, train, key):
    values, state = _values(net, loss, params, state, batch, train, key)
    real, weights = _weights(batch, values)
    return (values * weights).sum(), weights.sum(), real.sum(), state


def _mean_weight(model, loss, batches):
    """That of a real value. Only shapes are computed, so the user's code has no effects."""

    def values(batch):
        return _values(model.net, loss, model.params, model.state, batch, False, jax.random.key(0))[0]

    sums = [[np.sum(a) for a in _weights(batch, jax.eval_shape(values, batch))] for batch in batches]
    count, weight = np.sum(sums, axis=0)
    return weight / count


def evaluate(model, batch, loss, batch_size=None):
    """The weighted mean loss over these batches."""
    sums = jax.jit(functools.partial(_sums, model.net, loss, train=False, key=named_key(0, "(validation)")))
    parts = [sums(model.params, model.state, part)[:2] for part in one_pass(batch, batch_size)]
    return np.divide(*np.sum(parts, axis=0))


def train(
    net,
    data,
    loss,
    optimizer,
    epochs,
    batch_size=None,
    seed=0,
    validation=None,
    extras=lambda *_: {},
    *,
    shuffle=False,
    penalty=None,
    moments=None,
    changes=None,
    steps_per_epoch=None,
    track=None,
    step_history=None,
):
    """The model, the history and the optimiser's state.

    A run that is continued or resumed is the same as an unbroken one, and so needs nothing here.

    Args:
        net: a network, or a `Model` to start from. `fit` draws otherwise for a `Model`, so that one must be
            trained without shuffling or noise.
        data: a `Batch` of all rows, a list of batches, or a function that yields them. The first two weigh a
            batch against the mean weight of all the data. A function's batch has only its own weights.
        extras: `extras(value, grads, loss_at)` gives what the optimiser needs beyond the gradient.
        moments: the optimiser's state to start from.
        changes: by a number of steps, a function that then changes what the user's code reads.
        step_history: a dict that gains a list of each step's loss, and of each value that `track` gives.
    """
    if not isinstance(model := net, jn.Model):
        model = jn.Model(net, *net.init(jax.random.key(seed), one_pass(data)[0].x))
    net, params, state = model.net, model.params, model.state
    moments, history, number = optimizer.init(params) if moments is None else moments, {"loss": []}, 0
    base, mean_weight = named_key(seed, "(training)"), 1
    if not callable(data) and one_pass(data)[0].sample_weight is not None:
        mean_weight = _mean_weight(model, loss, one_pass(data))

    def step(params, state, moments, batch, number):
        def mean_loss(params):
            key = jax.random.fold_in(base, number)
            total, weight, count, new_state = _sums(net, loss, params, state, batch, True, key)
            divisor = jnp.where(weight > 0, weight, 1) if callable(data) else count * mean_weight
            return total / divisor + (penalty(params) if penalty else 0), (total, weight, new_state)

        (value, (total, weight, new_state)), grads = jax.value_and_grad(mean_loss, has_aux=True)(params)
        updates, moments = optimizer.update(
            grads, moments, params, **extras(value, grads, lambda p: mean_loss(p)[0])
        )
        logged = {"loss": total / weight}
        logged |= track(SimpleNamespace(params=params, grads=grads, updates=updates)) if track else {}
        return optax.apply_updates(params, updates), new_state, moments, (total, weight), logged

    compiled = jax.jit(step)
    passes = (one_pass(data, batch_size, seed if shuffle else None, index) for index in itertools.count())
    endless = itertools.chain.from_iterable(passes)
    for _ in range(epochs):
        sums = []
        for batch in itertools.islice(endless, steps_per_epoch) if steps_per_epoch else next(passes):
            if changes and number in changes:
                changes[number]()
                compiled = jax.jit(functools.partial(step))  # a new function, so it is traced anew
            params, state, moments, part, logged = compiled(params, state, moments, batch, number)
            for name, value in logged.items() if step_history is not None else ():
                step_history.setdefault(name, []).append(value)
            sums.append(part)
            number += 1
        history["loss"].append(np.divide(*np.sum(sums, axis=0)))
        if validation is not None:
            history.setdefault("val_loss", []).append(
                evaluate(jn.Model(net, params, state), validation, loss, batch_size)
            )
    return jn.Model(net, params, state), history, moments
