"""Train a small language model on Python's own reference manual, and print a sample."""

import random
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import nerv_jax as nj

paragraphs = dict.fromkeys(p for topic in topics.values() for p in topic.lower().split("\n\n"))
lines = [" ".join(re.findall(r"\w+(?:’\w+)?|[.,:;?]", paragraph)) for paragraph in paragraphs]
lines = [line + "\n" for line in lines if line.count(" ") > 5]
random.Random(0).shuffle(lines)


def show(state, report):
    print(
        f"epoch {report.epoch}: training perplexity {report.train_perplexity:.1f}, "
        f"validation perplexity {report.valid_perplexity:.1f}",
        flush=True,
    )


with tempfile.TemporaryDirectory() as folder:
    train, valid, run = (Path(folder, name) for name in ("train.txt", "valid.txt", "run"))
    valid.write_text("".join(lines[: len(lines) // 10]), encoding="utf-8")
    train.write_text("".join(lines[len(lines) // 10 :]), encoding="utf-8")
    nj.train_language_model(train, valid, out=run, config="demo", callback=show)
    model, vocabulary = nj.load_model(run), nj.Vocabulary.load(run)

print("\nA sample:\n" + nj.sample(model, vocabulary, "the", length=80, temperature=0.7))
