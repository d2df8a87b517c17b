"""The helpers for evaluators, which a config records."""

from collections.abc import Callable
from typing import Any

from nerv_jax.toolkits.paddle.script.draft import CURRENT, LayerOutput, check_fields, given, listed
from nerv_jax.toolkits.paddle.script.layers import Name, named

Maybe = LayerOutput | None


def _evaluate(name: str, type: str, layers: list[Maybe], **fields: Any) -> None:
    draft = CURRENT.get()
    inputs = [draft.resolve(layer) for layer in layers if layer is not None]
    evaluator = given(name=draft.full_name(name), type=type, input_layers=inputs, **fields)
    check_fields("EvaluatorConfig", evaluator, f"Evaluator {name!r}")
    draft.evaluators.append(evaluator)
    draft.open_models[-1]["evaluator_names"].append(evaluator["name"])


def classification_error_evaluator(
    input: LayerOutput,
    label: LayerOutput,
    name: Name = None,
    weight: Maybe = None,
    top_k: int | None = None,
    threshold: float | None = None,
) -> None:
    """Record an error rate. Like every evaluator, it changes no output and no gradient."""
    _evaluate(
        named(name, "classification_error_evaluator"),
        "classification_error",
        [input, label, weight],
        top_k=top_k,
        classification_threshold=threshold,
    )


def auc_evaluator(
    input: LayerOutput, label: LayerOutput, name: Name = None, weight: Maybe = None
) -> None:
    """Record the area under the ROC curve."""
    _evaluate(named(name, "auc_evaluator"), "last-column-auc", [input, label, weight])


def precision_recall_evaluator(
    input: LayerOutput,
    label: LayerOutput,
    positive_label: int | None = None,
    weight: Maybe = None,
    name: Name = None,
) -> None:
    """Record precision and recall."""
    name = named(name, "precision_recall_evaluator")
    _evaluate(name, "precision_recall", [input, label, weight], positive_label=positive_label)


def sum_evaluator(input: LayerOutput, name: Name = None, weight: Maybe = None) -> None:
    """Record the sum of a layer."""
    _evaluate(named(name, "sum_evaluator"), "sum", [input, weight])


def chunk_evaluator(
    input: Any,
    label: Maybe = None,
    chunk_scheme: str | None = None,
    num_chunk_types: int | None = None,
    name: Name = None,
    excluded_chunk_types: list[int] | None = None,
) -> None:
    """Record the F1 score of tagged chunks. In 2016 the label was the second of `input`."""
    _evaluate(
        named(name, "chunk_evaluator"),
        "chunk",
        [*listed(input), label],
        chunk_scheme=chunk_scheme,
        num_chunk_types=num_chunk_types,
        excluded_chunk_types=excluded_chunk_types,
    )


def column_sum_evaluator(input: LayerOutput, name: Name = None, weight: Maybe = None) -> None:
    """Record the sum of a layer's last column."""
    _evaluate(named(name, "column_sum_evaluator"), "last-column-sum", [input, weight])


def ctc_error_evaluator(input: LayerOutput, label: Maybe = None, name: Name = None) -> None:
    """Record the edit distance of the best path."""
    _evaluate(named(name, "ctc_error_evaluator"), "ctc_edit_distance", [*listed(input), label])


def pnpair_evaluator(
    input: LayerOutput,
    label: LayerOutput,
    query_id: Maybe = None,
    weight: Maybe = None,
    name: Name = None,
    info: Maybe = None,
) -> None:
    """Record the rate of pairs in the right order. `info` is `query_id` in 2016."""
    _evaluate(named(name, "pnpair_evaluator"), "pnpair", [input, label, query_id or info, weight])


def _printer(prefix: str, type: str) -> Callable[..., None]:
    def printer(input: Any, name: Name = None, num_results: int | None = None) -> None:
        """Record that Paddle printed these layers."""
        _evaluate(named(name, f"{prefix}_evaluator"), type, listed(input), num_results=num_results)

    return printer


value_printer_evaluator = _printer("value_printer", "value_printer")
gradient_printer_evaluator = _printer("gradient_printer", "gradient_printer")
maxid_printer_evaluator = _printer("maxid_printer", "max_id_printer")
maxframe_printer_evaluator = _printer("maxframe_printer", "max_frame_printer")


def classification_error_printer_evaluator(
    input: LayerOutput, label: LayerOutput, threshold: float = 0.5, name: Name = None
) -> None:
    """Record that Paddle printed each row's error."""
    name, type = (
        named(name, "classification_error_printer_evaluator"),
        "classification_error_printer",
    )
    _evaluate(name, type, [input, label], classification_threshold=threshold)


def seqtext_printer_evaluator(
    input: LayerOutput,
    result_file: str,
    id_input: Maybe = None,
    dict_file: str | None = None,
    delimited: bool | None = None,
    name: Name = None,
) -> None:
    """Record where Paddle wrote generated sequences."""
    input.parents += [id_input] if id_input else []
    _evaluate(
        named(name, "seqtext_printer_evaluator"),
        "seq_text_printer",
        [id_input, input],
        dict_file=dict_file,
        result_file=result_file,
        delimited=delimited,
    )
