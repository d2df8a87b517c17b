"""A batch norm outside training is a scale and a shift, which a neighbouring layer can take in."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from nerv_jax.errors import ParamError
from nerv_jax.formats.flow import CELL, CODE, WEIGHTS, Flow
from nerv_jax.formats.frameworks.layouts import Module, Settings, Weights

# By the name of the variances: those of the means, scales and shifts, and the default epsilon.
_SPELLINGS = {
    "running_var": ("running_mean", "weight", "bias", 1e-5),
    "var": ("mean", "scale", "bias", 1e-5),
    "moving_variance": ("moving_mean", "gamma", "beta", 1e-3),
}


def batch_norms(arrays: Mapping[str, np.ndarray], settings: Settings) -> Iterator[Module]:
    """Those of PyTorch, Flax and Keras, with their running statistics."""
    for id in arrays:
        found = re.fullmatch(rf"(|.*[./])({'|'.join(_SPELLINGS)})", id)
        if not found:
            continue
        mean, scale, shift, epsilon = _SPELLINGS[found[2]]
        prefix = re.sub(r"(^|/)batch_stats/", r"\1params/", found[1])  # linen keeps them apart
        ids = [prefix + scale, prefix + shift, found[1] + mean, id]
        epsilon = settings.get(id, {}).get("epsilon", epsilon)
        own = tuple(x for x in (*ids, f"{prefix}num_batches_tracked") if x in arrays)
        yield from batch_norm(prefix[:-1], own, list(map(arrays.get, ids)), epsilon)


def batch_norm(
    path: str, ids: tuple[str, ...], vectors: list[np.ndarray | None], epsilon: float
) -> Iterator[Module]:
    """From scales, shifts, means and variances, if they are such. It reads as a `Conv1d`."""
    scale, shift, mean, variance = vectors
    shapes = {x.shape for x in vectors if x is not None}
    if mean is None or variance is None or variance.ndim != 1 or len(shapes) > 1:
        return
    if not (_wide(variance) + epsilon > 0).all():
        return
    factor = (1 if scale is None else _wide(scale)) / np.sqrt(_wide(variance) + epsilon)
    offset = (0 if shift is None else _wide(shift)) - _wide(mean) * factor
    weights = {"weight": _like(variance, factor[None, None]), "bias": _like(variance, offset)}
    yield Module(path, ids, {"Conv1d": weights}, is_batch_norm=True)


class Folded(NamedTuple):
    """A source without the norms that its other modules took in, and `names` to match.

    Attributes:
        guesses: for each module that took a norm in by its name alone, how `names` would say so.
    """

    modules: list[Module]
    flow: Flow
    names: dict[str, str]
    guesses: dict[str, str]

    def check_no_guess(self, taken: Iterable[tuple[str, Module]], names: Mapping[str, str]) -> None:
        """Refuse a guess among the modules that our layers have `taken`."""
        if told := {x: self.guesses[own.name] for x, own in taken if own.name in self.guesses}:
            proposal = {**names, **told}
            raise ParamError(
                "The source does not tell where its batch norms lie. If each '+' here joins two "
                f"modules that run in this order with nothing between, give names={proposal}. "
                "A norm that lies elsewhere, as between an activation and a convolution, needs a "
                "layer of its own, Conv1d(dim, dim, 1, groups=dim), which names= pairs with it."
            )


def folded(
    modules: list[Module], flow: Flow, names: Mapping[str, str], layers: Collection[str]
) -> Folded:
    """Fold each norm whose neighbour is known, unless one of our `layers` stands for it."""
    if not any(module.is_batch_norm for module in modules):
        return Folded(modules, flow, dict(names), {})
    plan = _Folding(modules, flow)
    norms = {module.name: module for module in modules if module.is_batch_norm}
    plain = dict(names)
    for layer, text in names.items():
        paths = text.split("+")
        if len(rest := [path for path in paths if path not in norms]) == 1 and paths[1:]:
            plain[layer], place = rest[0], paths.index(rest[0])
            for path in (*reversed(paths[:place]), *paths[place + 1 :]):
                plan.fold_as_told(norms.pop(path), rest[0], is_before=paths.index(path) < place)
    free = [
        x
        for path, x in norms.items()
        if path not in plain.values() and (path not in layers or path in names)
    ]
    # Of several in a row, the one beside the layer goes first.
    free = [norm for norm in free if not plan.fold_behind(norm)]
    free = [norm for norm in reversed(free) if not plan.fold_ahead(norm)]
    for norm in () if flow.outputs else free:
        plan.fold_by_name(norm)
    guesses = {name: "+".join(plan.paths[name]) for name in plan.guessed}
    return Folded(list(plan.modules.values()), plan.flow, plain, guesses)


class _Folding:
    def __init__(self, modules: list[Module], flow: Flow) -> None:
        self.modules = {module.name: module for module in modules}
        self.flow = Flow(list(flow.steps), list(flow.outputs))
        self.paths = {module.name: [module.path] for module in modules}  # with its norms, in order
        self.guessed: set[str] = set()
        self._calls, self._readers = defaultdict(list), defaultdict(list)
        for number, step in enumerate(flow.steps):
            if step.does in (WEIGHTS, CELL):
                self._calls[step.name].append(number)
            for own in step.inputs:
                self._readers[own].append(number)

    def fold_as_told(self, norm: Module, path: str, *, is_before: bool) -> None:
        if not self._fold(norm, self._at(path), is_before=is_before):
            raise ParamError(
                f"The batch norm {norm.title} cannot be folded into {path!r}. It must follow a "
                "linear layer or a convolution of its width, or come before a linear layer or a "
                "cell. Correct names=."
            )

    def fold_behind(self, norm: Module) -> bool:
        if len(calls := self._calls[norm.name]) != 1:
            return False
        source = self.flow.steps[calls[0]].inputs[0]
        is_its_only_reader = self._readers[source] == calls and source not in self.flow.outputs
        return is_its_only_reader and self._fold(norm, self._called([source]), is_before=False)

    def fold_ahead(self, norm: Module) -> bool:
        if len(calls := self._calls[norm.name]) != 1 or calls[0] in self.flow.outputs:
            return False
        return self._fold(norm, self._called(sorted(self._readers[calls[0]])), is_before=True)

    def fold_by_name(self, norm: Module) -> None:
        """Where no flow tells: into the neighbour in a numbered list, or the layer of its number.

        Any function may lie between the two, so this serves only to propose `names`.
        """
        steps = self.flow.steps
        if any(steps[x.inputs[0]].does != CODE for x in steps if x.name == norm.name and x.inputs):
            return
        choices = []
        if listed := re.fullmatch(r"(|.*[./])([0-9]{1,9})", norm.path):
            choices = [(self._at(f"{listed[1]}{int(listed[2]) + n}"), n > 0) for n in (-1, 1)]
        alike = defaultdict(list)
        for module in self.modules.values():
            if _numbers(module) == _numbers(norm) and _followed(module, norm):
                alike[len(_parents(module) & _parents(norm))].append(module)
        if len(nearest := alike[max(alike, default=0)]) == 1:
            choices.append((nearest, False))
        for takers, is_before in choices:
            if self._fold(norm, takers, is_before=is_before):
                self.guessed.update(module.name for module in takers)
                return

    def _at(self, path: str) -> list[Module]:
        return [own for own in self.modules.values() if own.path == path and not own.level]

    def _called(self, numbers: list[int]) -> list[Module]:
        """The modules of these steps, if each has one that runs nowhere else."""
        names = {self.flow.steps[number].name for number in numbers}
        found = [self.modules[name] for name in names if name in self.modules]
        return found if sorted(n for m in found for n in self._calls[m.name]) == numbers else []

    def _fold(self, norm: Module, takers: list[Module], *, is_before: bool) -> bool:
        readings = [(_preceded if is_before else _followed)(module, norm) for module in takers]
        if not takers or not all(readings):
            return False
        for module, own in zip(takers, readings, strict=True):
            unknown = [x for part in (module, norm) for x in part.settings.get("unknown", ())]
            settings = {**module.settings, "unknown": unknown, "batch_norm": norm.path}
            self.modules[module.name] = dataclasses.replace(
                module, ids=module.ids + norm.ids, readings=own, settings=settings
            )
            self.paths[module.name].insert(
                0 if is_before else len(self.paths[module.name]), norm.path
            )
        del self.modules[norm.name]
        for call in self._calls[norm.name]:
            self._pass_over(call)
        return True

    def _pass_over(self, number: int) -> None:
        def moved(numbers: Iterable[int]) -> tuple[int, ...]:
            return tuple(source if own == number else own for own in numbers)

        steps, source = self.flow.steps, self.flow.steps[number].inputs[0]
        for reader in self._readers[number]:
            steps[reader] = steps[reader]._replace(inputs=moved(steps[reader].inputs))
        self.flow.outputs = list(moved(self.flow.outputs))
        self._readers[source].remove(number)
        self._readers[source] += self._readers.pop(number)


def _followed(module: Module, norm: Module) -> dict[str, Weights]:
    """The readings of `module` with `norm` after it."""
    (factor, offset), readings = _factor_and_offset(norm), {}
    for kind, weights in module.readings.items():
        if "weight" not in weights or module.is_batch_norm:
            continue
        if (weight := weights["weight"]).shape[-1] == len(factor):
            bias = _wide(weights.get("bias", np.zeros(1))) * factor + offset
            own = {"weight": _wide(weight) * factor, "bias": bias}
            own = {"weight": own["weight"] + bias} if kind == "Embedding" else own
            readings[kind] = {slot: _like(weight, x) for slot, x in own.items()}
    return readings


def _preceded(module: Module, norm: Module) -> dict[str, Weights]:
    """Those with `norm` before it. A longer convolution would shift its padding too."""
    (factor, offset), readings = _factor_and_offset(norm), {}
    for kind, weights in module.readings.items():
        slot = "input_weight" if "input_weight" in weights else "weight"
        if slot not in weights or kind == "Embedding" or module.is_batch_norm:
            continue
        if (weight := weights[slot]).shape[:-1] in (factor.shape, (1, *factor.shape)):
            bias = _wide(weights.get("bias", np.zeros(1))) + (offset @ _wide(weight)).ravel()
            own = {slot: _wide(weight) * factor[:, None], "bias": bias}
            readings[kind] = weights | {slot: _like(weight, x) for slot, x in own.items()}
    return readings


def _factor_and_offset(norm: Module) -> tuple[np.ndarray, np.ndarray]:
    weights = norm.readings["Conv1d"]
    return _wide(weights["weight"][0, 0]), _wide(weights["bias"])


def _wide(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64)


def _like(stored: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Products of 16-bit weights are kept in float32, which is what our layers compute in."""
    return values.astype(np.float64 if stored.dtype == np.float64 else np.float32)


def _numbers(module: Module) -> list[str]:
    return re.findall(r"(?<!conv)[0-9]+|[0-9]+(?![0-9d])", module.path)  # "conv1d" has none


def _parents(module: Module) -> set[str]:
    return {module.path[: sign.start()] for sign in re.finditer(r"[./]", module.path)}
