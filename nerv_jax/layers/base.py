"""The layer protocol: ports, parameters, and one method that computes."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import jax
from jax import Array

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import WiringError, check_count, nearest
from nerv_jax.layers.initialisers import Initializer, by_fan_in, uniform
from nerv_jax.ops.borders import Borders

Params = Mapping[str, Array]
Outputs = Array | Sequence[Array]


class Port(NamedTuple):
    """One input or output of a layer.

    Attributes:
        name: the port also answers to `layer.name`.
        width: the size of the last axis. All ports of a layer that leave it None share one
            width, which the network works out.
        kind: what an input takes. "values": arrays `[..., width]`. "ids": integers `[...]` below
            `width`. "target": either, per frame or per sequence as the layer's other inputs are.
            "whole": a `Whole` of all the frames on the source's time axis.
        least_id: the lowest id that is not refused.
        axis: the time axis of a network input that feeds this port alone, unless it is declared.
    """

    name: str
    width: int | None = None
    kind: Literal["values", "ids", "target", "whole"] = "values"
    least_id: int = 0
    axis: str | None = None


class Whole(NamedTuple):
    """All frames of one sequence a slot: `values[time, batch, dim]` and `valid[time, batch]`."""

    values: Array
    valid: Array


class Param(NamedTuple):
    """A parameter's shape, its initialiser `(key, shape) -> array`, and whether it trains."""

    shape: tuple[int, ...]
    init: Initializer = by_fan_in
    trainable: bool = True
    may_be_flat: bool = False  # for values from a file that holds no shapes


@dataclass(frozen=True)
class Context:
    """What a layer may know about the run.

    Attributes:
        key: a random key for this layer and these frames; None unless training.
        chunk_key: the same at every step of a chunk, also inside a cycle.
        borders: masks `[time, batch]` for a `SequenceLayer`; None for other layers.
        clip_errors: the limit on errors that flow back through time, if any.
    """

    tuning: Tuning = field(default_factory=Tuning)
    key: Array | None = None
    chunk_key: Array | None = None
    borders: Borders | None = None
    clip_errors: float | None = None

    @property
    def frames(self) -> Borders:
        """`borders`, for a `SequenceLayer`, which always has them."""
        assert self.borders is not None
        return self.borders

    def fold_in(self, number: int | Array) -> "Context":
        """A context with other random keys, for a part of a layer."""
        if self.key is None or self.chunk_key is None:
            return self
        key, chunk_key = (jax.random.fold_in(k, number) for k in (self.key, self.chunk_key))
        return dataclasses.replace(self, key=key, chunk_key=chunk_key)


@dataclass(frozen=True)
class Layer:
    """A function of each frame, or of each sequence. Subclass it as a frozen dataclass.

    Attributes:
        ids: slot to parameter id, where it is not `<layer name>.<slot>`. Two layers share a
            parameter by naming the same id.
        init_scale: if given, every parameter is drawn from ±`init_scale`.
    """

    ids: Mapping[str, str] | tuple[tuple[str, str], ...] = field(default=(), kw_only=True)
    init_scale: float | None = field(default=None, kw_only=True)

    # True promises finite values and gradients for all finite inputs, and saves masking padding.
    finite: ClassVar[bool] = False

    def __post_init__(self) -> None:
        # Tuples keep a layer immutable and hashable, whatever the caller passed.
        object.__setattr__(self, "ids", tuple(sorted(dict(self.ids).items())))
        for item in dataclasses.fields(self):
            if isinstance(value := getattr(self, item.name), list):
                object.__setattr__(self, item.name, _as_tuples(value))
        for port in (*self.input_ports(), *self.output_ports()):
            if port.width is not None:
                check_count(f"The width of {type(self).__name__}'s {port.name!r}", port.width)

    def input_ports(self) -> Sequence[Port]:
        """By default one port, of any width."""
        return [Port("input")]

    def output_ports(self) -> Sequence[Port]:
        """By default one port, as wide as the input."""
        return [Port("output")]

    def param_specs(self) -> Mapping[str, Param]:
        """Slot name to `Param`; by default none."""
        return {}

    def apply(self, params: Params, inputs: Sequence[Any], context: Context) -> Outputs:
        """One array a port, from `params` by slot and inputs `[(time,) batch, dim]`."""
        raise NotImplementedError(f"{type(self).__name__} must define apply().")

    def param_ids(self, name: str) -> dict[str, str]:
        """Slot to parameter id, when the layer is called `name`."""
        slots, bound = self.param_specs(), dict(self.ids)
        for slot in bound.keys() - slots.keys():
            raise WiringError(f"Layer {name!r} has no parameter {slot!r}.{nearest(slot, slots)}")
        return {slot: bound.get(slot, f"{name}.{slot}") for slot in slots}

    def scaled_specs(self) -> Mapping[str, Param]:
        """`param_specs` with `init_scale` applied."""
        if self.init_scale is None:
            return self.param_specs()
        draw = uniform(self.init_scale)
        return {slot: spec._replace(init=draw) for slot, spec in self.param_specs().items()}

    def run(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[list[Array], Any]:
        """The outputs as a list, and the new state, for a layer of either kind."""
        return as_list(self.apply(params, inputs, context)), state

    def initial_state(self, params: Params, batch: int) -> Any:
        """The state at the start of a sequence: a pytree of `[batch, ...]`, or None."""
        return None

    @property
    def reads_past(self) -> bool:
        """Whether an output depends on earlier frames."""
        return False

    @property
    def reads_future(self) -> bool:
        """Whether an output depends on later frames, so that sequences must come whole."""
        return False

    @property
    def pools(self) -> bool:
        """Whether the layer needs one whole sequence in each batch slot."""
        return any(port.kind == "whole" for port in self.input_ports())


@dataclass(frozen=True)
class SequenceLayer(Layer):
    """A layer that looks across frames, and so must respect `context.borders` itself."""

    @property
    def reads_past(self) -> bool:
        return True

    def scan(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[Outputs, Any]:
        """Outputs `[time, batch, dim]` and the state for the next chunk.

        Padding frames hold arbitrary finite values, and may in the outputs too.
        """
        raise NotImplementedError(f"{type(self).__name__} must define scan().")

    def run(
        self, params: Params, inputs: Sequence[Any], state: Any, context: Context
    ) -> tuple[list[Array], Any]:
        outputs, state = self.scan(params, inputs, state, context)
        return as_list(outputs), state


class DimWide(Layer):
    """Base of layers with a field `dim`: by default one input and one output of that width."""

    dim: Any

    def input_ports(self) -> Sequence[Port]:
        return [Port("input", self.dim)]

    def output_ports(self) -> Sequence[Port]:
        return [Port("output", self.dim)]


def as_list(outputs: Outputs) -> list[Array]:
    """A layer's result as one array a port."""
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]  # type: ignore[list-item]


def numbered(name: str, widths: Sequence[int | None]) -> list[Port]:
    """Ports `name1`, `name2`, ...; a single one is just `name`."""
    if len(widths) == 1:
        return [Port(name, widths[0])]
    return [Port(f"{name}{number}", width) for number, width in enumerate(widths, start=1)]


def as_widths(widths: int | Sequence[int]) -> tuple[int, ...]:
    """One width or several, as a tuple."""
    return tuple(widths) if isinstance(widths, Sequence) else (widths,)


def _as_tuples(value: Any) -> Any:
    return tuple(_as_tuples(item) for item in value) if isinstance(value, list) else value
