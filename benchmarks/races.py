"""Times short calls. Contenders take turns, and each leaves its threads time to fall asleep."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

ROUNDS, TURN_SECONDS, REST_SECONDS = 3, 0.2, 0.15

Contender = tuple[str, Callable[[], Any]]


def durations(
    call: Callable[[], Any], rest: float = REST_SECONDS, turn: float = TURN_SECONDS
) -> list[float]:
    """The seconds of each call of one turn, after one that wakes threads and fills caches."""
    time.sleep(rest)
    call()
    seconds, end = [], time.perf_counter() + turn
    while (start := time.perf_counter()) < end:
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


class Latency(NamedTuple):
    """In milliseconds."""

    median: float
    tail: float

    def __str__(self) -> str:
        return f"{self.median:.3g} ({self.tail:.3g})"


def race(contenders: list[Contender]) -> dict[str, Latency]:
    """Of contenders with one name, the one with the lowest median counts."""
    rounds = [[durations(call) for _, call in contenders] for _ in range(ROUNDS)]
    best: dict[str, Latency] = {}
    for (name, _), turns in zip(contenders, zip(*rounds, strict=True), strict=True):
        own = Latency(*np.percentile(np.concatenate(turns), [50, 99]) * 1e3)
        best[name] = min(own, best.get(name, own))
    return best


def close_ratio(first: Callable[[], Any], second: Callable[[], Any]) -> float:
    """The time of one call over another's, to a few percent. They take many short turns, which a
    machine's drift meets alike. So neither may have threads that spin."""
    turns = ([durations(call, 0, TURN_SECONDS / 10) for call in (first, second)] for _ in range(50))
    return float(np.median([np.median(ours) / np.median(theirs) for ours, theirs in turns]))


def print_table(title: str, head: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    head = list(head)
    print(f"\n{title}\n")
    for row in head, ["---"] * len(head):
        print("|", " | ".join(row), "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
