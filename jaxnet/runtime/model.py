"""A network together with its arrays."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxnet.core import markup
from jaxnet.core.errors import require_count
from jaxnet.core.layer import Layer, Params, State, Symbolic
from jaxnet.core.reuse import as_layer
from jaxnet.runtime.device import tracing
from jaxnet.runtime.frames import Columns
from jaxnet.runtime.inputs import checked_inputs
from jaxnet.runtime.prediction import forward_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A network together with its weights. Call it to predict.

    A network holds no arrays, so `fit`, `load` and `pretrained` return this bundle. It cannot be changed,
    and it is a pytree, so it passes through `jax.jit` and `jax.grad`.

    Args:
        net: the network.
        params: its trained arrays, as nested dicts by node name.
        state: its other arrays, such as the running statistics of batch normalisation.
        columns: the columns of any data frames that it was trained on. Later frames are read by these names.

    Examples:
        >>> model = jn.Model(jn.Dense(1), {"w": jnp.array([[2.0], [3.0]]), "b": jnp.array([1.0])}, {})
        >>> model([[1.0, 0.0], [1.0, 1.0]]).tolist()
        [[3.0], [6.0]]

        An untrained model comes from the network's `init`:

        >>> net, x = jn.blocks.mlp([8, 3]), np.ones((5, 4))
        >>> jn.Model(net, *net.init(jax.random.key(0), x))(x).shape
        (5, 3)
    """

    net: Layer = field(metadata={"static": True})
    params: Params
    state: State
    columns: Columns = field(default=(), metadata={"static": True})

    def __call__(
        self,
        x: Any,
        *,
        mask: Any = None,
        key: PRNGKeyArray | None = None,
        batch_size: int | None = None,
        name: str | None = None,
    ) -> Any:
        """The network's outputs in evaluation mode: what `apply` gives, but checked and compiled.

        Args:
            x: inputs with a first axis of rows: an array, a data frame, or a dict or tuple of them.
            mask: `(rows, positions)`, true at real positions of `x` and false at padding.
            key: for layers that draw random numbers in evaluation.
            batch_size: how many rows go through at a time. By default, as many as need little memory.
            name: inside a `jn.graph` function, the name of its node, which keeps the model's weights.

        Returns:
            JAX arrays for JAX inputs, and otherwise NumPy arrays.
        """
        if any(isinstance(leaf, Symbolic) for leaf in jax.tree.leaves(x, lambda p: isinstance(p, list))):
            if any(option is not None for option in (mask, key, batch_size)):
                raise TypeError(
                    "inside jn.graph a model takes only name=; the rest comes from the whole network"
                )
            return as_layer(self, "Model")(x, name=name)
        if tracing():
            return self.net.apply(self.params, self.state, x, key=key, mask=mask)[0]
        if batch_size is not None:
            require_count("Model", batch_size=batch_size)
        first = next(iter(jax.tree.leaves(x)), None) if isinstance(x, dict | tuple) else x
        from_jax = isinstance(first, jax.Array)
        # On the CPU a NumPy view costs nothing, and JAX would compile a program for every slice.
        stays = from_jax and (first.committed or {d.platform for d in first.devices()} != {"cpu"})  # pyright: ignore
        x, mask = checked_inputs(self.net, x, mask, columns=self.columns, keep_on_device=stays)
        outputs = forward_of(self)(self.params, self.state, x, mask, key, batch_size, stays)
        return jax.device_put(outputs) if from_jax and not stays else outputs

    def _repr_html_(self) -> str:
        return markup.network(self.net, self.params, "<b>Model</b>")

    def __repr__(self) -> str:
        return f"Model of {sum(np.size(p) for p in jax.tree.leaves(self.params)):,} parameters: {self.net!r}"
