"""`Batch`: what one training step reads."""

import abc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from nerv_jax.data.picture import flags_html
from nerv_jax.errors import DataError
from nerv_jax.graph.connections import INPUT
from nerv_jax.graph.padding import sequence_flags, unmasked
from nerv_jax.graph.wiring import TIME
from nerv_jax.ops.borders import SEQ_NORM, UNLABELLED


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, init=False, eq=False)
class Batch:
    """One chunk of frames. The network's ports get the `inputs` and then the `targets`.

    Attributes:
        inputs: a tuple of time-major arrays, `[time, batch, dim]` or ids `[time, batch]`. One
            array may be given bare.
        targets: the same; a per-sequence target has no time axis.
        flags: `[time, batch]`, or a mapping to such from time axis or from `<input>[k]`. By default
            each slot holds one whole sequence.
        present: `[batch]`, false for a slot that only fills the batch up. By default all true.
    """

    inputs: tuple[Any, ...]
    targets: tuple[Any, ...]
    flags: Any
    present: Any
    # How `batch_sequences` laid the target out: as its `labels`, or "guessed" for numbers that were
    # taken for one a frame and may be a vector a sequence. It is no part of the pytree.
    layout: ClassVar[str | None] = None

    def __init__(self, inputs: Any, targets: Any = (), flags: Any = None, present: Any = None):
        inputs, targets = _arrays(inputs), _arrays(targets)
        if flags is None:
            if not inputs or inputs[0].ndim < 2:
                raise DataError("A batch needs inputs [time, batch] or [time, batch, dim].")
            steps, slots = inputs[0].shape[:2]
            flags = sequence_flags([steps] * slots, steps, slots)
        if isinstance(flags, Mapping):
            flags = {axis: _array(marks) for axis, marks in flags.items()}
        else:
            flags = _array(flags)
        if present is None:
            present = np.ones(jax.tree.leaves(flags)[0].shape[-1], bool)
        vars(self).update(inputs=inputs, targets=targets, flags=flags, present=_array(present))

    @property
    def mask(self) -> Any:
        """`[time, batch]`: the frames that count in the loss: real, and their label not ignored."""
        return (self.main_flags & SEQ_NORM != 0) & (self.main_flags & UNLABELLED == 0)

    @property
    def lengths(self) -> Any:
        """`[batch]`: the number of real frames in each slot."""
        return (self.main_flags & SEQ_NORM != 0).sum(axis=0)

    @property
    def flags_pack(self) -> np.ndarray:
        """`[time]`: the OR of each step's flags, NERV's `flagsPack`."""
        return np.bitwise_or.reduce(np.asarray(self.main_flags), axis=1)

    @property
    def main_flags(self) -> Any:
        """Those of the axis "time", or else of the last input that has its own."""
        if not isinstance(self.flags, dict):
            return self.flags
        ports = sorted(
            (key for key in self.flags if key.startswith(INPUT)), key=lambda k: (len(k), k)
        )
        return self.flags[TIME if TIME in self.flags else ports[-1] if ports else min(self.flags)]

    def with_layout(self, layout: str | None) -> "Batch":
        """This batch, marked."""
        vars(self)["layout"] = layout
        return self

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (self.inputs, self.targets, self.flags, self.present), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: tuple[Any, ...]) -> "Batch":
        batch = object.__new__(cls)
        vars(batch).update(zip(("inputs", "targets", "flags", "present"), leaves, strict=True))
        return batch

    def _repr_html_(self) -> str:
        return flags_html([self.flags])


class Batches(abc.ABC):
    """Data that can be gone through again, in an order that depends only on the epoch."""

    @abc.abstractmethod
    def epoch(self, number: int) -> Iterator[Batch]:
        """The batches of an epoch, counted from 0."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of batches in the first epoch."""

    def __iter__(self) -> Iterator[Batch]:
        return self.epoch(0)

    def _repr_html_(self) -> str:
        return flags_html(batch.flags for batch in self)


def as_batch(item: Any) -> Batch:
    """A `Batch`, or one made of a pair `(inputs, targets)`."""
    if isinstance(item, Batch):
        return item
    if isinstance(item, tuple) and len(item) == 2:
        return Batch(*item)
    raise DataError(
        f"The data holds a {type(item).__name__}, where a Batch or a pair (inputs, targets) is "
        "needed. chunk_stream, pack_sequences, batch_sequences and nerv_chunks make batches."
    )


def _arrays(values: Any) -> tuple[Any, ...]:
    if values is None:
        return ()
    is_ports = isinstance(values, tuple) or (
        isinstance(values, list) and all(getattr(value, "ndim", 0) for value in values)
    )
    return tuple(map(_array, values)) if is_ports else (_array(values),)


def _array(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else unmasked(value)
