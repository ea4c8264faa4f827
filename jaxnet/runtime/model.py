"""A network together with its arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxnet.core.errors import DataError, require_count
from jaxnet.core.layer import Context, Layer, Params, State
from jaxnet.core.paths import Tree
from jaxnet.runtime.chunks import chunks, most_rows, one_ahead, padded, window
from jaxnet.runtime.cost import Cost, row_cost
from jaxnet.runtime.device import Tuning, compiled, poll, tracing
from jaxnet.runtime.faults import first_fault
from jaxnet.runtime.inputs import checked_inputs, count_rows
from jaxnet.runtime.simplify import simplify
from jaxnet.runtime.tuning import forward_tuning

_FEW_VALUES = 2**17


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A network with its parameters and state. It is a pytree, so it passes through `jit` and `grad`."""

    net: Layer = field(metadata={"static": True})
    params: Params
    state: State

    def __call__(self, x: Any, *, mask: Any = None, batch_size: int | None = None) -> Any:
        """Outputs in evaluation mode, for any number of rows: JAX arrays for JAX inputs, otherwise NumPy's.

        Rows go through in batches that are sized to need little memory, unless `batch_size` is given.
        """
        if tracing():
            return self.net.apply(self.params, self.state, x, mask=mask)[0]
        if batch_size is not None:
            require_count("Model", batch_size=batch_size)
        elif mask is None and (output := self._predict_few(x)) is not None:
            return output
        outputs = self._predict(*checked_inputs(self.net, x, mask), batch_size)
        first = jax.tree.leaves(x)[0] if isinstance(x, dict | tuple) else x
        return jax.device_put(outputs) if isinstance(first, jax.Array) else outputs

    def _predict_few(self, x: Any) -> Tree:
        """For a few rows of floats, which take less time than the general checks. None leaves it to them."""
        if type(x) is not np.ndarray or x.dtype != np.float32 or x.ndim < 2 or not 0 < x.size <= _FEW_VALUES:
            return None
        cost, rows = row_cost(self.net, self.params, self.state, x), len(x)
        if (size := padded(rows, cost)) > most_rows(cost) or not np.isfinite(x).all():
            return None
        parts, structure = jax.tree.flatten(self._start((x[window(0, size, rows)], None), cost))
        parts = [np.asarray(part)[:rows].copy() for part in parts]
        return None if any(np.isnan(part).any() for part in parts) else structure.unflatten(parts)

    def _predict(self, x: Tree, mask: Tree, batch_size: int | None) -> Tree:
        cost, rows, start, outputs = row_cost(self.net, self.params, self.state, x), count_rows(x=x), 0, []
        structure: Any = None
        batches = chunks((x, mask), cost, batch_size)
        started = ((self._start(batch, cost), batch, real) for batch, real in batches)
        for result, batch, real in one_ahead(started):
            parts, structure = jax.tree.flatten(result)
            outputs = outputs or [np.empty((rows, *part.shape[1:]), part.dtype) for part in parts]
            for output, part in zip(outputs, parts, strict=True):
                output[start : start + real] = values = np.asarray(part)[:real]
                if np.isnan(values).any():
                    row = start + np.argwhere(np.isnan(values))[0][0]
                    fault = first_fault(self.net, self.params, self.state, batch[0], Context(mask=batch[1]))
                    raise DataError(f"the output for row {row} is NaN: {fault}")
            start += real
        return structure.unflatten(outputs)

    def _start(self, batch: tuple[Tree, Tree], cost: Cost) -> Tree:
        """Start on inputs and their mask. Only a brief computation is waited for."""
        tuning = forward_tuning(self.net, cost, len(jax.tree.leaves(batch)[0]))
        outputs = _predictor(self.net, tuning)(self.params, self.state, *batch)
        if tuning == "one thread":
            poll(jax.tree.leaves(outputs))
        return outputs

    def __repr__(self) -> str:
        return f"Model of {sum(np.size(p) for p in jax.tree.leaves(self.params)):,} parameters: {self.net!r}"


@lru_cache(maxsize=128)
def _predictor(net: Layer, tuning: Tuning) -> Callable[..., Tree]:
    fast = simplify(net)
    return compiled(lambda params, state, x, mask: fast.apply(params, state, x, mask=mask)[0], tuning)
