"""Several devices, on one machine or many."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnet.core.arrays import is_key, on_host
from jaxnet.core.config import Config
from jaxnet.core.errors import DataError, require_count
from jaxnet.core.paths import Tree
from jaxnet.runtime import checksums

DeviceChoice = Literal["all"] | int | Sequence[Any] | None


@dataclass(frozen=True)
class Devices(Config):
    """Devices that split the work of a step, or JAX's default device if `mesh` is None.

    The program stays that of one device and XLA partitions it, so batch statistics and dropout do not change.

    Attributes:
        shard: whether each holds only its part of the weights and the optimiser's state.
    """

    mesh: Mesh | None = None
    shard: bool = False

    @property
    def count(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def multi_process(self) -> bool:
        """Whether they belong to several processes."""
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def is_primary(self) -> bool:
        """Whether this is the one process of a run that prints and writes."""
        return not self.multi_process or jax.process_index() == 0

    def sharding(self, axis: int | None) -> NamedSharding:
        """An array divided along this axis, or whole on each device if it is None."""
        assert self.mesh is not None
        axes = [] if axis is None else [None] * axis + ["split"]
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def weight_sharding(self, array: Any) -> NamedSharding:
        """Where a weight lives: divided along its longest axis that divides evenly, or else whole."""
        even = [axis for axis, size in enumerate(np.shape(array)) if self.shard and size % self.count == 0]
        return self.sharding(max(even, key=np.shape(array).__getitem__, default=None))

    def shard_rows(self, tree: Tree) -> Tree:
        """Within a compiled program, share out the first axis, which need not divide evenly."""
        return tree if self.count == 1 else jax.lax.with_sharding_constraint(tree, self.sharding(0))

    def constrain(self, weights: Tree, rest: Tree = None) -> tuple[Tree, Tree]:
        """Within a compiled program: weights where they live, and the rest whole on each device."""
        if self.mesh is None:
            return weights, rest
        shardings = (
            jax.tree.map(self.weight_sharding, weights),
            jax.tree.map(lambda _: self.sharding(None), rest),
        )
        return jax.lax.with_sharding_constraint((weights, rest), shardings)

    def place(self, tree: Tree, axis: int | None = None, weights: bool = False) -> Tree:
        """Arrays on the devices: whole, divided along an axis, or as weights are.

        Each process supplies its own, so they are compared.
        """
        if self.mesh is None:
            return jax.device_put(tree)
        if self.multi_process:
            local = [leaf for leaf in jax.tree.leaves(tree) if getattr(leaf, "is_fully_addressable", True)]
            self.require_equal(
                [checksums.of_arrays(local)],
                "the same data, whole and in the same order, and the same network, seed and checkpoint "
                "folder: fit shares out the rows",
            )

        def put(array: Any) -> jax.Array:
            sharding = self.weight_sharding(array) if weights else self.sharding(axis)
            if not self.multi_process or not getattr(array, "is_fully_addressable", True):
                return jax.device_put(array, sharding)
            values = on_host(array)
            placed = jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
            if is_key(array):
                return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(array))
            return placed

        return jax.tree.map(put, tree)

    def for_user(self, tree: Tree) -> Tree:
        """Results as the user gets them: still divided, or else on this process's first device."""
        if self.mesh is None or self.shard:
            return tree
        return jax.tree.map(lambda a: a.addressable_data(0), tree)

    def stack(self, members: list[Tree], weights: bool = False) -> Tree:
        """The members' arrays on the devices, with a first axis of members if there are several."""
        if len(members) == 1:
            return self.place(members[0], weights=weights)
        return self.place(jax.tree.map(lambda *a: (jnp if is_key(a[0]) else np).stack(a), *members))

    def unstack(self, tree: Tree, index: int, members: int) -> Tree:
        """One member's arrays from what `stack` made of so many."""
        if members == 1:
            return self.for_user(tree)
        return jax.tree.map(lambda a: a[index] if is_key(a) else np.asarray(a)[index].copy(), tree)

    def all_gather(self, values: Sequence[int]) -> np.ndarray:
        """These numbers from every process, one row each."""
        if not self.multi_process:
            return np.array([values])
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(np.array(values, np.uint32))

    def require_equal(self, values: Sequence[int], mend: str) -> None:
        """Raise in every process unless all have these numbers."""
        if ((found := self.all_gather(values)) != found[0]).any():
            raise DataError(f"the processes differ. Give each {mend}")


def choose_devices(choice: DeviceChoice, shard: bool = False, weights: Tree = None) -> Devices:
    """The devices that were asked for, or else those on which the user has put the weights."""
    if choice is None and not shard:
        placed = [w for w in jax.tree.leaves(weights) if isinstance(w, jax.Array) and w.committed]
        found = sorted({device for w in placed for device in w.sharding.device_set}, key=lambda d: d.id)
        if found in ([], jax.local_devices()[:1]):
            return Devices()
        choice, shard = found, any(not w.is_fully_replicated for w in placed)
    devices = jax.devices()
    if isinstance(choice, int):
        require_count("fit", devices=choice)
        if choice > len(devices):
            raise ValueError(
                f"devices={choice}, but JAX has {len(devices)}. For several CPU devices call "
                f"jax.config.update('jax_num_cpu_devices', {choice}) before any other use of JAX"
            )
        devices = devices[:choice]
    elif choice not in ("all", None):
        devices = list(choice)
        if not devices or not all(isinstance(device, jax.Device) for device in devices):
            raise ValueError(f'devices must be "all", a number or a list from jax.devices(), got {choice!r}')
    if len({device.process_index for device in devices}) not in (1, jax.process_count()):
        raise ValueError('devices must belong to this process alone or to all of them: use devices="all"')
    return Devices(Mesh(np.array(devices), ("split",)), shard)
