"""Comparing the hand-written backward pass with `jax.grad` and with finite differences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet.core import paths, walk
from jaxnet.core.arrays import as_jax, floats, is_float
from jaxnet.core.layer import Context, Layer, Params, Pass, State, Wrapper, as_mask
from jaxnet.core.paths import Tree
from jaxnet.gradients.widening import in_float64
from jaxnet.layers.stopping import StopGradient
from jaxnet.runtime.model import Model
from jaxnet.runtime.user_code import has_own_backward, node_inputs

_AUTODIFF_TOLERANCE = 1e-10
_NUMERIC_TOLERANCE = 1e-5
_STEPS = (1e-5, 1e-7, 1e-3, 1e-9)  # a long step may cross a kink, a short one drowns in rounding
_DIRECTIONS = 2


class Row(NamedTuple):
    """One array's gradient: the norm of the manual one, and its relative distance from the other two."""

    shape: tuple[int, ...]
    norm: float
    autodiff: float
    numeric: float

    @property
    def ok(self) -> bool:
        return self.autodiff <= _AUTODIFF_TOLERANCE and self.numeric <= _NUMERIC_TOLERANCE


@dataclass(frozen=True, repr=False)
class GradientReport:
    """The outcome of `check_gradients`. It prints as a table.

    Attributes:
        rows: by the path of each parameter, and `(input)` for each floating-point input. A node of
            your own whose input gets a wrong gradient has a row `node/(input)` too.
        derived: nodes with no hand-written backward, which only finite differences check independently.
    """

    rows: dict[str, Row]
    derived: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether all gradients agree."""
        return all(row.ok for row in self.rows.values())

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        width = max(map(len, [*self.rows, "gradient of"]))
        lines = [
            f"{'gradient of':{width}}  {'shape':16} {'norm':>9} {'vs jax.grad':>12} {'vs differences':>15}"
        ]
        for path, row in self.rows.items():
            numbers = f"{row.norm:9.2e} {row.autodiff:12.1e} {row.numeric:15.1e}"
            lines.append(f"{path:{width}}  {row.shape!s:16} {numbers}  {'ok' if row.ok else 'WRONG'}")
        if self.derived:
            lines.append(f"No hand-written backward, so jax.vjp stood in: {', '.join(self.derived)}")
        wrong = "Gradients differ. Look first at the last node marked WRONG: earlier ones inherit its error."
        return "\n".join([*lines, "All gradients agree." if self.ok else wrong])


@dataclass(frozen=True)
class _Held(Wrapper):
    y: Tree

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        return self.layer.run(params, state, x, ctx)._replace(y=self.y)


def check_gradients(
    net: Layer | Model, x: Tree, *, mask: Tree = None, train: bool = True, seed: int = 0
) -> GradientReport:
    r"""Check a network's hand-written backward pass against `jax.grad` and against finite differences.

    It draws a random gradient $g$ for the output $y$, and differentiates $f = g \cdot y$ by each parameter
    and input $\theta$. The result must agree with `jax.grad` to a relative $10^{-10}$. Along random
    directions $d$ in each array, it must also give, to $10^{-5}$, the slope

    $$\frac{f(\theta + h d) - f(\theta - h d)}{2h}$$

    Parameters and inputs are first moved a little, off the zeros, ties and kinks that hide or mimic faults.
    It runs on the CPU, and in float64 even where a layer asks for a narrower type.

    Args:
        net: a layer or network, which gets new weights, or a `Model`.
        x: an input. A few rows are enough.
        mask: `(rows, positions)`, true at real positions of `x` and false at padding.
        train: check the training pass, or else the evaluation pass.
        seed: decides the weights and all other draws.

    Returns:
        A report, which prints as a table and is true if all gradients agree.

    Examples:
        >>> report = jn.check_gradients(jn.Dense(2), np.ones((3, 4)))
        >>> report.ok, list(report.rows)
        (True, ['(input)', 'b', 'w'])

        The slope of $x^2$ is $2x$, so this layer's backward is wrong:

        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Square(jn.Layer):
        ...     def forward(self, params, state, x, ctx):
        ...         return x**2, state, x
        ...
        ...     def backward(self, params, x, dy):
        ...         return {}, x * dy
        >>> jn.check_gradients(Square(), np.ones((3, 4))).ok
        False
    """
    rng = np.random.default_rng(seed)
    x, mask, net = jax.tree.map(_on_host, (x, mask, net))
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        x, key = as_jax(x), jax.random.key(seed)
        model = net if isinstance(net, Model) else Model(net, *net.init(key, x))
        net, ctx = model.net, Context(train, key, as_mask(mask, x))
        state = jax.tree.map(lambda a: np.asarray(a, float) if is_float(a) else a, model.state)
        point = jax.tree.map(lambda a: _nudged(np.asarray(a, float), rng), (model.params, floats(x)))

        def run(point: Tree, net: Layer = net) -> Any:
            inputs = jax.tree.map(lambda fixed, free: fixed if free is None else free, x, point[1])
            return net.run(point[0], state, inputs, ctx)

        dy = jax.tree.map(
            lambda y: rng.normal(size=y.shape).astype(y.dtype),
            floats(jax.eval_shape(lambda p: run(p).y, point)),
        )

        def value(point: Tree, net: Layer = net) -> jax.Array:
            return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, floats(run(point, net).y), dy)), jnp.zeros(()))

        def moved(elsewhere: Tree) -> jax.Array:
            """The value elsewhere, with the output of each `StopGradient` frozen at `point`."""
            if not any(isinstance(layer, StopGradient) for _, layer in walk.layers(net)):
                return value(elsewhere)
            plain = walk.without_wrappers(net)
            done = run(as_jax(point), plain)
            held = {"": done.y, **dict(walk.activations(plain, done.cache))}
            return value(
                elsewhere,
                walk.rewrite(
                    plain, lambda p, old: _Held(old, held[p]) if isinstance(old, StopGradient) else old
                ),
            )

        def both(point: Tree) -> Tree:
            return net.backward(point[0], run(point).cache, dy), jax.grad(value)(point)

        manual, automatic = map(paths.flatten, jax.device_get(jax.jit(in_float64(both))(point)))
        rows = _compare(jax.jit(in_float64(moved)), point, manual, automatic, rng)
        agree = all(row.ok for row in rows.values())
        blamed = {} if agree else _wrong_input_gradients(model, x, ctx, seed)
    order = {path: index for index, (path, _) in enumerate(walk.layers(net))}
    names = {path: path[2:] if path[0] == "0" else f"(input){path[1:]}" for path in rows}
    named = {names[path]: row for path, row in rows.items()} | blamed
    ranked = sorted(named, key=lambda path: _rank(path, order))
    derived = tuple(
        path or type(layer).__name__ for path, layer in walk.layers(net) if not layer.has_backward
    )
    return GradientReport({path: named[path] for path in ranked}, derived)


def _wrong_input_gradients(model: Model, x: Tree, ctx: Context, seed: int) -> dict[str, Row]:
    """A wrong gradient for a node's input shows only in earlier nodes, so users' nodes are checked alone."""
    nodes = {path: layer for path, layer in walk.layers(model.net) if path and has_own_backward(layer)}
    found = {}
    given = node_inputs(model.net, [*nodes], model.params, model.state, x, ctx.anew()) if nodes else {}
    for path, (inputs, mask) in given.items():
        arrays = (paths.get(tree, walk.owner(model.net, path)) for tree in (model.params, model.state))
        alone = check_gradients(Model(nodes[path], *arrays), inputs, mask=mask, train=ctx.train, seed=seed)
        found |= {
            f"{path}/{name}": row for name, row in alone.rows.items() if "(input)" in name and not row.ok
        }
    return found


def _on_host(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf


def _rank(path: str, order: dict[str, int]) -> int:
    """The place of the node that holds a parameter, however deep in that node's own dict. Inputs lead."""
    if path.startswith("(input)"):
        return -1
    node = path.rpartition("/")[0]
    return order.get(node, -1) if node in order or not node else _rank(node, order)


def _nudged(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return array + 0.05 * (array.std() or 1) * rng.normal(size=array.shape)


def _compare(
    value: Callable[[Tree], Any], point: Tree, manual: dict[str, Any], automatic: dict[str, Any], rng: Any
) -> dict[str, Row]:
    arrays = paths.flatten(point)
    # Gradients that are exactly zero (a bias before batch norm) are judged by the size of the others.
    floor = 1e-4 * max((np.linalg.norm(g) for g in automatic.values()), default=0) or 1
    resident = jax.device_put(arrays)

    def slope(path: str, direction: np.ndarray, step: float) -> float:
        up, down = (
            value(paths.fill(point, resident | {path: arrays[path] + s * direction})) for s in (step, -step)
        )
        return (float(up) - float(down)) / (2 * step)

    def numeric_error(path: str, gradient: np.ndarray) -> float:
        direction = rng.normal(size=gradient.shape)
        errors = []
        for step in _STEPS:
            errors.append(
                abs(slope(path, direction, step / direction.size**0.5) - np.vdot(gradient, direction))
            )
            if errors[-1] <= _NUMERIC_TOLERANCE * max(np.linalg.norm(gradient), floor):
                break
        return float(np.min(errors))

    rows = {}
    for path, expected in automatic.items():
        gradient = np.asarray(manual.get(path, np.nan))
        if gradient.shape != expected.shape:
            rows[path] = Row(gradient.shape, np.nan, np.inf, np.inf)
            continue
        scale = max(np.linalg.norm(expected), floor)
        numeric = np.max([numeric_error(path, gradient) for _ in range(_DIRECTIONS)])
        errors = np.linalg.norm(gradient - expected) / scale, numeric / scale
        rows[path] = Row(gradient.shape, float(np.linalg.norm(gradient)), *map(float, errors))
    return rows
