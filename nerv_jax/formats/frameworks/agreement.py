"""Whether our network computes what their model does, as far as the source tells."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NoReturn

from nerv_jax import layers
from nerv_jax.errors import ParamError
from nerv_jax.formats.flow import CELL, CODE, HOOK, INPUT, PICKS, WEIGHTS, Flow, Step
from nerv_jax.formats.frameworks.exclusions import Exclusions
from nerv_jax.formats.frameworks.layouts import Module
from nerv_jax.formats.frameworks.matching import Part
from nerv_jax.formats.frameworks.our_flow import LOSS_OF_LOGITS
from nerv_jax.formats.keras.wiring import activation_name

_UNCHECKED = "strict=False takes the weights without this check."
_IN_ANY_ORDER = ("sum", "product", "average")
_Pair = tuple[Step, Step]  # ours and theirs


def check_settings(part: Part, module: Module, *, strict: bool) -> None:
    """Refuse a setting that differs; if `strict`, also one that is unknown or only presumed."""
    if part.kind == "Conv1d":
        _check_convolution(part, module, strict=strict)
    for name, ours in part.settings.items() if part.kind != "Conv1d" else ():
        theirs = module.settings.get(name, ours)
        if not _equal(name, ours, theirs):
            can_change = part.kind in ("RNN", "LayerNorm")
            raise ParamError(
                f"{module.title} has {name}={theirs!r} and our {part.name!r} has {ours!r}, so "
                "their outputs would differ. "
                + (
                    "Give the layer that value."
                    if can_change
                    else "Write it as a layers.Recurrent."
                )
            )
        usual = module.defaults.get(name, ours)
        is_chosen = name == "epsilon" and ours != layers.LayerNorm.epsilon
        if strict and name not in module.settings and not is_chosen and ours != usual:
            raise ParamError(
                f"The source does not tell the {name} of {module.title}. The default of the "
                f"program that wrote it is {usual!r}, and our {part.name!r} has {ours!r}. Make "
                f"ours agree, or give the whole model. If it has {ours!r}, {_UNCHECKED}"
            )
    if strict and (unknown := module.settings.get("unknown")):
        raise ParamError(
            f"{module.title} has {', '.join(unknown)}, which our {part.name!r} is not known to "
            f"compute. If the outputs do not depend on it, {_UNCHECKED}"
        )


def _check_convolution(part: Part, module: Module, *, strict: bool) -> None:
    for name in ("stride", "groups", "dilation"):
        ours = part.settings[name]
        theirs = module.settings.get(name, ours)
        if theirs != ours and (name != "dilation" or part.shapes["weight"][0] > 1):
            repair = "Give the layer that value."
            if name == "stride":
                repair = "Our layers give a frame for each frame; onnx_model takes a whole graph."
            raise ParamError(
                f"{module.title} has {name}={theirs!r} and our {part.name!r} has {ours!r}, so "
                f"their outputs would differ. {repair}"
            )
    ours, reach = part.settings["padding"], sum(part.settings["padding"])
    named = {"causal": (reach, 0), "same": (reach // 2, reach - reach // 2), "valid": (0, 0)}
    theirs = module.settings.get("padding") or ours
    theirs = named.get(theirs, theirs) if isinstance(theirs, str) else tuple(theirs)
    theirs = (theirs[0], reach - theirs[0]) if theirs[-1] is None else theirs
    if strict and theirs != ours:
        repairs = {named["causal"]: "Give it causal=True.", named["same"]: "Give it causal=False."}
        raise ParamError(
            f"{module.title} has the padding {theirs!r} and our {part.name!r} has {ours!r} frames "
            "before and after a sequence, so their outputs would differ. "
            + repairs.get(theirs, f"If other frames at the ends will do, {_UNCHECKED}")
        )


def _equal(name: str, ours: Any, theirs: Any) -> bool:
    if name == "epsilon":
        return math.isclose(ours, theirs, rel_tol=1e-6)
    return bool(ours == activation_name(theirs))


def check_flows(ours: Flow, theirs: Flow, pairs: Mapping[str, str], excluded: Exclusions) -> None:
    """Refuse a difference before, between or after the layers that `pairs` names on both sides."""
    if hooks := [x.name for x in theirs.steps if x.does == HOOK and not excluded.covers(x.name)]:
        raise ParamError(
            "Their model has a forward hook or pre-hook, which may change its outputs. Remove it. "
            f"If it only watches, or our network does the same, give exclude={hooks!r}."
        )
    our_side = _Side(ours, pairs, excluded)
    their_side = _Side(theirs, {name: name for name in pairs.values()}, excluded)
    _Comparison(our_side, their_side).check()


class _Side:
    """A flow less what is excluded. Matched layers have the same `key` on both sides."""

    def __init__(self, flow: Flow, keys: Mapping[str, str], excluded: Exclusions) -> None:
        self.steps, self.outputs = flow.steps, flow.outputs
        self.keys: dict[int, str] = {}
        self.unmatched: set[int] = set()  # layers without a counterpart, and what they feed
        self.skipped: set[int] = set()
        for number, step in enumerate(flow.steps):
            if step.does in (WEIGHTS, CELL) and step.name in keys:
                self.keys[number] = keys[step.name]
            elif step.does in (WEIGHTS, CELL) or not self.unmatched.isdisjoint(step.inputs):
                self.unmatched.add(number)
            elif excluded.covers(step.name):
                (self.skipped if len(step.inputs) == 1 else self.unmatched).add(number)

    def source(self, number: int) -> int:
        """The step itself, or the one before a choice of frame, which is compared apart."""
        while number in self.skipped or self.steps[number].does in PICKS:
            number = self.steps[number].inputs[0]
        return number

    def before(self, numbers: tuple[int, ...]) -> Iterator[int]:
        """`numbers` and the steps that feed them, back to the layers with weights."""
        pending, seen = list(numbers), set()
        while pending:
            if (number := pending.pop()) not in seen:
                seen.add(number)
                yield number
                pending += () if number in self.keys else self.steps[number].inputs

    def picks(self, output: int) -> dict[tuple[str, str], Step] | None:
        """Which frame ("" for all) of which cell reaches `output`; None if that is not known."""
        found = {}
        pending, seen = [(output, self.steps[output]._replace(does=""))], set()
        while pending:
            number, pick = pending.pop()
            step = self.steps[number]
            if step.does == CODE or (number in self.skipped and step.does in PICKS):
                return None
            if step.does in (CELL, INPUT):
                found[self.keys.get(number, ""), pick.does] = pick
            elif (number, pick) not in seen:
                seen.add((number, pick))
                pending += [(own, step if step.does in PICKS else pick) for own in step.inputs]
        return found


class _Comparison:
    def __init__(self, ours: _Side, theirs: _Side) -> None:
        self.ours, self.theirs = ours, theirs
        self.difference = cache(self._difference)

    def check(self) -> None:
        ours, theirs = self.ours, self.theirs
        calls: dict[str, list[int]] = {}
        for number, key in theirs.keys.items():
            calls.setdefault(key, []).append(theirs.steps[number].inputs[0])
        for number, key in ours.keys.items():
            step = ours.steps[number]
            self._check_any(step.inputs[0], calls.get(key, []), f"Before our {step.name!r}")
        for output in ours.outputs if theirs.outputs else ():
            self._check_output(output)
        if all(step.does != CODE for step in ours.steps):
            self._check_what_code_reads()

    def _check_any(self, number: int, candidates: list[int], place: str) -> None:
        differences = [self.difference(number, own) for own in candidates]
        if differences and all(differences):
            _refuse(place, *differences[0])  # type: ignore[misc]

    def _check_output(self, output: int) -> None:
        ours, theirs, candidates = self.ours, self.theirs, self.theirs.outputs
        if ours.steps[output].does == LOSS_OF_LOGITS:
            (output,) = ours.steps[output].inputs
            last = [theirs.steps[theirs.source(own)] for own in candidates]
            candidates = [*candidates, *(x.inputs[0] for x in last if x.does.endswith("softmax"))]
        self._check_any(output, candidates, "At the output")
        mine = ours.picks(output)
        alike = [theirs.picks(own) for own in candidates if not self.difference(output, own)]
        if mine is None or output in ours.unmatched or not theirs.unmatched.isdisjoint(candidates):
            return
        for other in alike:
            # One frame of ours is their output, if they take the same frame of every cell.
            has_their_frame = (
                other and len({x for _, x in other}) == 1 and not any(x for _, x in mine)
            )
            if other is None or has_their_frame or other.keys() == mine.keys():
                return
        first = alike[0] or {}
        ours_only, theirs_only = (
            max((x for key, x in a.items() if key not in b), default=max(a.values()))
            for a, b in ((mine, first), (first, mine))
        )
        _refuse("At the output", ours_only, theirs_only)

    def _check_what_code_reads(self) -> None:
        """What lies around their code cannot be placed, but we must have it somewhere."""
        ours, theirs = self.ours, self.theirs
        read = tuple(own for step in theirs.steps if step.does == CODE for own in step.inputs)
        has_softmax = any(step.does == LOSS_OF_LOGITS for step in ours.steps)
        for number in sorted(set(theirs.before(read)) - theirs.unmatched - theirs.skipped):
            step = theirs.steps[number]
            if step.does in (CODE, INPUT, WEIGHTS, CELL, *PICKS):
                continue
            alike = (own for own, mine in enumerate(ours.steps) if mine.does == step.does)
            if has_softmax and step.does in ("softmax", "logsoftmax"):
                continue
            if all(self.difference(own, number) for own in alike):
                _refuse("Between the layers", Step("", ""), step)

    def _difference(self, mine: int, other: int) -> _Pair | None:
        ours, theirs = self.ours, self.theirs
        mine, other = ours.source(mine), theirs.source(other)
        a, b = ours.steps[mine], theirs.steps[other]
        if mine in ours.unmatched or other in theirs.unmatched or CODE in (a.does, b.does):
            return None
        if (a.does, ours.keys.get(mine)) == (b.does, theirs.keys.get(other)):
            if mine in ours.keys:
                return None
            if a.does in _IN_ANY_ORDER and len(a.inputs) == len(b.inputs):
                matches = [[not self.difference(x, y) for y in b.inputs] for x in a.inputs]
                if all(map(any, matches)) and all(map(any, zip(*matches, strict=True))):
                    return None
            if len(a.inputs) == len(b.inputs):
                return next(filter(None, map(self.difference, a.inputs, b.inputs)), None)
        has_code = any(ours.steps[own].does == CODE for own in ours.before((mine,)))
        return None if has_code else (a, b)


def _refuse(place: str, ours: Step, theirs: Step) -> NoReturn:
    names = [x.name for x in (theirs, ours) if x.name and x.does not in (WEIGHTS, CELL, "")]
    by_name = f"exclude={names!r} passes over it, and " if names else ""
    raise ParamError(
        f"{place}, their model has {_described(theirs)} and our network has {_described(ours)}, "
        "so the outputs would differ. Make the network agree; a layers.Lambda stands for any "
        f"function. If the difference is meant, {by_name}{_UNCHECKED}"
    )


def _described(step: Step) -> str:
    if step.does in (WEIGHTS, CELL):
        return f"the plain output of {step.name!r}"
    if step.does in (INPUT, ""):
        return "the plain input" if step.does else "nothing of the kind"
    does = f"the {step.does} frame" if step.does in PICKS else step.does
    return f"{does} ({step.name!r})"
