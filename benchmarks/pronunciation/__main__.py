"""Train on CMUdict, and print the error rates on held-out words, the time and the size of the code.

Each run has a process of its own. Its time goes from lists of ids to the decoded test words, and
includes importing the library and all compilation.
"""

import argparse
import ast
import io
import itertools
import multiprocessing
import tokenize
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from benchmarks.pronunciation import task

LIBRARIES = {"ours": [], "pytorch": ["pytorch_loop"]}  # with the other files that they need


def size(programs):
    """Lines and tokens of code, without imports, comments and the docstring."""
    lines = tokens = 0
    for program in programs:
        source = Path(__file__).with_name(f"{program}.py").read_text(encoding="utf-8")
        kinds = ast.Import | ast.ImportFrom
        first = max(node.end_lineno for node in ast.parse(source).body if isinstance(node, kinds))
        places = [
            token.start[0]
            for token in tokenize.generate_tokens(io.StringIO(source).readline)
            if token.start[0] > first and token.string.strip() and token.type != tokenize.COMMENT
        ]
        lines, tokens = lines + len(set(places)), tokens + len(places)
    return lines, tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=task.EPOCHS, default=task.EPOCHS)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, help=f"by default {task.EPOCHS}")
    options = parser.parse_args()
    everything, test = task.split()
    test_words, wanted = zip(*test, strict=True)
    for model, seed, library in itertools.product(options.models, options.seeds, options.libraries):
        train = [pair for pair in everything if model != "ctc" or task.fits_ctc(*pair)]
        program, epochs = f"{model}_{library}", options.epochs or task.EPOCHS[model]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found, seconds = process.submit(
                task.timed, program, train, test_words, epochs, seed
            ).result()
        edits = list(map(Levenshtein.distance, found, wanted))
        lines, tokens = size([program, *LIBRARIES[library]])
        print(
            f"{model}, {library}, seed {seed}, {epochs} epochs of {len(train)} words: "
            f"{sum(edits) / sum(map(len, wanted)):.2%} of sounds and "
            f"{sum(map(bool, edits)) / len(edits):.2%} of {len(edits)} words wrong, "
            f"{seconds:.1f} s, {lines} lines, {tokens} tokens",
            flush=True,
        )


if __name__ == "__main__":
    main()
