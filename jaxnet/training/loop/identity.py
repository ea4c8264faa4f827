"""What makes two training runs the same, in a form that outlives the process.

Code is compared by the fingerprints that also decide on reusing a compiled program. Those change with the
libraries' versions, so across an upgrade functions are compared by name, and optimisers by their updates.
"""

import dataclasses
import logging
import re
import sys
import zlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxnet.core import paths, traces, walk
from jaxnet.core.arrays import float_type
from jaxnet.core.config import static_key
from jaxnet.core.layer import Layer, Params, unwrap
from jaxnet.core.paths import Tree
from jaxnet.runtime import checksums
from jaxnet.runtime.device import on_cpu
from jaxnet.runtime.inputs import checksum, labelled
from jaxnet.training.data.dataset import Dataset
from jaxnet.training.data.examples import Examples
from jaxnet.training.options import LoopOptions, StepOptions
from jaxnet.training.prepare import Member, given_weights
from jaxnet.training.step import optimizers
from jaxnet.training.step.recipe import Recipe
from jaxnet.training.step.step import GradientStep, optimizer_call
from jaxnet.training.trainer import Trainer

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
_LATER_OPTIONS = "trainable", "average", "monitor"  # recorded only if given, as older checkpoints lack them
_PROBE_STEPS = np.unique(np.geomspace(1, 1e7, 48).astype(np.int32)) - 1


class Identity:
    """A run's description, by the names that an error shows. Checkpoints store it, so the names must stay.

    Each entry is text, but for the optimiser's, which is an array to compare approximately.
    """

    def __init__(self, trainer: Trainer, members: list[Member], step: StepOptions, loop: LoopOptions) -> None:
        data, first = trainer.data, members[0]
        self._found: dict[str, Any] = (
            {"the choice of seed and settings": _text([member.settings for member in members])}
            | _of_network(first.net(trainer.shapes))
            | _of_data(data)
            | _of_options(trainer, first, vars(data.options) | vars(step) | vars(loop))
        )
        # The first release did not record these.
        split = checksums.of_arrays([(m.rows, m.held_rows) for m in members])
        classes = {name: sorted(table.items()) for name, table in data.examiner.class_weight.items()}
        self._more = {
            "the split into training and validation rows": hex(split),
            "class_weight": _text(classes),
            "the run to go on from": _text([member.earlier.steps for member in members]),
        }
        if data.source.is_list:
            self._more["the checksum of the list of batches"] = hex(checksums.of_contents(data.source))
        # Fingerprints, which compare only under the same versions of the libraries.
        made = [static_key(_design(trainer.code.at(member.varied)), rough=True) for member in members]
        self._code = {"what the settings make": traces.fingerprint(repr(made))}
        if isinstance(trainer.step, GradientStep):
            optimizer = trainer.step.optimizer
            if isinstance(optimizer, Recipe):
                optimizer = optimizer.build(trainer.epochs * data.steps_per_epoch(first.rows))
            self._found["the optimizer"] = _behaviour(optimizer, trainer.shapes.params)
            self._code["the optimizer"] = optimizer_call(optimizer, trainer.shapes.params).fingerprint()
        self._code |= _of_overall_metrics(data)

    def saved(self, trainer: Trainer) -> dict[str, Any]:
        return self._found | {
            "more": self._more,
            "code": trainer.fingerprints | self._code,
            "tracer": _tracer(),
            "traced": [leaf.shape for leaf in jax.tree.leaves(trainer.batch)],
        }

    def differences(self, saved: dict[str, Any], trainer: Trainer) -> list[str]:
        """A clause for each way in which this run differs from a saved one."""
        more, code, tracer, traced = (saved.pop(name, {}) for name in ("more", "code", "tracer", "traced"))
        now, saved = self._found | (self._more if more else {}), saved | more
        clauses = (
            _difference(name, saved.get(name, "absent"), now.get(name, "absent")) for name in now | saved
        )
        if found := [clause for clause in clauses if clause]:
            return found
        if tracer != _tracer():
            if trainer.calls:
                logging.getLogger("jaxnet").warning(
                    "The checkpoint is from other library versions, so your functions were compared by name."
                )
            return []
        # A source that shuffles may begin with another shape each time, so the saved shapes are traced.
        leaves, structure = jax.tree.flatten(trainer.batch)
        batch = structure.unflatten(leaf.update(shape=s) for leaf, s in zip(leaves, traced, strict=True))
        now = {call.name: call.fingerprint() for call in trainer.step.calls(trainer.shapes, batch)}
        now |= self._code
        return [
            f"{name} computes something else now (if a callback had changed it, first set it as it was)"
            for name in now | code
            if now.get(name) != code.get(name)
        ]

    def number(self, trainer: Trainer) -> int:
        """A checksum of all this, which processes can compare."""
        return checksums.of_repr(self.saved(trainer))


def _difference(name: str, old: Any, new: Any) -> str | None:
    if isinstance(old, str) and isinstance(new, str):
        return None if old == new else f"{name} was {old:.200} and is now {new:.200}"
    if np.shape(old) == np.shape(new) and np.allclose(old, new, rtol=1e-3, atol=0, equal_nan=True):
        return None
    return (
        f"{name} makes other updates (a schedule that spans `epochs`, as the default does, changes with it)"
    )


def _of_network(net: Layer) -> dict[str, str]:
    found = {}
    for path, node in walk.nodes(net):
        sharing = f" sharing {node.shares}" if node.shares else ""
        found[f"the network's node '{path}'"] = f"{_wiring(unwrap(node.layer))} on {node.inputs}{sharing}"
    return found | {"the network": _wiring(unwrap(net))}


def _of_data(data: Dataset) -> dict[str, str]:
    found = {}
    for prefix, examples in ("", data.examples), ("validation ", data.held):
        if not isinstance(examples, Examples):
            continue
        # A source may shuffle, so its first batch tells nothing but the kind of rows.
        streams = data.source.streams and examples is data.examples
        for field, tree in examples.batch._asdict().items():
            tree = {"": tree} if field == "sample_weight" and isinstance(tree, np.ndarray) else tree
            for name, array in labelled(tree, f"the data in {prefix}{field}").items():
                found[name] = f"batches of {array.dtype}" if streams else _digest(array)
    return found


def _of_options(trainer: Trainer, member: Member, options: dict[str, Any]) -> dict[str, str]:
    found = {}
    if jax.tree.leaves(given := given_weights(member.start)):
        found["the model to start from"] = f"one with checksum {checksums.of_arrays(given):08x}"
    found["bootstrap"] = _text(member.resampled)
    found["validation"] = _text(trainer.data.options.fraction or trainer.validates)
    found["penalty"] = _text(trainer.step.objective.penalty)
    shapes = {path: leaf.shape for path, leaf in paths.flatten(trainer.shapes.params).items()}
    found["the shapes of the parameters"] = _text(shapes)
    found |= {name: _text(options[name]) for name in _OPTIONS}
    return found | {name: _text(options[name]) for name in _LATER_OPTIONS if options[name] is not None}


def _of_overall_metrics(data: Dataset) -> dict[str, str]:
    """These run on the host and have no trace, so their bytecode and closure stand for them."""
    found = {}
    for metric in (metric for term in data.objective.terms for metric in term.overall):
        if code := getattr(metric.function, "__code__", None):
            cells = [cell.cell_contents for cell in metric.function.__closure__ or ()]  # pyright: ignore
            described = code.co_code.hex(), code.co_names, static_key((code.co_consts, cells), rough=True)
            found[f"the metric '{metric.name}'"] = traces.fingerprint(repr(described))
    return found


def _design(step: Any) -> Any:
    """What a grid's functions make."""
    if not isinstance(step, GradientStep):
        return None
    return step.objective.net, step.objective.penalty, step.optimizer


@cache
def _source() -> int:
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def _tracer() -> str:
    """All that a fingerprint depends on, beside the user's code."""
    versions = sys.version_info[:2], jax.__version__, optax.__version__, _source()
    return str((*versions, on_cpu(), jax.default_matmul_precision.value))


def _wiring(layer: Any) -> str:
    return f"Graph({layer.inputs} -> {layer.outputs})" if hasattr(layer, "nodes") else _text(layer)


def _text(value: Any) -> str:
    """A description without memory addresses. Defaults are left out, so that new options do not change it."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        given = [(f.name, getattr(value, f.name), f.default) for f in dataclasses.fields(value) if f.compare]
        shown = ", ".join(f"{name}={_text(item)}" for name, item, default in given if np.any(item != default))
        return f"{type(value).__name__}({shown})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    return getattr(value, "__name__", None) or re.sub(r" at 0x\w+", "", str(value))


def _digest(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)} with checksum {checksum(array):08x}"


def _behaviour(optimizer: optax.GradientTransformation, params: Params) -> np.ndarray:
    """The sizes of the updates that the optimiser makes for fixed gradients, early and late in a run."""
    shapes = jax.tree.map(lambda p: jax.ShapeDtypeStruct(tuple(min(n, 4) for n in p.shape), p.dtype), params)

    def pattern(shift: Any) -> Params:
        return jax.tree.map(
            lambda p: jnp.sin(jnp.arange(p.size, dtype=p.dtype) + shift).reshape(p.shape), shapes
        )

    def update(state: Tree, probe: Tree) -> tuple[Tree, jax.Array]:
        count, index = probe
        # Optimisers keep their step counts under this name; gradients range from small to clipped.
        state = jax.tree.map_with_path(
            lambda keys, leaf: jnp.full_like(leaf, count) if paths.name_of(keys[-1:]) == "count" else leaf,
            state,
        )
        grads = jax.tree.map(lambda g: (g * 100.0 ** (index % 4 - 2)).astype(g.dtype), pattern(index))
        weights = jax.tree.map(lambda p: p * 1e4 * (index % 3 == 0), pattern(0))  # so that decay shows
        loss = jnp.ones((), float_type(jax.tree.leaves(grads)[0]))
        updates, state = optimizers.update(
            optimizer, grads, state, weights, loss, lambda p: jax.tree.leaves(p)[0].sum()
        )
        return state, jnp.stack([jnp.abs(u).mean() for u in jax.tree.leaves(updates)])

    probes = _PROBE_STEPS, np.arange(len(_PROBE_STEPS))
    return np.asarray(jax.jit(lambda: jax.lax.scan(update, optimizer.init(pattern(0)), probes)[1])())
