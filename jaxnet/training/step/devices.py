"""Several devices, on one machine or many."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxnet.core.errors import DataError, require_count
from jaxnet.core.paths import Tree
from jaxnet.runtime.inputs import checksum

DeviceChoice = Literal["all"] | int | Sequence[Any] | None


@dataclass(frozen=True)
class Devices:
    """Devices that each hold all arrays between calls, and split the work inside them.

    The program stays that of one device and XLA partitions it, so batch statistics and dropout do not change.
    """

    mesh: Mesh

    @property
    def whole(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def split(self, tree: Tree) -> Tree:
        """Within a compiled program, share out the first axis, which need not divide evenly."""
        return jax.lax.with_sharding_constraint(tree, NamedSharding(self.mesh, PartitionSpec("split")))

    def place(self, tree: Tree) -> Tree:
        """A copy on every device. Each process supplies its own, so they are compared."""
        if not self.whole.is_fully_addressable:
            sums = self.gather([checksum(np.asarray(leaf)) for leaf in jax.tree.leaves(tree)] or [0])
            if (sums != sums[0]).any():
                raise DataError(
                    "the processes differ. Give each the same data, whole and in the same order, "
                    "and the same network, seed and checkpoint folder: fit shares out the rows"
                )
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(a.shape, self.whole, lambda _: np.asarray(a)), tree
        )

    def gather(self, values: Sequence[int]) -> np.ndarray:
        """These numbers from every process, one row each."""
        if self.whole.is_fully_addressable:
            return np.array([values])
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(np.array(values, np.uint32))


def choose_devices(choice: DeviceChoice) -> Devices | None:
    if choice is None:
        return None
    devices = jax.devices()
    if isinstance(choice, int):
        require_count("fit", devices=choice)
        if choice > len(devices):
            raise ValueError(
                f"devices={choice}, but JAX has {len(devices)}. For several CPU devices call "
                f"jax.config.update('jax_num_cpu_devices', {choice}) before any other use of JAX"
            )
        devices = devices[:choice]
    elif choice != "all":
        devices = list(choice)
        if not devices or not all(isinstance(device, jax.Device) for device in devices):
            raise ValueError(f'devices must be "all", a number or a list from jax.devices(), got {choice!r}')
    if len({device.process_index for device in devices}) not in (1, jax.process_count()):
        raise ValueError('devices must belong to this process alone or to all of them: use devices="all"')
    return Devices(Mesh(np.array(devices), ("split",)))


def place(tree: Tree, devices: Devices | None) -> Tree:
    return jax.device_put(tree) if devices is None else devices.place(tree)


def leads(devices: Devices | None) -> bool:
    """Whether this is the one process of a run that prints and writes."""
    return devices is None or devices.whole.is_fully_addressable or jax.process_index() == 0
