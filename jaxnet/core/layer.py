"""The layer protocol."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxnet.core import markup, padding, singularities
from jaxnet.core.arrays import as_jax, describe, floats
from jaxnet.core.config import Config, is_library_code
from jaxnet.core.context import Context, fold_name
from jaxnet.core.errors import ShapeError
from jaxnet.core.operations import Reach
from jaxnet.core.paths import Tree
from jaxnet.core.taps import Reordered

__all__ = ["Config", "Context", "fold_name"]  # layers import these from here, with the rest of the protocol

Params = dict[str, Any]
State = dict[str, Any]
Weights = tuple[Params, State]
Initializer = Callable[[PRNGKeyArray, tuple[int, ...], Any], Float[Array, "..."]]


class Pass(NamedTuple):
    """A forward pass: what `forward` returns, and the padding mask of its output."""

    y: Tree
    state: State
    cache: Tree
    mask: Tree


class Replay(NamedTuple):
    """A cache that holds just what is needed to run the forward pass again."""

    state: State
    x: Tree
    ctx: Context


class _AuxReplay(Replay):
    """The cache of a layer that added an auxiliary loss, of which its own `backward` knows nothing."""


def pull_back(layer: Layer, params: Params, cache: Tree, dy: Tree) -> tuple[Params, Tree]:
    """`backward` as containers call it."""
    if isinstance(cache, _AuxReplay):
        return Layer.backward(layer, params, cache, dy)
    return layer.backward(params, cache, dy)


class Symbolic:
    """Stands for an array while `jn.graph` runs a function."""

    def record(self, layer: Layer, x: Any, name: str | None = None, shares: str | None = None) -> Any:
        """Add a node that runs `layer` on `x` to this value's graph, and stand for its output."""
        raise NotImplementedError


class Layer(Config):
    r"""The base of every layer and network: a differentiable function of parameters and an input.

    $$(y, \mathrm{state}') = f(\mathrm{params}, \mathrm{state}, x)$$

    A layer holds settings only. Its arrays live in two dicts that you pass in: `params`, which training
    changes by gradients, and `state`, which the layer updates itself, as `BatchNorm` does its averages.
    `init` makes both, and `apply` runs the layer. Inputs are batches, with rows first and channels last.

    To write your own, make a frozen dataclass with a `forward`. Add `init` if it has arrays, and `backward`
    if you want to write the gradient by hand. For a plain function, `jn.Function` is shorter.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Gain(jn.Layer):
        ...     start: float
        ...
        ...     def init(self, key, x):
        ...         return {"gain": jnp.array(self.start)}, {}
        ...
        ...     def forward(self, params, state, x, ctx):
        ...         return params["gain"] * x, state, None
        >>> layer, x = Gain(2.0), np.array([[1.0, 3.0]])
        >>> params, state = layer.init(jax.random.key(0), x)
        >>> print(layer.apply(params, state, x)[0])
        [[2. 6.]]
    """

    _follows: ClassVar = {"backward": ("forward",), "run": ("forward",)}

    folds_as: ClassVar[Literal["product", "scale", "rectifier"] | None] = None
    """Its part, if it is a built-in layer, in the chains that `runtime/folding.py` joins for evaluation."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "apply" in vars(cls):
            raise TypeError(
                f"{cls.__name__} overrides apply, which graphs and fit never call. Override forward"
            )

    def __call__(self, *inputs: Any, name: str | None = None, shares: str | None = None) -> Any:
        """Inside a `jn.graph` function: adds this layer as a node, and gives its output.

        To run a layer on arrays, use `apply` or a `Model`.

        Args:
            *inputs: values of that function. Several reach the layer as a tuple.
            name: the node's name, in place of its type and count.
            shares: the name of an earlier node whose weights it uses, for tying layers of different kinds.

        Examples:
            >>> jn.graph(lambda x: jn.Dense(3)(x, name="head")).outputs
            'head'
        """
        for leaf in jax.tree.leaves(inputs):
            if isinstance(leaf, Symbolic):
                return leaf.record(self, inputs[0] if len(inputs) == 1 else inputs, name, shares)
        raise TypeError(
            f"{type(self).__name__} holds no weights, and is called only on the values inside a jn.graph "
            "function. For arrays use net.apply(params, state, x), or a Model such as jn.fit(...).model"
        )

    def _repr_html_(self) -> str:
        return markup.network(self)

    def init(self, key: PRNGKeyArray, x: Tree) -> tuple[Params, State]:
        """Makes new parameters and state.

        Args:
            key: the random key from which weights are drawn.
            x: a batch of inputs, or a `jax.ShapeDtypeStruct`. Only shapes and dtypes are read.

        Returns:
            The dicts `(params, state)`. Either may be empty.

        Examples:
            >>> params, state = jn.BatchNorm().init(jax.random.key(0), np.ones((8, 3)))
            >>> sorted(params), sorted(state), params["scale"].shape
            (['b', 'scale'], ['mean', 'variance'], (3,))
        """
        return {}, {}

    def forward(self, params: Params, state: State, x: Any, ctx: Context) -> tuple[Any, State, Any]:
        """The forward pass, which every layer must define. To run a layer, call `apply`.

        Args:
            params: this layer's parameters.
            state: this layer's state.
            x: a batch, or a tuple of batches for a layer with several inputs.
            ctx: whether this is training, a random key, and the padding mask.

        Returns:
            The output, the new state, and a cache of whatever `backward` needs.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a forward(params, state, x, ctx) method")

    def backward(self, params: Params, cache: Any, dy: Any) -> tuple[Params, Any]:
        r"""The backward pass: the chain rule through this layer, for a loss $L$.

        $$d\theta = dy \frac{\partial y}{\partial \theta}, \quad dx = dy \frac{\partial y}{\partial x}$$

        Every built-in layer has one written by hand. A class that defines `forward` without `backward` gets
        one from `jax.vjp`, even if its parent has its own. Test yours with `jn.check_gradients`; `fit` uses
        it only with `backprop="manual"`.

        Args:
            params: this layer's parameters $\theta$.
            cache: what `forward` returned as its cache.
            dy: the gradient $\partial L / \partial y$, in the shape of the output.

        Returns:
            The gradients of the parameters and of the input, in their shapes. An integer input gets None.

        Examples:
            >>> layer, params = jn.Dense(1, bias=False), {"w": jnp.array([[3.0], [4.0]])}
            >>> y, _, cache = layer.forward(params, {}, jnp.array([[1.0, 2.0]]), jn.Context())
            >>> dparams, dx = layer.backward(params, cache, jnp.array([[10.0]]))
            >>> print(dparams["w"].ravel(), dx)
            [10. 20.] [[30. 40.]]
        """
        state, x, ctx = cache

        def again(params: Params, x: Tree) -> tuple[Tree, Array]:
            inner = ctx.anew()
            return floats(self.run(params, state, x, inner).y), inner.aux_total()

        (_, aux_total), pull = jax.vjp(again, params, x)
        dparams, dx = pull((dy, jnp.ones_like(aux_total)))
        return dparams, floats(dx)

    def apply(
        self,
        params: Params,
        state: State,
        x: Tree,
        *,
        train: bool = False,
        key: PRNGKeyArray | None = None,
        mask: Tree = None,
    ) -> tuple[Tree, State]:
        """Runs the layer. This is a pure JAX function, so `jit`, `grad`, `vmap` and the rest apply to it.

        Args:
            params: the parameters, as `init` makes them.
            state: the state, as `init` makes it.
            x: a batch, or a tuple or dict of batches. A list is read as one array.
            train: whether layers such as `Dropout` and `BatchNorm` behave as in training.
            key: a random key, which is needed if any layer draws numbers.
            mask: true at real positions and false at padding, of shape `(rows, positions)` for sequences.
                For several inputs it has the structure of `x`, with None where there is no padding.

        Returns:
            The output and the new state.

        Examples:
            >>> def total(params):
            ...     y, state = jn.Dense(1, bias=False).apply(params, {}, [[1.0, 2.0]])
            ...     return y.sum()
            >>> value, grads = jax.value_and_grad(total)({"w": jnp.array([[3.0], [4.0]])})
            >>> print(value, grads["w"].ravel())
            11.0 [1. 2.]
        """
        x = as_jax(x)
        done = self.run(params, state, x, Context(train, key, as_mask(mask, x)))
        return done.y, done.state

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        """`forward` as a layer that contains other layers should call it.

        It keeps padding out of a layer that knows nothing of it, and makes sure that the cache suits
        `backward`, whether that is derived or written by hand.

        Returns:
            A named tuple of the output `y`, the new `state`, the `cache` and the output's `mask`.
        """
        padded, aux_count = bool(jax.tree.leaves(ctx.mask)), len(ctx.aux_losses)
        if padded and not _handles_padding(self, x, ctx.mask):
            done = _run_around_padding(self, params, state, x, ctx)
        else:
            y, new_state, cache = self.forward(params, state, x, ctx)
            done = Pass(y, new_state, cache, self.output_mask(ctx.mask, x, y) if padded else None)
        if len(ctx.aux_losses) > aux_count:
            return done._replace(cache=_AuxReplay(state, x, ctx))
        return done if self.has_backward else done._replace(cache=Replay(state, x, ctx))

    def output_mask(self, mask: Any, x: Any, y: Any) -> Tree:
        """Says which positions of the output are real. Override it if your layer moves or removes positions.

        By default a position is real where it is real in every input, and an output that has lost its axis
        of positions has no mask. It is called only for padded inputs.

        Args:
            mask: the mask of the input, or a tuple of masks.
            x: the input.
            y: the output.

        Returns:
            The mask of the output, or None if all of it is real.

        Examples:
            >>> x, y = jnp.ones((1, 2, 3)), jnp.ones((1, 4, 3))
            >>> print(jn.Upsample((2,)).output_mask(jnp.array([[True, False]]), x, y))
            [[ True  True False False]]
        """
        real, rank = padding.common(mask), jax.tree.leaves(x)[0].ndim
        shape = jax.tree.leaves(mask)[0].shape

        def of(output: Array) -> Array | None:
            if output.ndim < rank and output.ndim <= len(shape):
                return None
            if real is None or shape != output.shape[: len(shape)]:
                raise ShapeError(
                    f"expected an output that lines up with the padding mask {describe(mask)}, got "
                    f"{output.shape}. A layer that moves positions needs an output_mask(mask, x, y) method"
                )
            return real

        return jax.tree.map(of, y)

    @property
    def has_backward(self) -> bool:
        """Whether the backward pass is written by hand."""
        return type(self).backward is not Layer.backward

    @property
    def suited_initializer(self) -> Initializer | None:
        """For an activation: how the weights that feed it are best drawn."""
        return None

    @property
    def id_limit(self) -> int | None:
        """For a layer that looks up integer ids: how many there are, so that data can be checked."""
        return None

    @property
    def input_weights(self) -> tuple[str, ...]:
        """The paths of any `w` and `b` in its parameters that act on its input as `x w + b` before all else.

        The default recipe uses them to adapt a first layer to the units of the data.
        """
        return ()

    @property
    def uses_batch_statistics(self) -> bool:
        """Whether it takes statistics over the rows in training, and so needs enough of them."""
        return False

    @property
    def mixes_rows(self) -> bool:
        """Whether rows affect each other in any other way. A user's layer is traced to find that out."""
        return False

    @property
    def inner_values(self) -> tuple[str, ...]:
        """The names of the values that a built-in layer exposes. A user's layer need not list its own."""
        return ()

    def rearranged(self, earlier: Layer) -> tuple[Layer, Layer] | None:
        """Given the layer that feeds this one: two faster layers to run in their places, if there are any."""
        return None


def _moves(layer: Layer) -> bool:
    """Whether a layer says where its positions go."""
    return type(layer).output_mask is not Layer.output_mask


def _handles_padding(layer: Layer, x: Tree, mask: Tree) -> bool:
    """Built-in layers do, unless the axis that they take for features is in fact one of positions."""
    return is_library_code(layer) and (_moves(layer) or not padding.covers_features(x, mask))


def _run_around_padding(layer: Layer, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
    """Run a layer that may know nothing of padding, so that each row gets what it would alone."""

    def forward(fixed: Tree, x: Tree, mask: Tree) -> Tree:
        inner = fixed[2].anew(mask=mask)
        y, new_state, _ = layer.forward(fixed[0], fixed[1], x, inner)
        return y, new_state, [aux.values for aux in inner.aux_losses]

    fixed, real = (params, state, ctx.anew(mask=None, taps=())), padding.common(ctx.mask)
    reach, kept = padding.positions(forward, fixed, x, ctx.mask)
    reads_mask = padding.reads_last(forward, fixed, x, ctx.mask)
    needs_order = layer.has_backward or _moves(layer)  # either would not know of a new order
    may_reorder = real is not None and real.ndim == 2 and not needs_order
    if reach == Reach.ALL and may_reorder and not reads_mask:
        causal = padding.causal(forward, fixed, x, ctx.mask, layer)
        reach, kept = (reach, kept) if causal is None else (Reach.EARLIER, causal)
    if reads_mask:
        # It reads the mask, and so answers for padding itself.
        y, state, cache = layer.forward(params, state, x, ctx)
    elif not reach & ~Reach.REDRAWN:
        # It treats each position alone, so padding needs only values that cannot turn into NaN.
        y, state, cache = layer.forward(params, state, padding.with_stand_ins(x, ctx.mask), ctx)
    elif reach != Reach.ALL and real is not None and may_reorder:
        # It depends on a position's index or on earlier positions, so padding must come last.
        moved = padding.real_first(padding.with_stand_ins(x, ctx.mask), real)
        inner = ctx.at("", padding.real_first(ctx.mask, real))
        inner.taps = tuple(Reordered(tap, real) for tap in ctx.taps)
        run = _forward_over_padding if Reach.EARLIER in reach else type(layer).forward
        y, state, cache = run(layer, params, state, moved, inner)
        y = jax.tree.map(lambda a, keeps: padding.real_first(a, real, True) if keeps else a, y, kept[0])
    elif _moves(layer) and _keeps_a_mask(layer, forward, fixed, x, ctx.mask):
        # It only moves positions, and says where to.
        y, state, cache = layer.forward(params, state, x, ctx)
    else:
        raise ShapeError(
            f"{type(layer).__name__} mixes positions or rows, or counts them, so padding would change its "
            "result. Use a built-in layer such as GlobalAveragePool or Flatten, or let it see the mask: "
            "Function(lambda x, mask: ...), or ctx.mask in a Layer. If it only moves positions, give it an "
            "output_mask(mask, x, y) method"
        )
    if kept is None or real is None or _moves(layer):
        return Pass(y, state, cache, layer.output_mask(ctx.mask, x, y))
    return Pass(y, state, cache, jax.tree.map(lambda keeps: real if keeps else None, kept[0]))


def _forward_over_padding(
    layer: Layer, params: Params, state: State, x: Tree, ctx: Context
) -> tuple[Tree, State, None]:
    """`forward` of a causal layer, which may meet a singularity in the padding, whatever that holds."""

    def forward(params: Params, x: Tree) -> Tree:
        inner = ctx.anew()
        return *layer.forward(params, state, x, inner)[:2], inner.aux_losses

    if ctx.taps:  # they cannot read from inside a trace
        forward(params, x)
    y, new_state, aux_losses = singularities.guarded(forward, params, x)
    ctx.aux_losses.extend(aux_losses)
    return y, new_state, None


def _keeps_a_mask(layer: Layer, forward: Callable[..., Tree], fixed: Tree, x: Tree, mask: Tree) -> bool:
    """Whether the output still has a mask. If not, the layer has pooled the padding into its output."""
    masks = jax.eval_shape(
        lambda *args: layer.output_mask(args[2], args[1], forward(*args)[0]), fixed, x, mask
    )
    return bool(jax.tree.leaves(masks))


@dataclasses.dataclass(frozen=True)
class Wrapper(Layer):
    """A layer that changes how another one runs, and keeps its parameters and paths."""

    layer: Layer

    def init(self, key: PRNGKeyArray, x: Tree) -> tuple[Params, State]:
        return self.layer.init(key, x)

    def forward(self, params: Params, state: State, x: Tree, ctx: Context) -> tuple[Tree, State, Tree]:
        # A subclass with its own `forward` has the general `run`, which would lead straight back to it.
        return (self if is_wrapper(self) else self.layer).run(params, state, x, ctx)[:3]

    def backward(self, params: Params, cache: Tree, dy: Tree) -> tuple[Params, Tree]:
        return pull_back(self.layer, params, cache, dy)

    def run(self, params: Params, state: State, x: Tree, ctx: Context) -> Pass:
        return self.layer.run(params, state, x, ctx)


def unwrap(layer: Layer) -> Layer:
    return unwrap(layer.layer) if is_wrapper(layer) else layer  # pyright: ignore[reportAttributeAccessIssue]


def is_wrapper(layer: Layer) -> bool:
    """A subclass with a `forward` of its own is another function, and no mere wrapper."""
    return isinstance(layer, Wrapper) and type(layer).forward is Wrapper.forward


def as_mask(mask: Tree, x: Tree, convert: Callable[..., Any] = jnp.asarray) -> Tree:
    """A user's padding mask as Boolean arrays in the structure of `x`, with None for unpadded inputs."""
    if mask is None:
        return None
    if isinstance(x, dict):
        if not isinstance(mask, dict) or not mask.keys() <= x.keys():
            raise ShapeError(f"expected mask to be a dict with keys among {sorted(x)}, as x is")
        return {name: as_mask(mask.get(name), value, convert) for name, value in x.items()}
    if isinstance(x, tuple):
        if not isinstance(mask, tuple) or len(mask) != len(x):
            raise ShapeError(f"expected mask to be a tuple of {len(x)}, as x is, with None for no padding")
        return tuple(as_mask(m, value, convert) for m, value in zip(mask, x, strict=True))
    mask = convert(mask, dtype=bool)
    if mask.ndim < 2 or mask.shape != x.shape[: mask.ndim]:
        raise ShapeError(
            f"expected a (rows, positions) mask for an input of shape {x.shape}, got {mask.shape}"
        )
    return mask
