"""Times short calls. Contenders take turns, and each leaves its threads time to fall asleep."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

ROUNDS, TURN_SECONDS, REST_SECONDS = 3, 0.2, 0.15

Contender = tuple[str, Callable[[], Any]]


def durations(call: Callable[[], Any]) -> list[float]:
    """The seconds of each call of one turn, after one that wakes threads and fills caches."""
    time.sleep(REST_SECONDS)
    call()
    seconds, end = [], time.perf_counter() + TURN_SECONDS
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


def print_table(title: str, head: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    head = list(head)
    print(f"\n{title}\n")
    for row in head, ["---"] * len(head):
        print("|", " | ".join(row), "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
