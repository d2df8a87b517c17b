"""A Paddle model's layers and groups by name, checked for what can be run."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nerv_jax.errors import ConfigError, nearest
from nerv_jax.toolkits.paddle.layers.costs import COSTS, CROSS_ENTROPY, SELF_NORMALISED
from nerv_jax.toolkits.paddle.layers.frames import ACTIVATIONS

ROOT = "root"
POOLS = ("max", "average", "seqlastins")
CELLS = ("recurrent", "lstmemory", "gated_recurrent")
CTCS = ("ctc", "warp_ctc")
SEQUENCE_COSTS = ("crf", *CTCS)
SILENT = ("print", "eos_id")  # they give nothing that another layer reads
_MANY = 1 << 30
# The least and the most inputs of each type that runs.
_INPUT_COUNTS = {
    **dict.fromkeys(("data", "agent", "scatter_agent", "gather_agent"), (0, 0)),
    **dict.fromkeys(("fc", "mixed", "addto", "concat", "concat2"), (1, _MANY)),
    **dict.fromkeys((*POOLS, *CELLS, "slope_intercept", "maxid", "get_output"), (1, 1)),
    **dict.fromkeys(("expand", "scaling", "cos", "gru_step", "lstm_step"), (2, 2)),
    **dict.fromkeys((*COSTS, "crf"), (2, 3)),
    **{"sum_cost": (1, 1), "rank-cost": (3, 4), "crf_decoding": (1, 2)},
    **{"featmap_expand": (1, 1), "batch_norm": (3, 3), "print": (1, _MANY)},
    **dict.fromkeys(CTCS, (2, 2)),
    "eos_id": (1, 1),
    "recurrent_layer_group": (0, 0),
}
_PROJECTIONS = (
    *("fc", "trans_fc", "table", "identity", "identity_offset", "dot_mul", "scaling", "slice"),
    "context",
)
_TYPES_OF_2016 = {
    "sequence_agent": "agent",
    "sequence_scatter_agent": "scatter_agent",
    "sequence_gather_agent": "gather_agent",
    "huber": "huber_classification",
}


class Survey:
    """What a ModelConfig says, indexed by layer name.

    Attributes:
        scopes: the group that each layer lies in, or `ROOT`. A group's own marker lies outside it.
        links: for a scatter or gather agent, the layer across the group's border.
        statics: for the agent of a static input, the outer layer.
        memories: for every other agent, its MemoryConfig.
        choices: for a group that generates, the `maxid` layer that it reads back.
    """

    def __init__(self, model: Any) -> None:
        self.layers = {layer.name: layer for layer in model.layers}
        if len(self.layers) < len(model.layers):
            names = [layer.name for layer in model.layers]
            twice = next(name for name in names if names.count(name) > 1)
            raise ConfigError(f"Two layers are named {twice!r}. Rename one.")
        self.types = {n: _TYPES_OF_2016.get(c.type, c.type) for n, c in self.layers.items()}
        self.inputs = {n: [i.input_layer_name for i in c.inputs] for n, c in self.layers.items()}
        self.groups = {s.name: s for s in model.sub_models if s.is_recurrent_layer_group}
        self.choices: dict[str, str] = {}
        self._refuse_unsupported()
        self.scopes = dict.fromkeys(self.layers, ROOT)
        self.links: dict[str, str] = {}
        self.statics: dict[str, str] = {}
        self.memories: dict[str, Any] = {}
        for group in self.groups.values():
            self._index(group)
        for group in self.groups.values():
            self._check_links(group)
        self.require([*model.input_layer_names, *model.output_layer_names], "The model")
        self._check_inputs()
        for name in self.choices:
            self._check_generator(self.groups[name])
        self._ids = self._id_layers()

    def require(self, names: Iterable[str], reader: str) -> None:
        """Refuse names of layers that are not there."""
        for name in names:
            if name not in self.layers:
                hint = nearest(name, self.layers)
                raise ConfigError(f"{reader} names {name!r}, which is no layer.{hint}")

    def sources(self, name: str) -> list[str]:
        """The layers that `name` reads, at this step or the last."""
        if memory := self.memories.get(name):
            return [memory.layer_name, *filter(None, [memory.boot_layer_name])]
        return [*self.inputs[name], *filter(None, [self.links.get(name), self.statics.get(name)])]

    def width(self, name: str) -> int:
        """The width of a layer's output here, where an id is one column."""
        kind = self.types[name]
        return (
            1 if name in self._ids or kind in (*COSTS, *SEQUENCE_COSTS) else self.layers[name].size
        )

    def _refuse_unsupported(self) -> None:
        found = [f"{name!r} ({cause})" for name in self.layers for cause in self._obstacles(name)]
        if found:
            raise ConfigError(
                f"The model has layers that cannot be run here: {', '.join(found)}. "
                "docs/paddle.md lists those that can."
            )

    def _obstacles(self, name: str) -> Iterator[str]:
        layer = self.layers[name]
        if self.types[name] not in _INPUT_COUNTS:
            yield layer.type
            return
        if layer.active_type not in (*ACTIVATIONS, "sequence_softmax"):
            yield f"activation {layer.active_type}"
        for link in layer.inputs:
            if link.has("proj_conf") and link.proj_conf.type not in _PROJECTIONS:
                yield f"projection {link.proj_conf.type}"
        yield from (f"operator {op.type}" for op in layer.operator_confs if op.type != "dot_mul")
        if layer.type == "batch_norm" and not (
            layer.has("use_global_stats")
            and not layer.use_global_stats
            and [link.image_conf.channels for link in layer.inputs[:1]] == [layer.size]
        ):
            yield "batch_norm of images, or with moving statistics"
        if layer.output_max_index:
            yield "output_max_index"

    def _index(self, group: Any) -> None:
        links = [*group.in_links, *group.out_links, *group.memories]
        names = [name for link in links for name in (link.layer_name, link.link_name)]
        boots = filter(None, (memory.boot_layer_name for memory in group.memories))
        self.require([group.name, *group.layer_names, *names, *boots], f"The group {group.name!r}")
        self.scopes |= dict.fromkeys(group.layer_names, group.name)
        self.links |= {k.link_name: k.layer_name for k in (*group.in_links, *group.out_links)}
        if group.has("generator") and group.out_links:
            self.choices[group.name] = group.out_links[0].layer_name
            # Paddle's engine fed what it had generated to the layers outside, as data.
            self.types |= {link.link_name: "gather_agent" for link in group.out_links}
        for memory in group.memories:
            if memory.boot_layer_name and self._copies(memory.layer_name, memory.link_name):
                self.statics[memory.link_name] = memory.boot_layer_name
            else:
                self.memories[memory.link_name] = memory

    def _check_links(self, group: Any) -> None:
        inside, outside = group.name, self.scopes[group.name]
        kinds = [
            (group.in_links, "scatter_agent", inside, outside),
            (group.out_links, "gather_agent", outside, inside),
            (group.memories, "agent", inside, inside),
        ]
        for links, *expected in kinds:
            for link in links:
                agent, boot = link.link_name, getattr(link, "boot_layer_name", "")
                found = [self.types[agent], self.scopes[agent], self.scopes[link.layer_name]]
                if (
                    found != expected
                    or inside == outside
                    or self.scopes.get(boot, outside) != outside
                ):
                    raise ConfigError(
                        f"The group {inside!r} links {link.layer_name!r} to {agent!r}, which must "
                        f"be of type {expected[0]}, each on its own side of the group's border."
                    )

    def _check_generator(self, group: Any) -> None:
        choice, generator = self.choices[group.name], group.generator
        readers = [memory for memory in group.memories if memory.layer_name == choice]
        needs = {
            "lies in no other group": self.scopes[group.name] == ROOT,
            "has only static inputs, and runs forwards": not (group.in_links or group.reversed),
            "chooses with a maxid layer": self.types[choice] == "maxid",
            "ends by an eos_id layer": self.types.get(generator.eos_layer_name) == "eos_id",
            "reads its choice through one memory that starts with an id": len(readers) == 1
            and readers[0].has("boot_with_const_id"),
            "has log_prob set": generator.log_prob,
        }
        for need in (need for need, is_met in needs.items() if not is_met):
            raise ConfigError(f"The beam search {group.name!r} is supported only if it {need}.")

    def _copies(self, name: str, agent: str) -> bool:
        """Whether `name` is `agent` itself or, as in 2016, a plain copy of it."""
        layer = self.layers[name]
        return name == agent or (
            self.inputs[name] == [agent]
            and layer.inputs[0].proj_conf.type == "identity"
            and layer.active_type in ("", "linear")
            and not (layer.bias_parameter_name or layer.drop_rate)
        )

    def _check_inputs(self) -> None:
        earlier: set[str] = set()
        for name, inputs in self.inputs.items():
            self.require(inputs, f"The layer {name!r}")
            least, most = _INPUT_COUNTS[self.types[name]]
            if not least <= len(inputs) <= most:
                raise ConfigError(
                    f"The {self.types[name]} layer {name!r} has {len(inputs)} inputs."
                )
            if self.types[name].endswith("agent") and not self.sources(name):
                raise ConfigError(f"No recurrent group feeds the agent {name!r}.")
            for source in inputs:
                if source not in earlier or self.scopes[source] != self.scopes[name]:
                    raise ConfigError(
                        f"The layer {name!r} reads {source!r}, which must come before it, in the "
                        "same group."
                    )
            earlier.add(name)

    def _id_layers(self) -> set[str]:
        """A config does not say which layers hold ids; only their use does."""
        ids = {name for name, kind in self.types.items() if kind in ("maxid", "crf_decoding")}
        for name, layer in self.layers.items():
            ids |= {k.input_layer_name for k in layer.inputs if k.proj_conf.type == "table"}
            if self.types[name] in (
                CROSS_ENTROPY,
                SELF_NORMALISED,
                *SEQUENCE_COSTS,
                "crf_decoding",
            ):
                ids.update(self.inputs[name][1:2])
        same: dict[str, list[str]] = {name: [] for name in self.layers}
        for name, kind in self.types.items():
            for source in self.sources(name) if kind.endswith("agent") else ():
                same[name].append(source)
                same[source].append(name)
        return reachable(ids, same)


def reachable(names: Iterable[str], neighbours: Mapping[str, Iterable[str]]) -> set[str]:
    """`names`, and all that `neighbours` leads to from them."""
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += neighbours[name]
    return found
