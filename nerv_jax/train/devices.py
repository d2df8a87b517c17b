"""Data parallelism: parameters on every device, and batch slots divided among them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from nerv_jax.graph.run import Chunk
from nerv_jax.graph.wiring import Wiring
from nerv_jax.params.trees import is_key
from nerv_jax.train.objective import CheckedBatch

_AXIS = "batch"


class Devices:
    """Places arrays on the default device, or across all devices of all processes.

    Every process reads the same batches and takes its own slots from them.
    """

    def __init__(self, data_parallel: bool) -> None:
        self.count = jax.device_count() if data_parallel else 1
        self.spans_processes = data_parallel and jax.process_count() > 1
        self.everywhere: NamedSharding | None = None
        if self.count > 1:
            # `jax.make_mesh` refuses the cards of several machines, and one axis needs no layout.
            self._mesh = Mesh(np.array(jax.devices()), (_AXIS,), axis_types=(AxisType.Auto,))
            self.everywhere = NamedSharding(self._mesh, PartitionSpec())

    def private_copy(self, tree: Any) -> Any:
        """`tree` on every device, in buffers that may be donated."""
        if self.everywhere is None:
            return jax.device_put(jax.tree.map(_with_fixed_type, tree), may_alias=False)
        return jax.tree.map(lambda x: self._placed(x, PartitionSpec()), tree)

    def slots_for(self, batch: int) -> int:
        """`batch` rounded up so that every device gets as many slots."""
        return -(-batch // self.count) * self.count

    def spread(self, wiring: Wiring, data: CheckedBatch, lead: int) -> CheckedBatch:
        """Batches divided by slot; their arrays have `lead` axes before the usual ones."""
        if self.everywhere is None:
            return data
        chunk = data.chunk
        batch = chunk.present.shape[-1]
        frames = {marks.shape[lead:] for marks in chunk.flags.values()}

        def divided(array: Any, per_frame: bool) -> Any:
            axis = lead + per_frame
            widths = [(0, 0)] * array.ndim
            widths[axis] = (0, self.slots_for(batch) - batch)
            return self._placed(np.pad(array, widths), PartitionSpec(*[None] * axis, _AXIS))

        inputs = [
            None if x is None else divided(x, wiring.axis(end) is not None)
            for x, end in zip(chunk.inputs, wiring.inputs, strict=True)
        ]
        flags = {axis: divided(marks, True) for axis, marks in chunk.flags.items()}
        may_be_framed = data.layout.per_frame is not False
        targets = tuple(
            divided(y, may_be_framed and y.shape[lead : lead + 2] in frames) for y in data.targets
        )
        return CheckedBatch(
            Chunk(inputs, flags, divided(chunk.present, False)), targets, data.layout
        )

    def sent(self, data: CheckedBatch) -> CheckedBatch:
        """What `spread` gave, copied to the device once for many calls."""
        return data if self.everywhere else jax.device_put(data)

    def anyone(self, wish: bool) -> bool:
        """Whether any process has the wish, so that all of them act on it at the same step."""
        if not self.spans_processes:
            return wish
        return bool(multihost_utils.process_allgather(np.array(wish)).any())

    def of_first(self, number: float) -> float:
        """The first process's `number`, so that all decide alike."""
        if not self.spans_processes:
            return number
        return float(multihost_utils.broadcast_one_to_all(np.float32(number)))

    def _placed(self, value: Any, spec: PartitionSpec) -> jax.Array:
        if is_key(value):
            data = self._placed(jax.random.key_data(value), spec)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
        host = np.asarray(value, jnp.result_type(value))
        sharding = NamedSharding(self._mesh, spec)
        return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index].copy())


def _with_fixed_type(value: Any) -> Any:
    """A weak type would change in the first step, and so cost a second compilation."""
    if isinstance(value, jax.Array):
        return jnp.array(value, value.dtype) if jax.typeof(value).weak_type else value
    return np.array(value, jnp.result_type(value))
