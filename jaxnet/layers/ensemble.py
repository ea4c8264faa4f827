"""Several trained networks that answer as one."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet.core.config import static_key
from jaxnet.core.layer import Context, Layer, Params, Pass, Replay, State
from jaxnet.core.paths import Tree, name_of
from jaxnet.runtime.model import Model

Link = Literal["softmax", "sigmoid", "gaussian", "identity"]
"""What turns an output into the quantity that is averaged."""

Stack = Float[Array, "members ..."]


@dataclass(frozen=True)
class Committee(Layer):
    """The average of its members. For each of `nets` the parameters hold all its members, stacked.

    Attributes:
        links: pairs of an output's name (empty for a single output) and its link.
        spread: whether to give the mean and standard deviation of the linked outputs instead.
    """

    nets: tuple[Layer, ...]
    links: tuple[tuple[str, Link], ...]
    spread: bool = False

    def init(self, key: PRNGKeyArray, x: Tree) -> tuple[Params, State]:
        raise TypeError("an ensemble is made of trained members: take it from jn.fit_many(...).ensemble")

    def forward(self, params: Params, state: State, x: Tree, ctx: Context) -> tuple[Tree, State, Replay]:
        return Committee.run(self, params, state, x, ctx)[:3]

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        def stacked(index: int, net: Layer) -> tuple[Tree, Tree]:
            def member(arrays: tuple[Params, State]) -> tuple[Tree, Tree]:
                inner = ctx.at(str(index), ctx.mask, train=False).anew(scoring=None, taps=())
                done = net.run(*arrays, x, inner)
                return done.y, done.mask

            return jax.lax.map(member, (params[str(index)], state[str(index)]))

        outputs, masks = zip(*(stacked(index, net) for index, net in enumerate(self.nets)), strict=True)
        combine, links = _moments if self.spread else _average, dict(self.links)
        y = jax.tree.map_with_path(
            lambda keys, *parts: combine(jnp.concatenate(parts), links.get(name_of(keys), "identity")),
            *outputs,
        )
        return Pass(y, state, Replay(state, x, ctx), jax.tree.map(lambda mask: mask[0], masks[0]))


def _average(outputs: Stack, link: Link) -> Array:
    """One output of the members' own kind: for classes, the logits of the mean probabilities."""
    if link == "softmax":
        return jax.nn.logsumexp(jax.nn.log_softmax(outputs), axis=0) - math.log(len(outputs))
    if link == "sigmoid":
        yes, no = (jax.nn.logsumexp(jax.nn.log_sigmoid(sign * outputs), axis=0) for sign in (1, -1))
        return yes - no
    if link == "gaussian":
        mean, log_variance = jnp.split(outputs, 2, axis=-1)
        return jnp.concatenate([mean.mean(0), jnp.log(jnp.exp(log_variance).mean(0) + mean.var(0))], axis=-1)
    return outputs.mean(axis=0)


def _moments(outputs: Stack, link: Link) -> Float[Array, "... 2"]:
    if link == "gaussian":
        outputs = jnp.split(outputs, 2, axis=-1)[0]
    elif link != "identity":
        outputs = jax.nn.softmax(outputs) if link == "softmax" else jax.nn.sigmoid(outputs)
    return jnp.stack([outputs.mean(axis=0), outputs.std(axis=0)], axis=-1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Ensemble(Model):
    r"""A `Model` that averages several trained models. `jn.fit_many(...).ensemble` gives one.

    $$\bar p = \frac{1}{M} \sum_m p_m$$

    For regression, $p_m$ is the output of member $m$. For classes it is that member's probabilities, and the
    ensemble returns the logits of their mean. So inputs and outputs are those of a single member, and an
    ensemble is called, evaluated and saved like one.

    Examples:
        >>> members = [jn.Model(jn.Bias(), {"b": jnp.array([b])}, {}) for b in (1.0, 3.0)]
        >>> ensemble = jn.Ensemble.of(members, links=())
        >>> print(ensemble(np.array([[10.0]])))
        [[12.]]
        >>> mean, std = ensemble.predict(np.array([[10.0]]))
        >>> print(mean, std)
        [[12.]] [[1.]]
    """

    net: Committee = field(metadata={"static": True})

    @staticmethod
    def of(models: Sequence[Model], links: tuple[tuple[str, Link], ...]) -> Ensemble:
        """The ensemble of these models, which may have different networks.

        Args:
            models: the members. Their outputs must have one shape.
            links: pairs of an output's name (`""` for a single output) and how to average it: `"softmax"` or
                `"sigmoid"` for logits, `"gaussian"` for the outputs of `gaussian_nll`, or `"identity"`,
                the default, for plain numbers.
        """
        groups: dict[Any, list[Model]] = {}
        for model in models:
            groups.setdefault(static_key(model.net) or id(model.net), []).append(model)
        params, state = {}, {}
        for index, members in enumerate(groups.values()):
            arrays = jax.tree.map(lambda *leaves: np.stack(leaves), *((m.params, m.state) for m in members))
            params[str(index)], state[str(index)] = jax.device_put(arrays)
        nets = tuple(members[0].net for members in groups.values())
        return Ensemble(Committee(nets, links), params, state, models[0].columns)

    def predict(self, x: Any, *, mask: Any = None) -> tuple[Tree, Tree]:
        """The mean of the members' answers, and how much they disagree.

        Args:
            x: the inputs, as for `model(x)`.
            mask: true at real positions, if `x` is padded.

        Returns:
            The mean and the standard deviation over the members. For classes, both are of probabilities.
        """
        both = dataclasses.replace(self, net=dataclasses.replace(self.net, spread=True))(x, mask=mask)
        return jax.tree.map(lambda y: y[..., 0], both), jax.tree.map(lambda y: y[..., 1], both)
