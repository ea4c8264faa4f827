"""Trading time for memory."""

from dataclasses import dataclass

import jax

from jaxnet.core.context import AuxLoss
from jaxnet.core.layer import Context, Params, Pass, Replay, State, Wrapper, pull_back
from jaxnet.core.paths import Tree
from jaxnet.core.reuse import as_layer


@dataclass(frozen=True)
class Remat(Wrapper):
    """Saves memory in training by running a block a second time in the backward pass.

    Normally every value inside a block is kept until its gradient is taken. `Remat` keeps only the block's
    input. Outputs, gradients, shapes and parameter paths are those of the block itself.

    Args:
        layer: the block, which is any layer or a trained `Model`.

    Examples:
        >>> net = jn.Sequential(block=jn.Remat(jn.blocks.mlp([64, 4])), head=jn.Dense(1))
        >>> params, _ = net.init(jax.random.key(0), np.ones((1, 4)))
        >>> params["block"]["dense_0"]["w"].shape
        (4, 64)
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "layer", as_layer(self.layer, "Remat"))

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        def block(params: Params, state: State, x: Tree, ctx: Context) -> tuple[Pass, list[AuxLoss]]:
            return self.layer.run(params, state, x, ctx)._replace(cache=None), ctx.aux_losses

        done, aux_losses = jax.checkpoint(block)(params, state, x, ctx)
        ctx.aux_losses.extend(aux_losses)
        return done._replace(cache=Replay(state, x, ctx))

    def backward(self, params: Params, cache: Replay, dy: Tree) -> tuple[Params, Tree]:
        # Without the barrier XLA would see that this repeats the forward pass, and keep its values after all.
        params, cache, dy = jax.lax.optimization_barrier((params, cache, dy))
        return pull_back(self.layer, params, self.layer.run(params, *cache).cache, dy)
