"""`Network`: named layers and time-delayed connections."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax
from jax import Array

from nerv_jax.compiler.cached import CachedJit
from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import (
    DataError,
    FormatError,
    MissingKeyError,
    NervWarning,
    WiringError,
    check_kind,
    check_version,
    listing,
    nearest,
)
from nerv_jax.graph import checks, schedule
from nerv_jax.graph.connections import INPUT, OUTPUT, Connection, as_connection
from nerv_jax.graph.execution import execute
from nerv_jax.graph.nested import as_layer
from nerv_jax.graph.outputs import check_logits
from nerv_jax.graph.param_checks import (
    check_all_read,
    check_not_renamed,
    check_param,
    needed_params,
)
from nerv_jax.graph.picture import network_html
from nerv_jax.graph.planned import Planned
from nerv_jax.graph.pooled_frames import check_pooled_frames
from nerv_jax.graph.run import Carry, Chunk, name_number
from nerv_jax.graph.schedule import Schedule
from nerv_jax.graph.wiring import Axis, Wiring
from nerv_jax.layers.base import Context, Layer, Params
from nerv_jax.layers.initialisers import folded
from nerv_jax.layers.losses import LossOfLogits
from nerv_jax.layers.pooling import Pool
from nerv_jax.layers.registry import from_json, register, to_json
from nerv_jax.params.placement import DEVICE
from nerv_jax.params.repo import ParamRepo

_VERSION = 1


@register("Network")
class Network(Planned):
    """An immutable graph of layers, checked when it is built.

    Args:
        layers: name to layer. A `Network` may be a layer.
        connections: `(source, target)`, with a delay and then an initial value if wanted. A port
            is `name[k]` from 1, `name` for port 1, or `name.port`. `<input>[k]` and
            `<output>[k]` are the network's own.
        axes: for an input that is not per frame on the axis "time": the name of another time
            axis, or None for one value a sequence, such as `{"<input>[2]": "source"}`.
    """

    # Why no new run is trained from it. A config's graph is built anyway, as a run may hold it.
    objection: str | None = None
    # Ids that it was stored with and does not read. What was stored keeps its meaning.
    stored_unread: Sequence[str] = ()

    def __init__(
        self,
        layers: Mapping[str, "Layer | Network"],
        connections: Iterable[Sequence[Any]],
        axes: Mapping[str, Axis] | None = None,
    ) -> None:
        for name in layers:
            if not isinstance(name, str) or name in ("", INPUT, OUTPUT):
                raise WiringError(f"{name!r} cannot name a layer. Choose another name.")
        self._layers = {name: as_layer(layer, name) for name, layer in layers.items()}
        self._connections = tuple(map(as_connection, connections))
        self._axes = dict(axes or {})
        super().__init__(Wiring(self.layers, self._connections, self._axes))
        check_pooled_frames(self._wiring)
        check_logits(self)
        self._compiled = CachedJit(self._execute, static=2)

    @property
    def layers(self) -> Mapping[str, Layer]:
        """The layers by name."""
        return MappingProxyType(self._layers)

    @property
    def connections(self) -> tuple[Connection, ...]:
        """The connections as `(source, target, delay, initial)`."""
        return self._connections

    @property
    def axes(self) -> Mapping[str, Axis]:
        """The `axes` that the network was built with."""
        return MappingProxyType(self._axes)

    @property
    def param_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter, by id."""
        return {id: spec.shape for id, spec in sorted(self._wiring.params.items())}

    def init(self, key: Array, params: Mapping[str, Array] | None = None) -> ParamRepo:
        """Parameters on the device: those in `params`, and the others drawn with `key`.

        A parameter's values depend on `key` and its id only. A given id that the network does
        not use is left out, with a warning; it is refused if one of its shape would be drawn, or
        if it is named after one of the network's layers.
        """
        check_kind("key", key, jax.Array, "a random key, such as jax.random.key(0)")
        given = params if isinstance(params, ParamRepo) else ParamRepo(params or {})
        specs = self._wiring.params
        if unused := [id for id in given if id not in specs]:
            lacking = [id for id in specs if id not in given]
            hint = nearest(unused[0], lacking) if lacking else ""
            if len(unused) == len(given):
                raise MissingKeyError(f"The network has none of {listing(unused)}.{hint}")
            check_not_renamed(
                {id: given[id].shape for id in unused}, {id: specs[id].shape for id in lacking}
            )
            check_all_read(self._wiring, unused, self.stored_unread)
            message = f"The network does not use {listing(unused)}, which it leaves out.{hint}"
            warnings.warn(message, NervWarning, stacklevel=2)
            given = given.remove(unused)
        for id, value in given.items():
            check_param(self._wiring, id, value)
        drawn = {
            id: spec.init(folded(key, name_number(id)), spec.shape)
            for id, spec in specs.items()
            if id not in given
        }
        return ParamRepo.merge([given.to(DEVICE), ParamRepo(drawn).to(DEVICE)])

    def apply(
        self,
        params: Params,
        inputs: Sequence[Any],
        carry: Carry | None = None,
        flags: Any = None,
        key: Array | None = None,
        *,
        outputs: Sequence[str] | None = None,
        tuning: Tuning | None = None,
    ) -> tuple[list[Array], Carry]:
        """Run one chunk, and return a list of outputs and the carry for the next chunk.

        Args:
            inputs: one array a port: `[time, batch, dim]`, or integer ids `[time, batch]`.
                A per-sequence input has no time axis.
            carry: from the chunk before; None starts every sequence afresh.
            flags: `[time, batch]`, or a mapping to such from time axis or from `<input>[k]`. None
                means that every frame is real. Outputs are zero on padding.
            key: turns dropout on.
            outputs: ports to return in place of `<output>`. Only what they need is run.
            tuning: overrides the choice of kernels. Products are in float32 by default.
        """
        check_kind("tuning", tuning, Tuning | None, "a Tuning, such as Tuning(reference=True)")
        tuning = tuning or Tuning()
        plan = self.plan(outputs, tuning)
        inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
        chunk = checks.as_chunk(self._wiring, plan, inputs, flags)
        if flags is not None or carry is not None:
            needs = checks.whole_sequence_layers(self._wiring, plan)
            checks.check_whole(needs, chunk.flags, continues=carry is not None)
        _check_carry(carry, chunk.present.shape[0])
        own = needed_params(self._wiring, plan.layers, params)
        return self._compiled(plan, tuning, own, chunk, carry, key)

    def schedule(self, outputs: Sequence[str] | None = None) -> str:
        """The order of work, a line a stage."""
        return "\n".join(schedule.describe(self._wiring, self.plan(outputs)))

    def to_dict(self) -> dict[str, Any]:
        """JSON data for `from_dict`. A layer that is not registered is refused."""
        return {
            "version": _VERSION,
            "layers": {name: to_json(layer, name) for name, layer in self._layers.items()},
            # Writers of JSON may sort keys, and order decides who initialises a shared parameter.
            "order": list(self._layers),
            "connections": [list(connection) for connection in self._connections],
            "axes": dict(self._axes),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Network":
        """The network that `to_dict` described."""
        try:
            check_version("The network", data.get("version", _VERSION), _VERSION)
            layers = {name: data["layers"][name] for name in data.get("order", data["layers"])}
            connections, axes = list(data["connections"]), dict(data.get("axes", {}))
        except (KeyError, TypeError, AttributeError) as error:
            raise FormatError(
                f"This is no description of a network ({error!r}): it needs 'layers' and "
                "'connections'."
            ) from None
        built = {name: from_json(layer, name) for name, layer in layers.items()}
        for name, layer in built.items():  # what was stored keeps its meaning
            if isinstance(layer, Pool | LossOfLogits):
                built[name] = dataclasses.replace(layer, literal=True)
        return cls(built, connections, axes)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Network):
            return NotImplemented
        mine, theirs = self._wiring, other._wiring
        return (self._layers, mine.feeds, mine.axes) == (other._layers, theirs.feeds, theirs.axes)

    def __hash__(self) -> int:
        return hash(frozenset(self._layers))

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self._layers, self._connections, self._axes)

    def __repr__(self) -> str:
        return f"Network({len(self._layers)} layers)\n{self.schedule()}"

    def _repr_html_(self) -> str:
        return network_html(self._wiring)

    def _execute(
        self,
        plan: Schedule,
        tuning: Tuning,
        params: Params,
        chunk: Chunk,
        carry: Carry | None,
        key: Array | None,
    ) -> tuple[list[Array], Carry]:
        context = Context(tuning, key, key)
        return tuning.compute(lambda: execute(self._wiring, plan, params, chunk, carry, context))


def _check_carry(carry: Any, batch: int) -> None:
    if carry is None:
        return
    if not isinstance(carry, Carry):
        raise DataError("carry must be what an earlier apply() returned, or None.")
    for leaf in jax.tree.leaves(carry):
        if leaf.shape[0] != batch:
            raise DataError(
                f"The carry is for a batch of {leaf.shape[0]}, and the inputs are a batch of "
                f"{batch}. Pass carry=None to start afresh."
            )
