"""Counts the kernels that an optimised XLA program launches, from its text."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from nerv_jax.compiler.portable import SCOPE

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?\S+ = (.*?) ([a-z][\w-]*)\(")
_FREE = {
    "add-dependency", "after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier",
    "parameter", "tuple",
}  # fmt: skip
_PRODUCT = re.compile(r"__cublas|__triton\w*gemm|__cudnn\$fusion")


class Launch(NamedTuple):
    """One kernel of the text, which runs `times` times.

    `direction` is "forward" or "backward" for the time steps of a recurrence, and else None.
    """

    kind: str
    direction: str | None
    times: int
    shapes: list[tuple[int, ...]]


class Program:
    """`launches` of one run, and how often the host `waits` for the device to learn what to do."""

    def __init__(self, text: str) -> None:
        self._bodies: dict[str, list[str]] = {}
        entry = ""
        for line in text.splitlines():
            if head := re.match(r"(ENTRY )?%?(\S+) \(.*\{$", line):
                body = self._bodies[head[2]] = []
                entry = head[2] if head[1] else entry
            elif _INSTRUCTION.match(line):
                body.append(line)
        self.waits = 0
        self.launches = list(self._walk(entry, 1, None))

    def count(self, direction: str | None) -> Counter[str]:
        """Launches by kind: "product" or "other"."""
        counts: Counter[str] = Counter()
        for launch in self.launches:
            if launch.direction == direction:
                counts[launch.kind] += launch.times
        return counts

    def weight_writes(self, batch: int, least: int) -> int:
        """Launches in the time steps that write `least` numbers or more with no `batch` axis."""
        return sum(
            launch.times
            for launch in self.launches
            if launch.direction and launch.kind != "product"
            if any(batch not in shape and math.prod(shape) >= least for shape in launch.shapes)
        )

    def _walk(self, name: str, times: int, around: str | None) -> Iterator[Launch]:
        for line in self._bodies[name]:
            shape, operation = _INSTRUCTION.match(line).groups()
            direction = around or _direction(line)
            if operation == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                self.waits += not trips
                body = re.search(r"body=%?([\w.-]+)", line)[1]
                yield from self._walk(body, times * (int(trips[1]) if trips else 1), direction)
            elif operation == "call":
                yield from self._walk(re.search(r"to_apply=%?([\w.-]+)", line)[1], times, direction)
            elif operation == "conditional":
                self.waits += 1
            elif operation not in _FREE and not operation.endswith("-done"):
                kind = "product" if operation == "dot" or _PRODUCT.search(line) else "other"
                shapes = [tuple(map(int, s.split(","))) for s in re.findall(r"\[([\d,]+)\]", shape)]
                yield Launch(kind, direction, times, shapes)


def _direction(line: str) -> str | None:
    name = re.search(r'op_name="([^"]*)"', line)
    if not name or SCOPE not in name[1]:
        return None
    return "backward" if "transpose(" in name[1] else "forward"
