"""Neural networks as pure functions on JAX.

A network is a description that holds no arrays. `init` makes its weights, as plain dicts, and `apply` is a
pure function of them. `fit` trains a network and gives a `Model`, which is the network with its weights.

Examples:
    Three inputs, four hidden units and two outputs:

    >>> net = jn.Sequential(jn.Dense(4), jn.ReLU(), jn.Dense(2))
    >>> x = np.ones((5, 3), np.float32)
    >>> params, state = net.init(jax.random.key(0), x)
    >>> jax.tree.map(np.shape, params)
    {'dense_0': {'b': (4,), 'w': (3, 4)}, 'dense_1': {'b': (2,), 'w': (4, 2)}}
    >>> outputs, state = net.apply(params, state, x)
    >>> outputs.shape
    (5, 2)

    A network without a hidden layer learns the line y = 2x + 1:

    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> loss = jn.losses.mean_squared_error
    >>> run = jn.fit(jn.Dense(1), x, 2 * x + 1, loss=loss, optimizer=optax.sgd(0.3), epochs=100)
    >>> round(run.model(np.array([[10.0]])).item(), 2)
    21.0
"""

import lazy_loader

__version__ = "0.3.0.dev0"

# The public names are listed in __init__.pyi. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
