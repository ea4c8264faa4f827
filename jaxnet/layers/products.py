"""The matrix product that layers use, which runs on the CPU's kernel where it can."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from jaxnet.core.arrays import operand
from jaxnet.kernel.forms import UNFINISHED, Finish, Product
from jaxnet.kernel.primitive import contract
from jaxnet.runtime.device import on_cpu


def einsum(
    subscripts: str,
    a: Shaped[Array, "..."],
    b: Shaped[Array, "..."],
    finish: Finish = UNFINISHED,
) -> Float[Array, "..."]:
    """`jnp.einsum`, then the epilogue `finish`. It sums in at least float32, even for bfloat16 inputs."""
    a, b = operand(a, b), operand(b, a)
    if a.dtype == b.dtype == jnp.float32 and "." not in subscripts and all(map(on_cpu, a.shape + b.shape)):
        letters = tuple(subscripts.replace("->", ",").split(","))
        sizes = dict(zip(letters[0] + letters[1], a.shape + b.shape, strict=True))
        if (form := Product(letters, tuple(sizes.items()))).shapes[0] == a.shape:  # nothing is broadcast
            return contract(form, result=2, first=a, second=b, finish=finish)
    total = jnp.promote_types(jnp.result_type(a, b), jnp.float32)
    return finish(jnp.einsum(subscripts, a, b, preferred_element_type=total))
