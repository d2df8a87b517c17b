"""The commands that use a trained language model."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import nerv_jax as nj
from nerv_jax.cli.translation import score_pairs
from nerv_jax.errors import UsageError
from nerv_jax.files.text import read_lines

Run = Annotated[Path, Argument(help="A run folder.")]
Text = Annotated[str, Argument(help="A text file with one sentence a line, or - for stdin.")]


def evaluate(
    run: Run,
    text: Text,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    batch_size: Annotated[
        int | None, Option(min=1, help="Read the text as this many streams, which is faster.")
    ] = None,
) -> None:
    """Print a language model's perplexity on a text."""
    model, vocabulary = _open(run)
    corpus = nj.Corpus.read(text, vocabulary)
    result = nj.evaluate_text(model, corpus, batch_size=batch_size)
    rate = corpus.unknown / corpus.size
    if as_json:
        figures = {"perplexity": result.perplexity, "tokens": result.tokens, "loss": result.loss}
        print(json.dumps(figures | {"unknown": corpus.unknown, "unknown_rate": rate}))
    else:
        print(f"perplexity {result.perplexity:.2f} on {result.tokens:,} tokens, {rate:.2%} unknown")


def score(
    run: Annotated[Path, Argument(help="A run folder, or a translation model.")],
    text: Text,
    per_token: Annotated[
        bool, Option("--per-token", help="A score for each token, and then the line's end.")
    ] = False,
    source: Annotated[str | None, Option(help="The sentences that TEXT translates.")] = None,
    vocabs: Annotated[
        tuple[Path, Path] | None, Option(metavar="SRC TRG", help="A translation's vocabularies.")
    ] = None,
) -> None:
    """Print each line's natural-log probability, or each sentence pair's."""
    if source is not None or vocabs is not None:
        if source is None or vocabs is None or per_token:
            raise UsageError("Sentence pairs need --source and --vocabs, and take no --per-token.")
        score_pairs(run, text, source, vocabs)
        return

    from nerv_jax.language.scoring import token_scores

    for scores in token_scores(*_open(run), read_lines(text)):
        print(*(f"{value:.6f}" for value in (scores if per_token else [scores.sum(dtype=float)])))


def sample(
    run: Run,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    length: Annotated[int, Option(help="How many tokens to draw.")] = 100,
    temperature: Annotated[float, Option(help="Lower is safer; 0 takes the likeliest.")] = 1.0,
    top_k: Annotated[int | None, Option(help="Draw among this many likeliest tokens.")] = None,
    seed: Annotated[int, Option(help="Another seed gives another text.")] = 0,
    allow_unk: Annotated[bool, Option("--allow-unk", help="Let <unk> be drawn.")] = False,
) -> None:
    """Print text drawn from a language model."""
    text = nj.sample(
        *_open(run), prompt, length=length, temperature=temperature, top_k=top_k, seed=seed,
        allow_unknown=allow_unk,
    )  # fmt: skip
    print(text)


def rescore(
    run: Run,
    nbest: Annotated[str, Argument(help="Lines of: id ||| text ||| features ||| score.")],
    weight: Annotated[float, Option(help="The factor on the old scores.")] = 1.0,
) -> None:
    """Rank an n-best list anew, adding a language model's scores."""
    lines = nj.rescore(*_open(run), read_lines(nbest), weight=weight, name=nbest)
    sys.stdout.writelines(line + "\n" for line in lines)


def _open(run: Path) -> tuple[Any, Any]:
    from nerv_jax.data.vocabulary import FILE_NAME

    model = nj.load_model(run)
    if not (run.expanduser() / FILE_NAME).is_file():
        raise UsageError(
            f"{run} has no {FILE_NAME}. Name the run folder of a language model; a "
            "translation model is scored with --source and --vocabs."
        )
    return model, nj.Vocabulary.load(run)
