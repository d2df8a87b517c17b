"""TNet's text networks."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from nerv_jax.files.text import head_text
from nerv_jax.formats.registry import Format

if TYPE_CHECKING:
    from nerv_jax.model import Model

_TAGS = re.compile(
    r"<(\w+linearity|rbm|rbmsparse|recurrent|sigmoid|softmax|blocksoftmax|expand|copy|transpose"
    r"|bias|window|log|blockarray|block|endblock)>",
    re.IGNORECASE,
)


def dialect(head: bytes) -> str | None:
    """Whether text that starts with `head` is a network of "tnet" or "kaldi", or neither.

    Early Kaldi files have TNet's tags, so the spelling of the first array decides.
    """
    text = head_text(head)
    if not re.match(r"\s*(<\w+>\s*[-+0-9]|<(Nnet\w*|TransitionModel)>|<endblock>)", text, re.I):
        return None
    if array := re.search(r"\[|<Nnet|(?<![^\s0-9>])[mv]\s*[0-9]", text):
        return "tnet" if array[0][0] in "mv" else "kaldi"
    tags = re.findall(r"<\S+?>", text)
    is_tnet = all(map(_TAGS.fullmatch, tags)) or "<blockarray>" in map(str.lower, tags)
    return "tnet" if is_tnet else "kaldi"


def _recognise(path: Path, head: bytes) -> bool:
    # An empty file is TNet's identity, but under any other suffix more likely a failed copy.
    is_identity = path.suffix.lower() == ".tnet" and path.is_file() and not head.strip()
    return is_identity or dialect(head) == "tnet"


def _read(path: Path) -> "Model":
    from nerv_jax.toolkits.speech.tnet.reader import read_model

    return read_model(path)


def _write(path: Path, model: "Model") -> None:
    from nerv_jax.toolkits.speech.tnet.writer import write_model

    write_model(path, model)


FORMAT = Format(_recognise, read_model=_read, write_model=_write)
