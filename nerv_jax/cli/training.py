"""`nerv-jax train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nerv_jax.errors import UsageError
from nerv_jax.files.commands import Typed
from nerv_jax.late_names import function_for

if TYPE_CHECKING:
    from nerv_jax.train.state import Report


def train(
    config: Annotated[
        str | None, Argument(help="A config file, or a recipe's name such as ptb-small.")
    ] = None,
    *,
    train: Annotated[str, Option(help="Text, one sentence a line; or features, with --model.")],
    valid: Annotated[str | None, Option(help="Held-out data of the same kind.")] = None,
    out: Annotated[Path, Option(help="The run folder; or the model file, with --model.")],
    epochs: Annotated[int | None, Option(help="How many epochs in all.")] = None,
    unit: Annotated[str | None, Option(help="word or char.")] = None,
    tokenizer: Annotated[
        Path | None, Option(help="Train on subwords: a tokenizer.json or a SentencePiece model.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a config field.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out or --run.")] = False,
    tune: Annotated[bool, Option("--tune", help="First find the fastest kernels here.")] = False,
    model: Annotated[Path | None, Option(help="A TNet or Kaldi model to fine-tune.")] = None,
    labels: Annotated[str | None, Option(help="Frame labels for --train: MLF or ark.")] = None,
    valid_labels: Annotated[str | None, Option(help="Frame labels for --valid.")] = None,
    label_map: Annotated[Path | None, Option(help="The class names of an MLF.")] = None,
    feature_transform: Annotated[Path | None, Option(help="A network to apply first.")] = None,
    to: Annotated[str | None, Option(help="The format of the fine-tuned model.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that model file.")] = False,
    run: Annotated[Path | None, Option(help="A run folder for fine-tuning.")] = None,
    allow_commands: Annotated[
        bool, Option("--allow-commands", help="Also run the commands inside script files.")
    ] = False,
) -> None:
    """Train a language model on text, or fine-tune a model on labelled frames."""
    for_frames = {
        "labels": labels,
        "valid-labels": valid_labels,
        "label-map": label_map,
        "feature-transform": feature_transform,
        "to": to,
        "run": run,
        "overwrite": overwrite,
        "allow-commands": allow_commands,
    }
    changes = list(settings or [])
    if model is None:
        from nerv_jax.language.training import train_language_model

        _refuse(for_frames, "needs --model")
        changes += [] if epochs is None else [f"run.epochs={epochs}"]
        if tokenizer is not None:
            _refuse({"unit": unit not in (None, "subword")}, "does not go with --tokenizer")
            changes += ["text.unit=subword", f"text.vocabulary_file={tokenizer}"]
        changes += [] if unit is None else [f"text.unit={unit}"]
        train_language_model(
            train, valid, out=out, config=config, settings=changes, resume=resume, tune=tune,
            callback=lambda _, report: _print(report, "perplexity"),
        )  # fmt: skip
        return

    from nerv_jax.config.classes import TrainerConfig
    from nerv_jax.config.recipe import find_config

    for_text = {"unit": unit, "tokenizer": tokenizer, "tune": tune}
    _refuse(for_text, "is for language models, not for --model")
    if labels is None:
        raise UsageError("Fine-tuning needs --labels, with a class for each frame of --train.")
    recipe = TrainerConfig.from_file(find_config(config)) if config else None
    function_for("train --model")(
        model, Typed(train), Typed(labels), out, allow_commands=allow_commands,
        valid_features=valid and Typed(valid), valid_labels=valid_labels and Typed(valid_labels),
        label_map=label_map,
        feature_transform=feature_transform, epochs=epochs, config=recipe, settings=changes,
        run=run, resume=resume,
        out_format=to, overwrite=overwrite, on_epoch=lambda report: _print(report, "loss"),
    )  # fmt: skip


def _refuse(options: dict[str, Any], why: str) -> None:
    for name in (name for name, value in options.items() if value):
        raise UsageError(f"--{name} {why}.")


def _print(report: "Report", measure: str) -> None:
    line = report.to_dict()
    words = [f"epoch {report.epoch}"]
    for name in (measure, *report.train_metrics):
        for side in ("train", "valid"):
            if (value := line.get(f"{side}_{name}")) is not None:
                words.append(f"{side} {name} {value:.{2 if name == 'perplexity' else 4}f}")
    if report.learning_rate is not None:
        words.append(f"rate {report.learning_rate:.3g}")
    print(" | ".join([*words, f"{report.tokens_per_second:,.0f} tokens/s"]), flush=True)
