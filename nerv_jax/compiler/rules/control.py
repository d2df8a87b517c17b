"""Loops and branches within a step. `opening` has written the short and cheap ones out."""

import functools
from collections.abc import Sequence
from typing import Any

from nerv_jax.compiler.opening import inner_step, scan_counts
from nerv_jax.compiler.rules.layout import picked
from nerv_jax.compiler.rules.table import (
    Translated,
    Translator,
    joined,
    paired_rule,
    part_types,
    parts,
    rule,
)
from nerv_jax.compiler.step import Operation, Value, cut, paired
from nerv_jax.native.program import Unsupported
from nerv_jax.native.tensors import Tensor, contents, filled
from nerv_jax.native.terms import BOOL, INT32, Array, Clamped, Index, apply, computed, read

Arrays = list[list[Array]]  # the parts of each value


def _run(translator: Translator, closed: Any, inputs: Sequence[Translated]) -> list[Translated]:
    step = inner_step(closed)
    known = paired(step.arguments, inputs)

    def given(value: Value) -> Translated:
        if value not in known:
            raise Unsupported("an inner loop or branch holds an array of its own")
        return known[value]

    return translator.run(step.operations, given, step.results)


def _stored(translator: Translator, xs: Sequence[Translated]) -> list[Translated]:
    return [joined(list(map(translator.stored, parts(x)))) for x in xs]


def _copies(translator: Translator, xs: Sequence[Translated]) -> Arrays:
    return [list(map(translator.copied, parts(x))) for x in xs]


def _arrays(values: Sequence[Value]) -> Arrays:
    return [[Array(computed(own), v.shape) for own in part_types(v.dtype)] for v in values]


def _contents(arrays: Arrays) -> list[Translated]:
    return [joined(list(map(contents, own))) for own in arrays]


def _overwrite(translator: Translator, arrays: Arrays, xs: Sequence[Translated]) -> None:
    translator.overwrite([a for own in arrays for a in own], [p for x in xs for p in parts(x)])


@rule("scan", rounds=False)
@paired_rule("scan")
def _scan(translator: Translator, operation: Operation, *inputs: Translated) -> list[Translated]:
    options, counts = operation.options, scan_counts(operation)
    length = options["length"]
    if counts is None or not length:
        raise Unsupported("it has no scan of this form")
    constants, first, frames = cut(inputs, *counts)
    constants, frames = _stored(translator, constants), _stored(translator, frames)
    states, outputs = _copies(translator, first), _arrays(operation.outputs[len(first) :])
    counter, flag = translator.copied(filled((), 0, INT32)), translator.copied(filled((), 1, BOOL))
    now = Index.of(Clamped(read(counter, ()), length))
    now = now * -1 + (length - 1) if options["reverse"] else now
    with translator.repeating(flag):
        own = [joined([picked(translator, part, 0, now) for part in parts(x)]) for x in frames]
        results = _run(translator, options["jaxpr"], [*constants, *_contents(states), *own])
        for arrays, y in zip(outputs, results[len(states) :], strict=True):
            for array, part in zip(arrays, parts(y), strict=True):
                translator.assign(array, translator.stored(part), lambda i: (now, *i))
        following = translator.mapped(lambda count: count + 1, contents(counter))
        goes_on = translator.mapped(lambda count: count < length, following)
        _overwrite(
            translator, [*states, [counter], [flag]], [*results[: len(states)], following, goes_on]
        )
    return _contents(states + outputs)


@rule("while", rounds=False)
@paired_rule("while")
def _while(translator: Translator, operation: Operation, *inputs: Translated) -> list[Translated]:
    options = operation.options
    for_test, for_body, first = cut(inputs, options["cond_nconsts"], options["body_nconsts"])
    for_test, for_body = _stored(translator, for_test), _stored(translator, for_body)
    states = _copies(translator, first)

    def test() -> Tensor:
        return parts(_run(translator, options["cond_jaxpr"], for_test + _contents(states))[0])[0]

    holds = translator.copied(test())  # under `vmap` there is one for each row
    rows = range(len(holds.shape))
    flag = translator.copied(translator.reduced(contents(holds), rows, "or"))

    def unless_ended(old: Tensor, new: Tensor) -> Tensor:
        mask = translator.broadcast(contents(holds), old.shape, rows)
        return (
            translator.mapped(functools.partial(apply, "select"), mask, new, old) if rows else new
        )

    with translator.repeating(flag):
        old = _contents(states)
        pairs = zip(old, _run(translator, options["body_jaxpr"], for_body + old), strict=True)
        new = [joined(list(map(unless_ended, parts(a), parts(b)))) for a, b in pairs]
        _overwrite(translator, states, new)
        translator.assign(holds, test())
        translator.assign(flag, translator.reduced(contents(holds), rows, "or"))
    return _contents(states)


@rule("cond", rounds=False)
@paired_rule("cond")
def _cond(
    translator: Translator, operation: Operation, which: Tensor, *inputs: Translated
) -> list[Translated]:
    """Each branch is a loop of one trip or none."""
    results, given = _arrays(operation.outputs), _stored(translator, inputs)
    which, branches = translator.stored(which), operation.options["branches"]
    for number, branch in enumerate(branches):
        last = number + 1 == len(branches)
        relation = "ge" if last else "eq" if number else "le"
        is_it = translator.mapped(lambda x, n=number, r=relation: apply(r, x, n), which)
        flag = translator.copied(is_it if branches[1:] else filled((), 1, BOOL))
        with translator.repeating(flag):
            for arrays, y in zip(results, _run(translator, branch, given), strict=True):
                for array, part in zip(arrays, parts(y), strict=True):
                    translator.assign(array, part)
            translator.assign(flag, filled((), 0, BOOL))
    return _contents(results)
