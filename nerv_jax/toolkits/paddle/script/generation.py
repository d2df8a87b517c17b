"""`beam_search`: a group that reads its own choices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nerv_jax.toolkits.paddle.script.attributes import ParameterAttribute
from nerv_jax.toolkits.paddle.script.draft import CURRENT, LayerOutput, listed, require
from nerv_jax.toolkits.paddle.script.evaluators import seqtext_printer_evaluator
from nerv_jax.toolkits.paddle.script.groups import StaticInput, memory, recurrent_group
from nerv_jax.toolkits.paddle.script.layers import Name, make_layer, named, size_of
from nerv_jax.toolkits.paddle.script.mixed import embedding_layer

_CHOICE = "__beam_search_predict__"


@dataclass
class GeneratedInput:
    """The embedding of the id, one of `size`, that was chosen a step ago."""

    size: int
    embedding_name: str
    embedding_size: int


def beam_search(
    step: Callable[..., Any],
    input: Any,
    bos_id: int,
    eos_id: int,
    beam_size: int,
    max_length: int = 500,
    name: Name = None,
    num_results_per_sample: int | None = None,
    **printing: Any,
) -> Any:
    """Generate ids by the probabilities that `step` gives. `printing` is 2016's printer."""
    draft, name, inputs = CURRENT.get(), named(name, "beam_search"), listed(input)
    statics = [x for x in inputs if isinstance(x, StaticInput)]
    fed = [(place, x) for place, x in enumerate(inputs) if isinstance(x, GeneratedInput)]
    require(
        len(fed) == 1 == len(inputs) - len(statics),
        "The input of beam_search is one GeneratedInput, and StaticInputs.",
    )
    (place, words), end = fed[0], f"__{name}_eos_layer__"

    def choosing(*held: LayerOutput) -> list[LayerOutput]:
        draft.open_models[-1]["generator"] = {
            "max_num_frames": max_length,
            "eos_layer_name": draft.full_name(end),
            "num_results_per_sample": num_results_per_sample or beam_size,
            "beam_size": beam_size,
        }
        last = memory(_CHOICE, words.size, boot_with_const_id=bos_id)
        table = ParameterAttribute(words.embedding_name)
        word = embedding_layer(last, words.embedding_size, param_attr=table)
        scores, *others = listed(step(*held[:place], word, *held[place:]))
        choice = make_layer(_CHOICE, "maxid", [scores], size_of(scores), beam_size=beam_size)
        make_layer(end, "eos_id", [choice], 2, eos_id=eos_id)
        return [choice, *others]

    results = recurrent_group(choosing, statics, name=name)
    if printing:
        seqtext_printer_evaluator(listed(results)[0], **printing)
    return results
