"""A model in evaluation mode, for any number of rows, as StableHLO or ONNX."""

from collections.abc import Callable
from typing import Any

import jax

from jaxnet.core import paths
from jaxnet.core.arrays import with_rows
from jaxnet.core.extras import require_extra
from jaxnet.core.paths import Tree
from jaxnet.io.archive import FilePath, write_atomically
from jaxnet.runtime.inputs import checked_inputs
from jaxnet.runtime.model import Model


def export_stablehlo(path: FilePath, model: Model, x: Any, *, mask: Any = None) -> None:
    """Write a program that `jax.export.deserialize` reads. It is called with `x`, or with `x` and `mask`.

    Args:
        x: an example of the input. Every size but the number of rows is fixed, and so is its dtype.
            Inputs that have equally many rows in the example must always do so.
        mask: an example of the padding mask, if the program is to take one.
    """
    require_extra("export", "export_stablehlo", "flatbuffers")
    function, inputs = _function(model, x, mask)
    closed = jax.jit(lambda *inputs: function(model, *inputs))
    exported = jax.export.export(closed, platforms=("cpu", "cuda", "rocm", "tpu"))(*inputs.values())
    write_atomically(path, bytes(exported.serialize()))


def export_onnx(path: FilePath, model: Model, x: Any, *, mask: Any = None) -> None:
    """Write an ONNX file with the inputs `x` and `mask`, and the output `y`. Parts are named as `x/image`.

    The arguments are those of `export_stablehlo`.

    Raises:
        NotImplementedError: naming the node, if a unit uses an operation that has no translation.
    """
    require_extra("export", "export_onnx", "onnx")
    from jaxnet.export.translation import translate

    function, inputs = _function(model, x, mask)
    program, outputs = jax.make_jaxpr(function, return_shape=True)(model, *inputs.values())
    names = [path for name, tree in inputs.items() for path in paths.flatten({name: tree})]
    document = translate(program, paths.flatten(model), names, [*paths.flatten({"y": outputs})])
    write_atomically(path, document.SerializeToString())


def _function(model: Model, x: Any, mask: Any) -> tuple[Callable[..., Tree], dict[str, Tree]]:
    """A function of the model and of these inputs, whose number of rows is a symbol."""
    if not isinstance(model, Model):
        raise TypeError(f"export takes a path and a Model such as run.model, got {type(model).__name__}")
    x, mask = checked_inputs(model.net, x, mask)
    # Inputs that differ in their rows, as a graph's nodes and edges do, each get a symbol of their own.
    counts = dict.fromkeys(len(leaf) for leaf in jax.tree.leaves(x))
    names = ", ".join(f"rows{place or ''}" for place in range(len(counts)))
    rows = dict(zip(counts, jax.export.symbolic_shape(names), strict=True))
    inputs = {"x": x} | ({} if mask is None else {"mask": mask})

    def function(model: Model, x: Tree, mask: Tree = None) -> Tree:
        return model.net.apply(model.params, model.state, x, mask=mask)[0]

    return function, {
        name: jax.tree.map(lambda a: with_rows(a, rows[len(a)]), tree) for name, tree in inputs.items()
    }
