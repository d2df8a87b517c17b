"""What a network is to the layers that hold one."""

import functools
from collections.abc import Sequence

from nerv_jax.compiler.tuning import Tuning
from nerv_jax.errors import (
    WiringError,
)
from nerv_jax.graph import schedule
from nerv_jax.graph.connections import OUTPUT, Feed, resolve
from nerv_jax.graph.schedule import Schedule
from nerv_jax.graph.stacks import with_wavefronts
from nerv_jax.graph.wiring import Wiring


class Planned:
    """A wiring, and a schedule for any choice of its outputs."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring, order = wiring, schedule.components(wiring)
        self._plan = functools.cache(functools.partial(schedule.plan, wiring, order))

    @property
    def wiring(self) -> Wiring:
        """Resolved ports, widths and axes. For the library's own use; it may change."""
        return self._wiring

    def plan(self, outputs: Sequence[str] | None, tuning: Tuning | None = None) -> Schedule:
        """The schedule for `outputs`. For the library's own use; it may change."""
        fuse = tuning is None or not tuning.reference
        names = [outputs] if isinstance(outputs, str) else outputs
        feeds = self._wiring.feeds[OUTPUT] if names is None else map(self._feed, names)
        plan = self._plan(tuple(feeds), fuse)
        return with_wavefronts(self._wiring, plan) if fuse and tuning and tuning.wavefront else plan

    def _feed(self, name: str) -> Feed:
        if not name.startswith(OUTPUT):
            return Feed(resolve(name, self._wiring.layers, "output"))
        port, feeds = resolve(name, self._wiring.layers, "input").port, self._wiring.feeds[OUTPUT]
        if port >= len(feeds):
            raise WiringError(f"There is no {name}: the network has {len(feeds)} outputs.")
        return feeds[port]
