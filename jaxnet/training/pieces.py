"""When a batch is worth splitting."""

import jax

from jaxnet.core import walk
from jaxnet.core.layer import Config, Layer, Params, State, is_builtin
from jaxnet.runtime.cost import Cost
from jaxnet.runtime.device import on_cpu
from jaxnet.runtime.tuning import has_products

# In the forward pass of a piece, which has overheads: it starts threads, and reads and sums all weights.
_LEAST_FLOPS = 1.2e8
_LEAST_FLOPS_PER_WEIGHT = 300


def _is_own(part: Config) -> bool:
    """Whether a layer is built in, and so is every part of it, such as a recurrent cell."""
    return is_builtin(part) and all(_is_own(p) for p in vars(part).values() if isinstance(p, Config))


def pieces(net: Layer, params: Params, state: State, cost: Cost, batch_size: int) -> int:
    """How many pieces a step splits its batch into, for speed alone, summing their gradients.

    Convolutions make large intermediate values, and run faster on a CPU when those stay in its cache. The
    rule is fixed, because a choice made by timing would let one seed give different results.
    """
    layers = [layer for _, layer in walk.layers(net)]
    # Batch statistics mix rows, and so may a user's own layer.
    independent = not state and all(_is_own(layer) and layer.has_backward for layer in layers)
    if not (on_cpu() and independent and has_products(net, "tall")):
        return 1
    weights = sum(array.size for array in jax.tree.leaves(params))
    most = batch_size * cost.flops / max(_LEAST_FLOPS, _LEAST_FLOPS_PER_WEIGHT * weights)
    return max(
        (count for count in range(1, int(min(most, batch_size)) + 1) if batch_size % count == 0), default=1
    )
