"""The one rule for reusing compiled code: by what it computes.

Identity or equality would be wrong both ways. Two calls of `optax.adam(1e-3)` give different objects for one
computation, and one function gives different computations if it reads a variable that has changed. So code is
traced and known by its jaxpr's fingerprint. Library code is known by its `static_key`, without a trace.
"""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxnet.core import traces
from jaxnet.core.config import static_key
from jaxnet.core.paths import Tree
from jaxnet.runtime.device import compiled, modes


class Recent:
    """A cache of fixed capacity, which drops the least recently used value."""

    def __init__(self, capacity: int, drop: Callable[[Any], Any] = lambda _: None) -> None:
        self._values: OrderedDict[Hashable, Any] = OrderedDict()
        self._capacity, self._drop, self._lock = capacity, drop, threading.RLock()
        self.peek = self._values.get
        """Reads a value without the lock and without marking it as used, which saves a microsecond."""

    def get[T](self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
            value = self._values[key] = make()
            if len(self._values) > self._capacity:
                self._drop(self._values.popitem(last=False)[1])
            return value


# Each compiled function keeps a hundred or more memory maps, and a process may have 65,530.
_compiled = Recent(96, drop=lambda function: function.clear_cache())


def shapes(tree: Tree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *[(leaf.shape, leaf.dtype) if hasattr(leaf, "shape") else type(leaf) for leaf in leaves]


@jax.tree_util.register_static
class StaticShapes:
    """The shapes of a tree of arrays, as an argument that holds no array."""

    def __init__(self, tree: Tree) -> None:
        self.tree, self._key = tree, shapes(tree)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticShapes) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)


class Program:
    """`function(code, *arrays)`, compiled. `function` is jaxnet's own; `code` may hold the user's.

    The user's code is read once for each shape of the arrays.
    """

    def __init__(
        self, function: Callable[..., Any], code: Any, one_thread: bool = False, **options: Any
    ) -> None:
        self._function, self._static_key = functools.partial(function, code), static_key(code)
        self._compile = functools.partial(compiled, one_thread=one_thread, **options)
        leaves, structure = jax.tree.flatten(options)
        self._key = function, one_thread, structure, *leaves
        self._known = Recent(64)

    def __call__(self, *arrays: Tree) -> Any:
        return self.compiled_for(*arrays)(*arrays)

    def compiled_for(self, *arrays: Tree) -> Callable[..., Any]:
        key = self._key, shapes(arrays), modes()
        return self._known.get(key, lambda: self._find(key, arrays))

    def copies(self, count: int, *arrays: Tree) -> list[Callable[..., Any]]:
        """An executable for each of `count` threads, compiled here: JAX's settings are thread-local."""
        function: Any = self.compiled_for(*arrays)
        return self._known.get(
            (function, count, shapes(arrays)),
            lambda: [function.lower(*arrays).compile() for _ in range(count)],
        )

    def _find(self, key: Hashable, arrays: Tree) -> Callable[..., Any]:
        if self._static_key is not None:
            return _compiled.get(
                (key, self._static_key), lambda: self._compile(functools.partial(self._function))
            )
        jaxpr, results = traces.trace(self._function, *arrays)
        fingerprint, structure = traces.fingerprint(jaxpr), jax.tree.structure(results)
        unique = object() if fingerprint.endswith(traces.OPAQUE) else None
        return _compiled.get(
            (key, fingerprint, structure, unique), lambda: self._compile(_replay(jaxpr, structure))
        )


def _replay(jaxpr: Any, structure: Any) -> Callable[..., Any]:
    """The function as it was traced. It may be lowered long after the user's code or arrays have changed."""
    function = jaxpr_as_fun(traces.with_own_constants(jaxpr))

    def replay(*arrays: Tree) -> Any:
        return structure.unflatten(function(*jax.tree.leaves(arrays)))

    return replay


def remembered[T](function: Callable[..., T]) -> Callable[..., T]:
    """For a `function(code, *arrays)` that reads only shapes: keep its answers for library code."""
    answers = Recent(512)

    @functools.wraps(function)
    def answer(code: Any, *arrays: Tree) -> T:
        if (key := static_key(code)) is None:
            return function(code, *arrays)
        return answers.get((key, shapes(arrays), modes()), lambda: function(code, *arrays))

    return answer
