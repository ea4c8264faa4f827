"""How a program runs fastest on a CPU. The rules read shapes alone, never a clock, so that results repeat."""

from jaxnet.core import walk
from jaxnet.core.layer import Layer
from jaxnet.runtime.cost import Cost
from jaxnet.runtime.device import Tuning, on_cpu

_BRIEF_FLOPS = 2e7  # up to here, waking threads takes about as long as the work
_TALL_ROWS, _TALL_FLOPS = 512, 3e7  # below these, Eigen's threads cost more than its kernels gain
# In the forward pass of a piece, which has overheads: it starts threads, and reads and sums all weights.
_PIECE_FLOPS, _PIECE_FLOPS_PER_WEIGHT = 1.2e8, 300


def has_products(net: Layer, shape: str) -> bool:
    return any(layer.products == shape for _, layer in walk.layers(net))


def forward_tuning(net: Layer, cost: Cost, rows: int) -> Tuning:
    flops = rows * cost.flops
    if on_cpu() and flops <= _BRIEF_FLOPS:
        return "one thread"
    tall = flops >= _TALL_FLOPS and (rows >= _TALL_ROWS or has_products(net, "tall"))
    return "tall products" if tall else None


def step_tuning(net: Layer, bfloat16: bool) -> Tuning:
    """Eigen trains convolutions faster in float32. For dense layers alone it loses as often as it wins."""
    tall = has_products(net, "tall") and not has_products(net, "short")
    return "tall products" if tall and not bfloat16 else None


def pieces(net: Layer, cost: Cost, weights: int, rows: int) -> int:
    """How many pieces to split a batch into for speed, if its rows do not affect each other.

    Convolutions make large intermediate values, and run faster when those stay in the cache.
    """
    if not (on_cpu() and has_products(net, "tall")):
        return 1
    most = rows * cost.flops / max(_PIECE_FLOPS, _PIECE_FLOPS_PER_WEIGHT * weights)
    return max((count for count in range(1, int(min(most, rows)) + 1) if rows % count == 0), default=1)
