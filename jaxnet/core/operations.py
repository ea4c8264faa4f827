"""What each of JAX's operations does to the entries along one axis of its operands."""

import enum
from collections.abc import Callable, Container
from typing import Any

import jax


class Reach(enum.Flag):
    """What the result at one index of an axis depends on, beside the input at that index."""

    OWN = 0
    INDEX = 1  # the index itself, as a random draw for each row does
    EARLIER = 2  # entries before it
    REDRAWN = 4  # random draws that change with the size of the axis
    ALL = 15  # any entry, or their number


CALLS = {"jit", "closed_call", "core_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
SIZES = {"shape", "new_sizes", "limit_indices", "reps", "slice_sizes", "length", "sharding", "out_sharding"}
"""Parameters that only repeat the shape of the result."""

# These treat every index alike along any axis that they leave in their result.
_EVEN = {
    *"""
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type broadcast_in_dim cbrt ceil clamp clz complex conj convert_element_type copy cos cosh
    device_put digamma div dot_general eq eq_to erf erf_inv erfc exp exp2 expm1 floor fma ge gt igamma igammac
    imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul name ne neg
    nextafter not one_minus_square or polygamma population_count pow random_seed random_unwrap
    random_wrap real reduce reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_prod reduce_sum
    reduce_xor rem round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square squeeze stack stage stop_gradient sub tan tanh threefry2x32
    transpose unstack xor zeta dynamic_slice
    """.split()  # noqa: SIM905
}
_DRAWS = "random_bits", "random_fold_in", "random_split"
_MATRICES = "cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"
_RUNNING = "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"
_WINDOWS = "reduce_window_max", "reduce_window_min", "reduce_window_sum", "select_and_scatter_add"


def _differing(*columns: Any, neutral: Any) -> list[int]:
    return [axis for axis, values in enumerate(zip(*columns, strict=True)) if values != neutral]


# The axes along which an operation moves or combines entries, from its parameters and its operands' rank.
_ACTS_ON: dict[str, Callable[[dict[str, Any], int], Container[int]]] = {
    "concatenate": lambda p, _: [p["dimension"]],
    "fft": lambda p, rank: range(rank - len(p["fft_lengths"]), rank),
    "pad": lambda p, _: _differing(p["padding_config"], neutral=((0, 0, 0),)),
    "rev": lambda p, _: p["dimensions"],
    "slice": lambda p, rank: _differing(p["start_indices"], p["strides"] or [1] * rank, neutral=(0, 1)),
    "sort": lambda p, _: [p["dimension"]],
    "tile": lambda p, _: _differing(p["reps"], neutral=(1,)),
    **dict.fromkeys(("split", "top_k", *_RUNNING), lambda p, _: [p["axis"]]),
    **dict.fromkeys(_MATRICES, lambda _, rank: [rank - 2, rank - 1]),
    **dict.fromkeys(
        _WINDOWS,
        lambda p, _: _differing(
            p["window_dimensions"], p["window_strides"], p["padding"], neutral=(1, 1, (0, 0))
        ),
    ),
}


def is_elementwise(equation: Any) -> bool:
    name = equation.primitive.name
    if name in CALLS:
        return all(is_elementwise(e) for p in equation.params.values() for e in getattr(p, "eqns", ()))
    same = {v.aval.ndim for v in (*equation.invars, *equation.outvars)} - {0}
    return (
        (name in _EVEN or _draws_by_key(equation))
        and len(same) <= 1
        and not name.startswith(("dot", "dynamic", "reduce", "arg", "transpose"))
    )


def reach_of(equation: Any, ins: list[int | None], outs: list[int | None], folded: bool) -> Reach:
    """The reach of one operation, given where the axis lies in each operand and result.

    Args:
        folded: whether a reshape has put another axis in front of it.
    """
    name, p = equation.primitive.name, equation.params
    if set(ins) <= {None}:
        return _made(equation, outs[0])
    operand, axis = next((v.aval, a) for v, a in zip(equation.invars, ins, strict=True) if a is not None)
    if None in outs:
        first = name == "slice" and (p["start_indices"][axis], p["limit_indices"][axis]) == (0, 1)
        return Reach.EARLIER if first and not folded else Reach.ALL
    if name in _RUNNING and axis == p["axis"] and not (p["reverse"] or folded):
        return Reach.EARLIER
    if name in ("slice", "dynamic_slice") and operand.shape[axis] != equation.outvars[0].aval.shape[axis]:
        return Reach.ALL
    if name in _ACTS_ON:
        apart = axis not in _ACTS_ON[name](p, operand.ndim)
    elif name == "conv_general_dilated":
        apart = ins == [p["dimension_numbers"].lhs_spec[0], None] and p["batch_group_count"] == 1
    elif name == "dynamic_update_slice":
        apart = ins[0] == ins[1] and operand.shape[axis] == equation.invars[1].aval.shape[axis]
    elif name.startswith(("gather", "scatter")):
        apart = _looks_up_apart(equation, ins, outs[0])
    else:
        apart = name in _EVEN or _draws_by_key(equation)
    return Reach.OWN if apart else Reach.ALL


def _draws_by_key(equation: Any) -> bool:
    """Whether each of an array of keys makes its own draw. With `rbg`, the first key draws for them all."""
    return equation.primitive.name in _DRAWS and str(equation.invars[0].aval.dtype) == "key<fry>"


def _made(equation: Any, axis: int | None) -> Reach:
    """The reach of an operation that brings the axis into being."""
    name, p = equation.primitive.name, equation.params
    if name == "broadcast_in_dim" or (name == "tile" and equation.invars[0].aval.shape[axis] == 1):
        return Reach.OWN
    if name == "iota":
        return Reach.INDEX if p["dimension"] == axis else Reach.OWN
    if name == "slice" and p["start_indices"][axis] == 0:
        return Reach.INDEX
    if name in ("random_bits", "random_split"):
        # JAX's default generator starts a longer draw with the values of a shorter one.
        steady = _draws_by_key(equation) and jax.threefry_partitionable.value
        return Reach.INDEX if steady and axis == 0 else Reach.REDRAWN
    return Reach.ALL


def _looks_up_apart(equation: Any, ins: list[int | None], out: Any) -> bool:
    """Whether a gather or scatter stays within each index, taking the axis as a batch or taking all of it."""
    numbers, (axis, of_indices, *of_updates) = equation.params["dimension_numbers"], ins
    operand, indices, *updates = (v.aval.shape for v in equation.invars)
    if axis is None or axis in numbers.operand_batching_dims:
        return of_indices is not None and of_indices != len(indices) - 1
    if of_indices is not None:
        return False
    if not updates:
        return equation.params["slice_sizes"][axis] == operand[axis] and out in numbers.offset_dims
    windows = [
        a
        for a in range(len(operand))
        if a not in numbers.inserted_window_dims + numbers.operand_batching_dims
    ]
    whole = axis in windows and of_updates[0] == numbers.update_window_dims[windows.index(axis)]
    return whole and updates[0][of_updates[0]] == operand[axis]  # pyright: ignore[reportArgumentType]
