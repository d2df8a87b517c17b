"""`nerv-jax translate`, and the scoring of sentence pairs."""

import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nerv_jax.errors import DataError, UsageError
from nerv_jax.files.text import read_lines
from nerv_jax.late_names import function_for

_LINES_AT_ONCE = 4096  # sorted by length together, and printed before more are read


def translate(
    model: Annotated[Path, Argument(help="An .npz, a Marian .bin, or a checkpoint of one.")],
    vocabs: Annotated[
        tuple[Path, Path], Option(metavar="SRC TRG", help="YAML, JSON or one word a line.")
    ],
    source: Annotated[str, Argument(help="Tokenised sentences, one a line; - is stdin.")] = "-",
    beam: Annotated[int, Option(metavar="N", help="The width of the beam.")] = 5,
    normalize: Annotated[
        float, Option(metavar="EXPONENT", help="Rank by log p / length**EXPONENT.")
    ] = 0.0,
    allow_unk: Annotated[bool, Option("--allow-unk", help="Allow the unknown word.")] = False,
    n_best: Annotated[bool, Option("--n-best", help="Print the whole beam, as Moses.")] = False,
    alignment: Annotated[
        bool, Option("--alignment", help="Add source-target pairs of word positions.")
    ] = False,
    ensemble: Annotated[
        list[Path] | None, Option(metavar="MODEL", help="One more model; may be repeated.")
    ] = None,
    weight: Annotated[
        list[float] | None, Option(metavar="W", help="Once for each model, in their order.")
    ] = None,
    max_length_factor: Annotated[
        float, Option(metavar="F", help="Cut a translation at F times its source's length.")
    ] = 3.0,
    batch_size: Annotated[int, Option(metavar="N", help="Sentences searched at once.")] = 32,
) -> None:
    """Translate with a dl4mt, Nematus, Amun or Marian RNN model."""
    from nerv_jax.toolkits.translation import moses
    from nerv_jax.toolkits.translation.translator import Translator

    translator = Translator([model, *(ensemble or [])], vocabs, weights=weight or None)
    options: dict[str, Any] = {
        "beam": beam,
        "normalize": normalize,
        "allow_unk": allow_unk,
        "max_length_factor": max_length_factor,
        "batch_size": batch_size,
    }
    lines = read_lines(source, universal_newlines=False)
    size = 1 if source == "-" and sys.stdin.isatty() else _LINES_AT_ONCE
    for first in itertools.count(0, size):
        if not (chunk := list(itertools.islice(lines, size))):
            return
        if not n_best and not alignment:
            _print(translator.translate(chunk, **options))
            continue
        found = translator.n_best(chunk, alignments=alignment, **options)
        if n_best:
            _print(moses.n_best_lines(found, first))
        else:
            _print(moses.aligned_line(translations[0]) for translations in found)


def score_pairs(model: Path, target: str, source: str, vocabs: tuple[Path, Path]) -> None:
    """Print the log-probability of each line of `target`, given that line of `source`."""
    if source == target == "-":
        raise UsageError("Only one side can come from stdin. Name a file for the other.")
    sources, targets = (list(read_lines(f, universal_newlines=False)) for f in (source, target))
    if len(sources) != len(targets):
        raise DataError(
            f"{source} has {len(sources)} lines and {target} has {len(targets)}. Line k of one "
            "must be the translation of line k of the other."
        )
    translator = function_for("score --source")(model, vocabs)
    _print(f"{score:.6f}" for score in translator.score(sources, targets))


def _print(lines: Iterable[str]) -> None:
    # UTF-8 in any locale; a vocabulary's stray bytes go out as they came in.
    sys.stdout.flush()
    sys.stdout.buffer.write("".join(f"{x}\n" for x in lines).encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()
