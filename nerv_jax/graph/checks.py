"""Checks of inputs and flags, made before anything is compiled or run."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nerv_jax.errors import DataError, listing, nearest
from nerv_jax.graph.connections import INPUT, End, Feed
from nerv_jax.graph.padding import sequence_flags, unmasked
from nerv_jax.graph.run import Chunk
from nerv_jax.graph.schedule import Schedule
from nerv_jax.graph.wiring import TIME, Wiring
from nerv_jax.layers.base import Port, Whole
from nerv_jax.layers.distributions import Distribution
from nerv_jax.layers.losses import Loss
from nerv_jax.ops.borders import SEQ_END, SEQ_NORM, SEQ_START, UNLABELLED


def as_chunk(
    wiring: Wiring, schedule: Schedule, inputs: Sequence[Any], flags: Any, present: Any = None
) -> Chunk:
    """Checked inputs and flags by axis. Without flags every frame is real."""
    if len(inputs) > len(wiring.inputs):
        raise DataError(f"The network has {len(wiring.inputs)} inputs, but got {len(inputs)}.")
    arrays: list[Any] = [None] * len(wiring.inputs)
    for end in schedule.inputs:
        if end.port >= len(inputs) or inputs[end.port] is None:
            raise DataError(
                f"{end}, which feeds {_readers(wiring, end)}, is missing. Give it, or ask only "
                "for outputs that do not need it."
            )
        value = inputs[end.port]
        arrays[end.port] = value if isinstance(value, jax.Array) else unmasked(value)
    if flags is not None and not isinstance(flags, Mapping):
        flags = _with_free_labels(wiring, schedule, arrays, flags)
    by_axis = _flags_by_axis(wiring, schedule, arrays, flags)
    if present is None:
        first = schedule.inputs[0]
        slots = arrays[first.port].shape[1 if wiring.axis(first) else 0]
        present = _filled((slots,), np.True_)
    for axis, marks in by_axis.items():
        if marks.shape[1] != present.shape[0]:
            raise DataError(
                f"The axis {axis!r} has a batch of {marks.shape[1]}, but other inputs have "
                f"{present.shape[0]}."
            )
    for end in schedule.inputs:
        own = wiring.axis(end)
        _check_input(wiring, end, arrays[end.port], present if own is None else by_axis[own])
    _check_sequences(wiring, schedule, arrays, by_axis)
    return Chunk(arrays, by_axis, present)


def whole_sequence_layers(wiring: Wiring, schedule: Schedule) -> list[tuple[str, str, bool]]:
    """`(layer, axis, pools)` for each layer that must not see a sequence cut."""
    found = []
    for name in schedule.layers:
        layer, own = wiring.layers[name], wiring.axes[name]
        ports = layer.input_ports()
        for port, feed in zip(ports, wiring.feeds[name], strict=True):
            axis = wiring.axis(feed.source)
            if axis and (port.kind == "whole" or feed.initial or feed.delay < 0):
                found.append((name, axis, port.kind == "whole" or feed.initial is not None))
        pools_itself = layer.pools and all(port.kind != "whole" for port in ports)
        if own and (layer.reads_future or pools_itself):
            found.append((name, own, pools_itself))
    for feed in schedule.outputs:
        if feed.delay < 0 and (axis := wiring.axis(feed.source)):
            found.append((feed.source.layer, axis, False))
    return found


def check_whole(
    needs: Sequence[tuple[str, str, bool]], flags: Mapping[str, Any], *, continues: bool
) -> None:
    """Refuse cut sequences. Unless the chunk `continues` another, its first frames are starts."""
    for name, axis, pools in needs:
        if _traced(flags[axis]):
            continue
        marks = np.asarray(flags[axis])
        real = (marks & SEQ_NORM) != 0
        slots = np.flatnonzero(real.any(axis=0))
        first, last = real.argmax(axis=0)[slots], len(real) - 1 - real[::-1].argmax(axis=0)[slots]
        cut = marks[last, slots] & SEQ_END == 0
        if continues:
            cut |= marks[first, slots] & SEQ_START == 0
        if cut.any():
            raise DataError(
                f"Layer {name!r} {'pools' if pools else 'reads the future'}, so it takes whole "
                f"sequences, but the one in slot {slots[cut][0]} is cut. Use batch_sequences, or "
                "flag each sequence with SEQ_START and SEQ_END."
            )
        inner = np.where(real, marks, 0)
        inner[first, slots] &= SEQ_END
        inner[last, slots] &= SEQ_START
        if pools and (inner & (SEQ_START | SEQ_END)).any():
            raise DataError(
                f"Layer {name!r} works on one sequence a batch slot, but a slot holds several. "
                "Use batch_sequences."
            )


def _with_free_labels(wiring: Wiring, schedule: Schedule, arrays: list[Any], flags: Any) -> Any:
    """Flags by axis. Labels without flags of their own are `[batch, longest]`, and are turned."""
    by_axis = dict.fromkeys(map(wiring.axis, schedule.inputs), flags)
    for end in schedule.inputs:
        axis, readers = wiring.axis(end), wiring.readers[end]
        is_free = all(wiring.port(reader).axis for reader, _ in readers)
        if axis not in (None, TIME) and is_free and arrays[end.port].ndim == 2:
            slots, longest = arrays[end.port].shape
            arrays[end.port] = arrays[end.port].T
            by_axis[axis] = sequence_flags([longest] * slots, longest, slots)
    return by_axis


def _check_sequences(
    wiring: Wiring, schedule: Schedule, arrays: list[Any], flags: Mapping[str, Any]
) -> None:
    def known(feed: Feed) -> Any:
        is_given = feed.source.layer == INPUT and not feed.delay
        values = arrays[feed.source.port] if is_given else None
        return values, flags[str(wiring.axis(feed.source))]

    for name in schedule.layers:
        layer = wiring.layers[name]
        if not isinstance(layer, Loss) or any(p.kind != "whole" for p in layer.input_ports()):
            continue
        inputs = list(map(known, wiring.feeds[name]))
        if any(map(_traced, jax.tree.leaves(inputs))):
            continue
        try:
            layer.check_sequences([Whole(x, m & SEQ_NORM != 0) for x, m in jax.device_get(inputs)])
        except DataError as error:
            raise DataError(f"Layer {name!r}: {error}") from None


def _flags_by_axis(
    wiring: Wiring, schedule: Schedule, arrays: list[Any], flags: Any
) -> dict[str, Any]:
    by_axis: dict[str, Any] = {}
    for end in schedule.inputs:
        axis, shape = wiring.axis(end), arrays[end.port].shape
        if len(shape) < (2 if axis else 1) or 0 in shape[:2]:
            raise DataError(
                f"{end} has shape {list(shape)}, but needs "
                f"{'[time, batch, ...]' if axis else '[batch, ...]'} with at least one of each."
            )
        if axis and isinstance(flags, Mapping) and str(end) in flags:
            own = _as_flags(flags[str(end)])
            by_axis[axis] = _agreed(end, axis, by_axis.get(axis, own), own)
        if axis is None or axis in by_axis:
            continue
        if isinstance(flags, Mapping) and axis not in flags:
            raise DataError(f"There are no flags for the time axis {axis!r}.{nearest(axis, flags)}")
        marks = flags[axis] if isinstance(flags, Mapping) else flags
        by_axis[axis] = _filled(shape[:2], np.int8(SEQ_NORM)) if marks is None else _as_flags(marks)
    return by_axis


def _filled(shape: tuple[int, ...], value: np.generic) -> Any:
    """On the host, where it can be checked, unless `jax.export` has left a size free."""
    return (jnp if any(map(jax.export.is_symbolic_dim, shape)) else np).full(shape, value)


def _agreed(end: End, axis: str, earlier: Any, own: Any) -> Any:
    is_known = not _traced(earlier) and not _traced(own)
    if earlier.shape != own.shape or (is_known and ((earlier ^ own) & SEQ_NORM).any()):
        raise DataError(
            f"{end} lies on the time axis {axis!r} with an earlier input, but their sequences "
            "differ in length. If that is meant, give one an axis of its own, as with "
            'Network(..., axes={"<input>[1]": "source"}).'
        )
    return earlier | own


def _as_flags(marks: Any) -> Any:
    marks = marks if isinstance(marks, jax.Array) else np.asarray(marks)
    if marks.ndim != 2 or not jnp.issubdtype(marks.dtype, jnp.integer):
        raise DataError(
            f"Flags are integers [time, batch], not {marks.dtype}{list(marks.shape)}. "
            "Build them from SEQ_NORM, SEQ_START and SEQ_END."
        )
    return marks


def _check_input(wiring: Wiring, end: End, value: Any, marks: Any) -> None:
    rank = marks.ndim
    layout = "[time, batch" if rank == 2 else "[batch"
    if not (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool):
        raise DataError(f"{end} holds {value.dtype}. Give numbers; a Vocabulary encodes text.")
    if value.shape[:rank] != marks.shape or value.ndim > rank + 1:
        raise DataError(
            f"{end}, which feeds {_readers(wiring, end)}, has shape {list(value.shape)}, but "
            f"{layout}] is {list(marks.shape)}. Give one value a "
            + ("frame, with time first." if rank == 2 else "sequence (labels='sequence').")
            + " Flatten each to a vector." * (value.shape[:rank] == marks.shape)
        )
    given = value.shape[rank] if value.ndim > rank else 1
    for reader, _ in wiring.readers[end]:
        kind, width = wiring.port(reader).kind, wiring.port_width(reader)
        if width is None:
            continue
        is_real = isinstance(wiring.layers.get(reader.layer), Distribution)
        if given == 1 and (kind == "ids" or (kind == "target" and width > 1 and not is_real)):
            _check_ids(end, reader, value, marks, wiring.port(reader), width)
        elif kind == "ids" or given != width:
            wanted = f"ids {layout}]" if kind == "ids" else f"{layout}, {width}]"
            raise DataError(f"{end} has shape {list(value.shape)}, but {reader} takes {wanted}.")


def _check_ids(end: End, reader: End, value: Any, marks: Any, port: Port, classes: int) -> None:
    if _traced(value) or _traced(marks):
        return  # the kernels answer an id out of range with NaN
    ids, marks = np.asarray(value).reshape(marks.shape), np.asarray(marks)
    least, is_target = port.least_id, port.kind == "target"
    good = (ids >= least) & (ids < classes)
    if ids.dtype.kind == "f":
        good &= ids == np.floor(ids)
    if is_target and marks.dtype != bool:
        good |= marks & UNLABELLED != 0
    bad = ~good & (marks if marks.dtype == bool else marks & SEQ_NORM != 0)
    if bad.any():
        place = np.argwhere(bad)[0].tolist()
        raise DataError(
            f"The id {ids[tuple(place)]} at {place} of {end} is out of range: {reader} takes whole "
            f"numbers from {least} to {classes - 1}. Use the vocabulary that the network was "
            "built for." + " A label to skip is batch_sequences' ignore=." * is_target
        )


def _readers(wiring: Wiring, end: End) -> str:
    return listing(str(reader) for reader, _ in wiring.readers[end]) or "an initial value"


def _traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
