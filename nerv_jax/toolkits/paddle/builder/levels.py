"""Which layers are sequences, and of the same length. Paddle learns this from each batch.

Layers with equally many rows form one *level*. In each scope one level is special: its rows are
the batch's sequences or, in a group, the one step. Every other level is a time axis.
"""

from collections.abc import Hashable

from scipy.cluster.hierarchy import DisjointSet

from nerv_jax.errors import ConfigError
from nerv_jax.toolkits.paddle.builder.survey import CELLS, CTCS, POOLS, ROOT, SILENT, Survey


class Levels:
    """The levels of a surveyed model, found from how each layer is used."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._sets = DisjointSet()
        self._sequences: dict[Hashable, str] = {}  # and a layer that needs it to be one
        self._nested: set[Hashable] = set()
        self._derived: list[tuple[Hashable, str, int]] = []
        self._solve(ROOT)

    def of(self, key: Hashable) -> Hashable:
        """The level of a layer."""
        self._sets.add(key)
        return self._sets[key]

    def of_windows(self, name: str, stride: int) -> Hashable:
        """The level with a row for each window of a layer; for a stride of 0, each subsequence."""
        wanted = (self.of(name), stride)
        return next(self.of(k) for k, n, s in self._derived if (self.of(n), s) == wanted)

    def is_row(self, name: str) -> bool:
        """Whether the layer has one row a sequence or, in a group, one row a step."""
        return self.of(name) == self.of(("rows", self._survey.scopes[name]))

    def is_nested(self, name: str) -> bool:
        """Whether the layer's sequences have subsequences."""
        return any(self.of(key) == self.of(name) for key in self._nested)

    def _join(self, first: Hashable, *others: Hashable) -> None:
        for other in others:
            self._sets.merge(self.of(first), self.of(other))

    def _derive(self, key: Hashable, name: str, stride: int) -> None:
        """`key` has a row for each window of `name`; with a stride of 0, for each subsequence."""
        self._derived.append((key, name, stride))
        self._sequences |= {key: name, name: name}
        if not stride:
            self._nested.add(name)

    def _solve(self, scope: str) -> None:
        survey = self._survey
        names = [name for name in survey.layers if survey.scopes[name] == scope]
        groups = [name for name in names if name in survey.groups]
        for name in names:
            self._apply_layer(name, ("rows", scope))
        for group in groups:
            self._solve(group)
            self._apply_group(group, ("rows", scope))
        self._join_derived()
        for group in groups:  # last, as an input that has proved to be no sequence is repeated
            for link in survey.groups[group].in_links:
                if self.is_row(link.link_name) and not self.is_row(link.layer_name):
                    self._join(link.layer_name, ("steps", group))
        self._join_derived()
        for key, reader in self._sequences.items():
            if self.of(key) == self.of(("rows", scope)):
                raise ConfigError(
                    f"The layer {reader!r} needs a sequence, but what it reads is used elsewhere "
                    "as one row a sequence."
                )
        if scope != ROOT:
            sequences = {self.of(key) for key in self._sequences}
            self._join(("rows", scope), *(n for n in names if self.of(n) not in sequences))

    def _join_derived(self) -> None:
        count = None
        while count != self._sets.n_subsets:
            count = self._sets.n_subsets
            firsts: dict[Hashable, Hashable] = {}
            for key, name, stride in self._derived:
                self._join(firsts.setdefault((self.of(name), stride), key), key)

    def _apply_layer(self, name: str, rows: Hashable) -> None:
        survey = self._survey
        kind, layer, inputs = survey.types[name], survey.layers[name], survey.inputs[name]
        if kind in SILENT:
            return
        if kind in POOLS:
            self._sequences[inputs[0]] = name
            if layer.seq_pool_stride > 0 or layer.trans_type == "seq":
                self._derive(name, inputs[0], max(layer.seq_pool_stride, 0))
            else:
                self._join(name, rows)
        elif kind == "expand":
            self._sequences[inputs[1]] = name
            self._join(name, inputs[1])
            if layer.trans_type == "seq":
                self._derive(inputs[0], inputs[1], 0)
            else:
                self._join(inputs[0], rows)
        elif kind == "crf":
            self._sequences[inputs[0]] = name
            self._join(*inputs[:2])
            self._join(name, rows, *inputs[2:])
        elif kind in CTCS:
            self._sequences |= dict.fromkeys(inputs, name)
            self._join(name, rows)
        elif name in survey.memories:
            memory = survey.memories[name]
            self._join(name, rows, memory.layer_name)
        else:
            self._join(name, *inputs)
        looks_around = any(link.proj_conf.type == "context" for link in layer.inputs)
        if (
            looks_around
            or kind in (*CELLS, "crf_decoding")
            or layer.active_type == "sequence_softmax"
        ):
            self._sequences[name] = name

    def _apply_group(self, name: str, rows: Hashable) -> None:
        group, steps = self._survey.groups[name], ("steps", name)
        self._sequences[steps] = name

        def cross(inner: str, outer: str) -> None:
            self._join(outer, ("outside", self.of(inner)))
            self._sequences[outer] = name

        for memory in group.memories:
            if memory.boot_layer_name and self.is_row(memory.link_name):
                self._join(memory.boot_layer_name, rows)
            elif memory.boot_layer_name:
                cross(memory.link_name, memory.boot_layer_name)
        for link in group.in_links:
            if not self.is_row(link.link_name):
                cross(link.link_name, link.layer_name)
                self._derive(steps, link.layer_name, 0)
        for link in group.out_links:
            if self.is_row(link.layer_name):
                self._join(link.link_name, steps)
            else:
                cross(link.layer_name, link.link_name)
