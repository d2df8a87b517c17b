"""Runs one step of a cell in PyTorch, and writes down its operations.

This is done at every call, and compiled code is found by the tape. So no change to the cell, be it
of an attribute, a global or a hook, can leave a stale trace behind.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import torch
from jax.extend import source_info_util
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode

from nerv_jax.compiler.sources import user_line
from nerv_jax.torch import rules
from nerv_jax.torch.memory import Place, overlap, storage
from nerv_jax.torch.tape import Backward, Entry, Name, Note, Tape, jax_type, refusal

_PYTORCH = f"{Path(torch.__file__).parent}/"
NO_READING = "Keep the value in a tensor, and choose with torch.where."
_OUT_OF_PLACE = "Compute a new tensor instead."
# Their backward does more than compute gradients.
_UNTRACEABLE = {
    "BackwardHookFunctionBackward": "has a module with a backward hook",
    "CheckpointFunctionBackward": "uses a reentrant checkpoint",
}


def here() -> str:
    """The user's line. PyTorch's own are left out, wherever it is installed."""
    traceback: Any = source_info_util.current().traceback
    others = [frame for frame in traceback.frames if not frame.file_name.startswith(_PYTORCH)]
    return user_line(SimpleNamespace(frames=others)) or "The cell"


@dataclasses.dataclass(slots=True)
class _Known:
    """A tensor of the trace. It is kept alive, so that no other gets its id or its storage.

    Attributes:
        writes: how many of the writes to its storage `name` has seen.
        attached: its name with the gradient of the `autograd.Function` that made it.
    """

    tensor: Any
    name: Name
    storage: int
    writes: int
    is_captured: bool = False
    attached: Name | None = None


class _Write(NamedTuple):
    tensor: Any
    name: Name
    place: Place


class _Operator(NamedTuple):
    """`rule` is its key in the table of rules, if it has one."""

    name: str
    rule: str | None
    writes: bool
    is_random: bool


@functools.cache
def _operator(function: Any) -> _Operator:
    name, tags = function.overloadpacket.__name__, function.tags
    rule = next((key for key in (name, name.removesuffix("_")) if key in rules.RULES), None)
    is_odd = any(x.is_out for x in function._schema.arguments) or str(function) == "aten.view.dtype"
    return _Operator(
        str(function),
        None if is_odd or function.namespace != "aten" else rule,
        function._schema.is_mutable and torch.Tag.inplace_view not in tags,
        torch.Tag.nondeterministic_seeded in tags and "attention" not in name,
    )


class Recording(TorchDispatchMode):
    """A cell's tape, and the values that it names at this call.

    Args:
        changing: the buffers that an earlier recording saw written. With them, notes are taken.
    """

    def __init__(self, changing: Sequence[Any] | None = None) -> None:
        super().__init__()
        self.tape = Tape()
        self.captured: dict[Name, Any] = {}
        self.buffers: list[Any] = []
        self.numbers: list[float] = []
        self.output_structure: Any = None
        self._takes_notes = changing is not None
        self._changing = set(map(storage, changing or ()))
        self._entries, self._count = self.tape.entries, 0
        self._known: dict[int, _Known] = {}
        self._varying: set[Name] = set()
        self._is_own: dict[int, bool] = {}  # by storage: whether the step made it
        self._writes: dict[int, list[_Write]] = defaultdict(list)
        self._originals: dict[int, tuple[_Known, Any]] = {}
        self._overwritten: dict[tuple[Any, int], Name] = {}
        self._functions: list[tuple[Any, list[Any], Backward]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import PyTorch's compiler, which takes seconds

    def take(self, cell: Callable[..., Any], carry: Any, xs: Any) -> "Recording":
        """Record the first step. The caller's tensors and the cell's buffers stay as they are."""
        tape, wants = self.tape, torch.is_grad_enabled()
        carry = jax.tree.map(lambda x: self._given(x.detach(), wants, tape.carried), carry)
        frame = jax.tree.map(
            lambda x: self._given(x.detach()[0], wants and x.requires_grad, tape.frames), xs
        )
        structure = jax.tree.structure(carry)
        keeps_casts = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # or only a first recording would see the casts
        try:
            with self:
                result = cell(carry, frame)
            states, outputs = self._checked(result, structure)
            tape.next_carried, tape.outputs = (list(map(self._read, x)) for x in (states, outputs))
            self._carry_buffers()
            tape.differentiable = [x.requires_grad for x in (*states, *self.buffers, *outputs)]
            functions, self._functions = self._functions, []
            for function in functions:
                self._take_backward(*function)
        finally:
            torch.set_autocast_cache_enabled(keeps_casts)
            for known, original in self._originals.values():
                known.tensor.detach().copy_(original)
        tape.captured = list(self.captured)
        for name, tensor in self.captured.items():
            tape.kinds[name] = tuple(tensor.shape), tensor.dtype, wants and tensor.requires_grad
        return self

    def varies(self, tensor: Any) -> bool:
        """Whether it may differ from step to step."""
        known = self._known.get(id(tensor))
        if storage(tensor) in self._changing or known is None:
            return storage(tensor) in self._changing
        names = [known.name, *(write.name for write in self._writes.get(known.storage, ()))]
        return not self._varying.isdisjoint(names)

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        operator, keywords = _operator(function), keywords or {}
        if operator.rule is None:
            return self._without_rule(function, arguments, keywords)
        if operator.rule == "detach":
            given = [self._current(arguments[0]).name]
        else:
            given = list(map(self._named, arguments))
        if operator.rule in rules.WITH_NUMBERS and type(given[1]) is float:
            given[1] = self._number(given[1])
        options = {key: self._named(x) for key, x in keywords.items() if key not in rules.IGNORED}
        written = [arguments[0]] if operator.writes else []
        if operator.rule == "native_batch_norm" and arguments[5] and arguments[3] is not None:
            written = list(arguments[3:5])  # its schema does not own up to the running statistics
        for tensor in written:
            self._before_write(tensor, arguments if operator.writes else ())
        result = function(*arguments, **keywords)
        if operator.rule == "lift_fresh":  # a constant, which the cell is free to write to
            result = result.clone()
        tensors = list(result) if isinstance(result, tuple | list) else [result]
        tensors += [] if operator.writes else written
        if operator.is_random:
            options["noise"] = self._noise(operator.rule, result, options)
        names = self._emit(operator.rule, given, options, tensors, torch.is_grad_enabled())
        if self._takes_notes and operator.rule in rules.COMPARISONS:
            common = jax_type(torch.result_type(*arguments[:2]))
            self.tape.notes[names[0]] = self.tape.notes[names[0]]._replace(common=common)
        for tensor, name in zip(tensors, names, strict=True):
            if any(tensor is target for target in written):
                self._writes[storage(tensor)].append(_Write(tensor, name, Place.of(tensor)))
            self._know(tensor, name)
        return result

    def _without_rule(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """What is the same at every step needs none: PyTorch computes and differentiates it."""
        with self:  # in inference mode, composite operations arrive whole
            if (result := function.decompose(*arguments, **keywords)) is not NotImplemented:
                return result
        operator = _operator(function)
        given = _tensors([*arguments, *keywords.values()])
        if operator.writes or operator.is_random or any(map(self.varies, given)):
            if torch.Tag.data_dependent_output in function.tags:
                raise refusal(here(), "reads a tensor's value into Python", NO_READING)
            repair = "Write it with other operations, or do it outside the loop."
            raise refusal(here(), f"uses {operator.name}", repair)
        result = function(*arguments, **keywords)
        for tensor in _tensors([result]):
            self._capture(tensor)
        return result

    def _name(self, is_varying: bool = False) -> Name:
        self._count += 1
        name = Name(self._count)
        if is_varying:
            self._varying.add(name)
        return name

    def _know(self, tensor: Any, name: Name, is_captured: bool = False) -> _Known:
        where = storage(tensor)
        self._is_own.setdefault(where, not is_captured)
        seen = 0 if is_captured else len(self._writes.get(where, ()))
        known = self._known[id(tensor)] = _Known(tensor, name, where, seen, is_captured)
        return known

    def _given(self, tensor: Any, wants_gradient: bool, names: list[Name]) -> Any:
        """A copy that is no leaf, since the cell may write to it."""
        wants_gradient &= tensor.is_floating_point()
        copy = tensor.clone(memory_format=torch.contiguous_format)
        copy = copy.requires_grad_().clone() if wants_gradient else copy
        names.append(self._know(copy, self._name(True)).name)
        self.tape.kinds[names[-1]] = tuple(copy.shape), copy.dtype, wants_gradient
        return copy

    def _capture(self, tensor: Any) -> _Known:
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise refusal(here(), "reads a tensor that is sparse or not on the CPU", "Convert it.")
        name = self._name(storage(tensor) in self._changing)
        self.captured[name] = tensor
        return self._know(tensor, name, is_captured=True)

    def _number(self, value: float) -> Name:
        """An input, so that a rate or a temperature can change with no compiling."""
        self.numbers.append(value)
        self.tape.numbers.append(self._name())
        return self.tape.numbers[-1]

    def _noise(self, rule: str, result: Any, options: dict[str, Any]) -> Name:
        if options.pop("generator", None) is not None:
            raise refusal(here(), "has a generator of its own", "Pass the random numbers in xs.")
        dtype = result.dtype if rule.startswith("rand") else torch.float32
        name = self._name(True)
        self.tape.noise[name] = rules.DRAWS[rule], tuple(result.shape), dtype
        return name

    def _emit(
        self, operation: str, given: list[Any], options: Any, like: Sequence[Any], is_tracked: bool
    ) -> list[Name]:
        """Names for the results of an entry, which have the shapes and types of `like`."""
        flat = (x for own in given for x in (own if type(own) is list else (own,)))
        is_varying = "noise" in options or any(type(x) is Name and x in self._varying for x in flat)
        names = [self._name(is_varying) for _ in like]
        self._entries.append(Entry(operation, given, options, names, is_tracked))
        if self._takes_notes:
            kinds = [(tuple(tensor.shape), jax_type(tensor.dtype)) for tensor in like]
            self.tape.notes[names[0]] = Note(here(), kinds)
        return names

    def _named(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self._read(argument)
        return list(map(self._named, argument)) if isinstance(argument, list | tuple) else argument

    def _read(self, tensor: Any) -> Name:
        known = self._current(tensor)
        is_forward = self._entries is self.tape.entries
        if not is_forward or known.is_captured:
            return known.name
        if known.attached is None and isinstance(tensor.grad_fn, BackwardCFunction):
            self._attach(tensor.grad_fn)
        return known.attached or known.name

    def _current(self, tensor: Any) -> _Known:
        """With all that was written to its storage through other tensors."""
        known = self._known.get(id(tensor))
        if known is None:
            if storage(tensor) and self._is_own.get(storage(tensor)):
                raise refusal(here(), "shares memory behind PyTorch's back", _OUT_OF_PLACE)
            known = self._capture(tensor)
        for write in self._writes.get(known.storage, ())[known.writes :]:
            known.writes += 1
            if not overlap(place := Place.of(tensor), write.place):
                continue
            if tensor.requires_grad and _base(tensor) is not _base(write.tensor):
                raise refusal(
                    here(), "reads what was changed through .data or detach()", _OUT_OF_PLACE
                )
            given = [known.attached or known.name, write.name, place, write.place]
            (known.name,) = self._emit("overlaid", given, {}, [tensor], tensor.requires_grad)
            known.attached = None
        return known

    def _before_write(self, tensor: Any, sources: Sequence[Any]) -> None:
        where, is_tracked = storage(tensor), torch.is_grad_enabled()
        if tensor.requires_grad and not is_tracked:
            raise refusal(here(), "changes a tensor in place, unseen by autograd", _OUT_OF_PLACE)
        if tensor.requires_grad:
            self._overwritten[tensor.grad_fn, tensor.output_nr] = self._read(tensor)
        if not where or self._is_own[where]:
            return
        owner = next(x for x in self.captured.values() if storage(x) == where)
        if owner.requires_grad or (is_tracked and any(x.requires_grad for x in _tensors(sources))):
            repair = "Put it in the carry, or make it a buffer and write under torch.no_grad()."
            raise refusal(here(), "writes to a tensor from outside, with gradients", repair)
        if where not in self._originals:
            self._originals[where] = self._known[id(owner)], owner.clone()

    def _carry_buffers(self) -> None:
        """What the step writes outside itself, such as running statistics, is carried too."""
        for where in self._originals:
            name, *others = (name for name, x in self.captured.items() if storage(x) == where)
            if others:
                raise refusal(here(), "writes to memory that two buffers share", "Clone them.")
            buffer = self.captured.pop(name)
            self.buffers.append(buffer)
            self.tape.carried.append(name)
            self.tape.kinds[name] = tuple(buffer.shape), buffer.dtype, False
            self.tape.next_carried.append(self._read(buffer))

    def _attach(self, node: Any) -> None:
        """Give the results of an `autograd.Function` its backward, which is recorded later."""
        if node.name() in _UNTRACEABLE:
            raise refusal(here(), _UNTRACEABLE[node.name()], "Use an autograd.Function instead.")
        inputs = [self._source(*edge) for edge in node.next_functions if edge[0] is not None]
        results = [known for known in self._known.values() if known.tensor.grad_fn is node]
        tensors, backward = [known.tensor for known in results], Backward([], [], [])
        given = [[known.name for known in results], inputs, backward]
        for known, name in zip(
            results, self._emit("function", given, {}, tensors, True), strict=True
        ):
            known.attached = name
        self._functions.append((node, [(x.output_nr, x.detach()) for x in tensors], backward))

    def _source(self, node: Any, number: int) -> Name:
        """The value at the end of an edge of autograd's graph."""
        if hasattr(node, "variable"):
            return self._read(node.variable)
        if (node, number) in self._overwritten:
            return self._overwritten[node, number]
        for known in self._known.values():
            if known.tensor.grad_fn is node and known.tensor.output_nr == number:
                return self._read(known.tensor)
        cause = "gives an autograd.Function a tensor that cannot be followed"
        raise refusal(here(), cause, "Give it a clone().")

    def _take_backward(self, node: Any, results: list[Any], backward: Backward) -> None:
        self._entries = backward.entries
        errors = [torch.zeros(kind.shape, dtype=kind.dtype) for kind in node._input_metadata]
        for number, like in results:
            errors[number] = torch.ones_like(like, memory_format=torch.contiguous_format)
            backward.errors.append(self._know(errors[number], self._name(True)).name)
        with torch.no_grad(), self:
            found = node.apply(*errors)
        found = found if isinstance(found, tuple) else (found,)
        for gradient, is_needed in zip(found, node.needs_input_grad, strict=False):
            if is_needed:
                backward.gradients.append(None if gradient is None else self._read(gradient))

    def _checked(self, result: Any, structure: Any) -> tuple[list[Any], list[Any]]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            repair = "Wrap PyTorch's own cells: lambda h, x: (h := cell(x, h), h)."
            raise refusal(here(), "does not return a pair (carry, y)", repair)
        (states, returned), (outputs, self.output_structure) = map(jax.tree.flatten, result)
        if odd := [x for x in (*states, *outputs) if not isinstance(x, torch.Tensor)]:
            raise refusal(here(), f"returns a {type(odd[0]).__name__}", "Return tensors or None.")
        before = [self.tape.kinds[name][:2] for name in self.tape.carried]
        after = [(tuple(x.shape), x.dtype) for x in states]
        if returned != structure or before != after:
            change = (before, after) if returned == structure else (structure, returned)
            cause = "turns a carry of {} into one of {}".format(*change)
            raise refusal(here(), cause, "Begin with a carry like the one that it returns.")
        return states, outputs


def _tensors(values: Sequence[Any]) -> list[Any]:
    flat = (x for own in values for x in (own if isinstance(own, list | tuple) else (own,)))
    return [x for x in flat if isinstance(x, torch.Tensor)]


def _base(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base
