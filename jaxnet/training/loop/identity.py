"""What makes two training runs the same, in a form that outlives the process and the JAX version."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core import paths, walk
from jaxnet.core.layer import Params, unwrap
from jaxnet.core.paths import Tree
from jaxnet.runtime.inputs import checksum, labelled
from jaxnet.runtime.model import Model
from jaxnet.training.data.examples import Examples
from jaxnet.training.group import Group
from jaxnet.training.step.step import Step

_OPTIONS = (
    "loss",
    "metrics",
    "batch_size",
    "shuffle",
    "patience",
    "tolerance",
    "freeze",
    "augment",
    "precision",
    "accumulate",
)
_PROBE_STEPS = np.unique(np.geomspace(1, 1e7, 48).astype(np.int32)) - 1


def identify(group: Group) -> dict[str, Any]:
    """Descriptions by name. Each is text, but for the optimiser's: an array to compare approximately."""
    plan, data, first = group.plan, group.plan.data, group.members[0]
    found: dict[str, Any] = {
        "the choice of seed and settings": _text([member.settings for member in group.members])
    }
    for path, node in walk.nodes(first.net):
        layer = unwrap(node.layer)
        found[f"the network's node '{path}'"] = f"{_wiring(layer)} on {node.inputs}" + (
            f" sharing {node.shares}" if node.shares else ""
        )
    found["the network"] = _wiring(unwrap(first.net))
    arrays = {"": data.examples.batch} | (
        {"validation ": data.held.batch} if isinstance(data.held, Examples) else {}
    )
    for prefix, batch in arrays.items():
        for field, tree in batch._asdict().items():
            for name, array in labelled(tree, f"the data in {prefix}{field}").items():
                # A source may shuffle, so its first batch tells nothing but the kind of rows.
                found[name] = f"batches of {array.dtype}" if data.stream and not prefix else _digest(array)
    if isinstance(first.start, Model):
        sums = np.array([checksum(np.asarray(leaf)) for leaf in jax.tree.leaves(first.start)], np.uint32)
        found["the model to start from"] = f"one with checksum {checksum(sums):08x}"
    found["bootstrap"] = _text(first.resampled)
    found["validation"] = _text(plan.options.fraction or plan.validates)
    found["penalty"] = _text(plan.step.objective.penalty)
    found["the shapes of the parameters"] = _text(
        {path: leaf.shape for path, leaf in paths.flatten(data.model.params).items()}
    )
    found |= {name: _text(getattr(plan.options, name)) for name in _OPTIONS}
    return found | {"the optimizer": _behaviour(plan.step, data.model.params)}


def differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    found = []
    for name in now | saved:
        old, new = saved.get(name, "absent"), now.get(name, "absent")
        if isinstance(old, np.ndarray):
            if old.shape != new.shape or not np.allclose(old, new, rtol=1e-3, atol=0, equal_nan=True):
                found.append(
                    f"{name} makes other updates (a schedule that spans `epochs`, as the default does, "
                    "changes with it)"
                )
        elif old != new:
            found.append(f"{name} was {old:.200} and is now {new:.200}")
    return found


def _wiring(layer: Any) -> str:
    return f"Graph({layer.inputs} -> {layer.outputs})" if hasattr(layer, "nodes") else _text(layer)


def _text(value: Any) -> str:
    """A description without memory addresses. Defaults are left out, so that new options do not change it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        given = [(f.name, getattr(value, f.name), f.default) for f in dataclasses.fields(value)]
        shown = ", ".join(f"{name}={_text(item)}" for name, item, default in given if item != default)
        return f"{type(value).__name__}({shown})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))


def _digest(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)} with checksum {checksum(array):08x}"


def _behaviour(step: Step, params: Params) -> np.ndarray:
    """The sizes of the updates that the optimiser makes for fixed gradients, early and late in a run."""

    def probe(shapes: Tree) -> jax.Array:
        def pattern(shift: Any) -> Params:
            return jax.tree.map(
                lambda p: jnp.sin(jnp.arange(p.size, dtype=p.dtype) + shift).reshape(p.shape), shapes
            )

        def update(optimizer: Tree, probe: Tree) -> tuple[Tree, jax.Array]:
            count, index = probe
            # Optimisers keep their step counts under this name; gradients range from small to clipped.
            optimizer = jax.tree.map_with_path(
                lambda keys, leaf: (
                    jnp.full_like(leaf, count) if paths.name_of(keys[-1:]) == "count" else leaf
                ),
                optimizer,
            )
            grads = jax.tree.map(lambda g: g * 100.0 ** (index % 4 - 2), pattern(index))
            weights = jax.tree.map(lambda p: p * 1e4 * (index % 3 == 0), pattern(0))  # so that decay shows
            updates, optimizer = step.updates(
                weights, optimizer, grads, jnp.ones(()), lambda p: jax.tree.leaves(p)[0].sum()
            )
            return optimizer, jnp.stack([jnp.abs(u).mean() for u in jax.tree.leaves(updates)])

        return jax.lax.scan(
            update, step.optimizer.init(pattern(0)), (_PROBE_STEPS, np.arange(len(_PROBE_STEPS)))
        )[1]

    small = jax.tree.map(lambda p: jax.ShapeDtypeStruct(tuple(min(n, 4) for n in p.shape), p.dtype), params)
    return np.asarray(jax.jit(lambda: probe(small))())
