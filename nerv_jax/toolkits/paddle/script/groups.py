"""`recurrent_group` and its memories."""

from collections.abc import Callable
from typing import Any

from nerv_jax.toolkits.paddle.script.attributes import activation_name, bias_settings
from nerv_jax.toolkits.paddle.script.draft import CURRENT, LayerOutput, Table, listed, require
from nerv_jax.toolkits.paddle.script.layers import Name, make_layer, named


class StaticInput:
    """An input of a group that every step sees whole."""

    def __init__(self, input: LayerOutput, is_seq: bool = False, size: int | None = None) -> None:
        CURRENT.get().resolve(input)
        require(size in (None, input.size), f"The layer {input.name!r} has size {input.size}.")
        self.input = input  # the engine reads `is_seq` from the data


def SubsequenceInput(input: LayerOutput) -> LayerOutput:
    """A nested input of a group, which needs no mark."""
    return input


class _Memory(LayerOutput):
    link: Table

    def set_input(self, layer: LayerOutput) -> None:
        """Name the layer whose last value this memory holds."""
        self.link["layer_name"] = CURRENT.get().resolve(layer)


def memory(
    name: Name,
    size: int,
    memory_name: Name = None,
    is_seq: bool = False,
    boot_layer: LayerOutput | None = None,
    boot_bias: Any = None,
    boot_bias_active_type: Any = None,
    boot_with_const_id: int | None = None,
) -> _Memory:
    """The value that the layer `name` had one step ago."""
    draft = CURRENT.get()
    require(len(draft.open_models) > 1, "memory belongs in the step function of a group.")
    boots = [boot_layer, boot_bias or None, boot_with_const_id]
    require(sum(boot is not None for boot in boots) < 2, "A memory takes at most one boot value.")
    automatic = named(memory_name, "memory")
    agent = _Memory(automatic if name is None else f"{name}+delay1", size, "agent")
    make_layer(agent.name, "agent", [], size)
    link = agent.link = {"link_name": draft.full_name(agent.name)}
    if name is not None:
        link["layer_name"] = draft.full_name(name)
    if boot_layer is not None:
        link["boot_layer_name"] = draft.resolve(boot_layer, outside=True)
        require(boot_layer.size == size, f"The boot layer has size {boot_layer.size}, not {size}.")
        agent.parents.append(boot_layer)
    elif bias := bias_settings(boot_bias, by_default=False):
        parameter = draft.add_parameter(f"_{link['link_name']}.wbias", [1, size], bias)
        link["boot_bias_parameter_name"] = parameter
        link["boot_bias_active_type"] = activation_name(boot_bias_active_type)
    elif boot_with_const_id is not None:
        link["boot_with_const_id"] = boot_with_const_id
    draft.open_models[-1]["memories"].append(link)
    return agent


def recurrent_group(
    step: Callable[..., Any],
    input: Any,
    reverse: bool = False,
    name: Name = None,
    targetInlink: Any = None,
    is_generating: bool = False,
) -> Any:
    """Run the layers that `step` makes once for each step of the inputs."""
    draft, name = CURRENT.get(), named(name, "recurrent_group")
    make_layer(name, "recurrent_layer_group", [], None)
    draft.open_model(draft.full_name(name), is_recurrent_layer_group=True, reversed=bool(reverse))
    group, inputs = draft.open_models[-1], listed(input)
    for layer in inputs:
        if not isinstance(layer, StaticInput):
            outer = draft.resolve(layer, outside=True)
            make_layer(layer.name, "scatter_agent", [], layer.size)
            group["in_links"].append({"layer_name": outer, "link_name": draft.resolve(layer)})
    results = listed(step(*(_held(x) if isinstance(x, StaticInput) else x for x in inputs)))
    inner_names = [draft.resolve(layer) for layer in results]
    for link in group["memories"]:
        source = draft.layers.get(link.get("layer_name"))
        require(
            source and source["size"] == draft.layers[link["link_name"]]["size"],
            f"The memory {link['link_name']!r} needs a layer of its name and size in the step.",
        )
    draft.open_models.pop()
    for layer, inner in zip(results, inner_names, strict=True):
        make_layer(layer.name, "data" if "generator" in group else "gather_agent", [], layer.size)
        group["out_links"].append({"layer_name": inner, "link_name": draft.resolve(layer)})
    return results[0] if len(results) == 1 else results


def _held(static: StaticInput) -> LayerOutput:
    held = memory(None, static.input.size, boot_layer=static.input)
    held.set_input(held)
    return held
