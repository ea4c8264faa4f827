"""The kernel as a JAX primitive, with its rules for differentiation, `vmap` and lowering."""

import functools
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxnet.kernel import library
from jaxnet.kernel.calls import KernelCall, kernel_call
from jaxnet.kernel.forms import UNFINISHED, Finish, Form, Mapped, operands

contract_p = Primitive("jaxnet_contract")


def contract(form: Form, result: int, first: Array, second: Array, finish: Finish = UNFINISHED) -> Array:
    """Compute the form's array at index `result` from the other two, and apply the epilogue `finish`."""
    arrays = first, second, *finish.vectors
    avals = [jax.typeof(array) for array in arrays]
    # The primitive has no sharding rule, so arrays on a mesh of devices are left to JAX's own operations.
    supported = all(aval.dtype == jnp.float32 and aval.size and aval.sharding.mesh.empty for aval in avals)
    if supported and library.is_enabled():
        if not form.is_small:
            library.warm_up()
        return contract_p.bind(*arrays, form=form, result=result, rectify=finish.rectify)
    return finish(form.plain(result, first, second))


def is_debugging() -> bool:
    """Whether JAX is set to run operations one by one, or to check every result for NaN or infinity."""
    return any(getattr(jax.config, f"jax_{name}") for name in ("disable_jit", "debug_nans", "debug_infs"))


def _plain(first: Array, second: Array, *vectors: Array, form: Form, result: int, rectify: bool) -> Array:
    return Finish(*vectors, rectify=rectify)(form.plain(result, first, second))


@contract_p.def_abstract_eval
def _abstract(first: Any, *_: Any, form: Form, result: int, rectify: bool) -> Any:
    return jax.core.ShapedArray(form.shapes[result], first.dtype)


@functools.partial(jax.jit, static_argnames=("form", "result", "rectify"))
def _compiled(*arrays: Array, **settings: Any) -> Array:
    return contract_p.bind(*arrays, **settings)


@contract_p.def_impl
def _eagerly(*arrays: Array, **settings: Any) -> Array:
    if is_debugging():  # JAX reruns a jitted function eagerly to find a NaN, which would recurse
        return _plain(*arrays, **settings)
    return _compiled(*arrays, **settings)


def _jvp(arrays: Any, tangents: Any, *, form: Form, result: int, rectify: bool) -> tuple[Array, Array]:
    """The product rule. JAX differentiates the epilogue, so that tangents pass only through linear calls."""
    (first, second, *vectors), (dfirst, dsecond, *dvectors) = arrays, tangents
    y, pairs = contract(form, result, first, second), [(dfirst, second), (first, dsecond)]
    terms = [contract(form, result, *pair) for pair in pairs if ad.Zero not in map(type, pair)]
    dy = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)
    given = [y, *vectors], [dy, *map(ad.instantiate_zeros, dvectors)]
    return jax.jvp(lambda y, *vectors: Finish(*vectors, rectify=rectify)(y), *given)


def _transpose(cotangent: Any, *arrays: Any, form: Form, result: int, rectify: bool) -> list[Any]:
    """The cotangent of an operand is the same form, with that operand as its result."""
    cotangent, positions = ad.instantiate_zeros(cotangent), operands(result)
    gradients: list[Any] = [None] * len(arrays)
    for index, array in enumerate(arrays):
        if ad.is_undefined_primal(array) and index < 2:
            known = {result: cotangent, positions[1 - index]: arrays[1 - index]}
            gradients[index] = contract(
                form, positions[index], *(known[position] for position in sorted(known))
            )
        elif ad.is_undefined_primal(array):  # a bias, under `jax.linear_transpose`
            gradients[index] = cotangent.reshape(-1, array.aval.size).sum(0)
    return gradients


def _vmap(arrays: Any, axes: Any, *, form: Form, result: int, rectify: bool) -> tuple[Array, int]:
    """Add the mapped axis to the form. An epilogue is split off, since its vectors may be mapped too."""
    if len(arrays) > 2 or rectify:

        def unfused(first: Array, second: Array, *vectors: Array) -> Array:
            return Finish(*vectors, rectify=rectify)(contract(form, result, first, second))

        return jax.vmap(unfused, tuple(axes))(*arrays), 0
    arrays = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(arrays, axes, strict=True)]
    size = next(len(a) for a, axis in zip(arrays, axes, strict=True) if axis is not None)
    mapped = [axis is not None for axis in axes]
    mapped.insert(result, True)
    return contract(Mapped(form, size, tuple(mapped)), result, *arrays), 0


def _lower(ctx: Any, *values: Any, form: Form, result: int, rectify: bool) -> Any:
    function = functools.partial(_plain, form=form, result=result, rectify=rectify)
    if call := _choose_kernel_call(ctx, form, result):
        function = functools.partial(call.run, rectify=rectify)
    return mlir.lower_fun(function, multiple_results=False)(ctx, *values)


def _choose_kernel_call(ctx: Any, form: Form, result: int) -> KernelCall | None:
    """The kernel's call, or None for plain XLA. Only at lowering are the platform and the devices known."""
    module = ctx.module_context
    for_cpu = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    one_device = getattr(module.axis_context, "num_devices", None) == 1
    if not (for_cpu and one_device and ctx.avals_out[0].dtype == jnp.float32):
        return None
    if form.is_small or (registers := library.host_registers()) is None:
        return None
    call = kernel_call(form, result, registers)
    return None if form.xla_is_fast and (call.has_vector or call.is_memory_bound) else call


ad.primitive_jvps[contract_p] = _jvp
ad.primitive_transposes[contract_p] = _transpose
batching.primitive_batchers[contract_p] = _vmap
mlir.register_lowering(contract_p, _lower)
