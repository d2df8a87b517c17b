"""What else people give for a config, told by its first bytes."""

import re

# A length below 4 GiB; then the model's type, in a ModelConfig that a TrainerConfig may wrap.
MERGED = re.compile(
    rb".{4}\0{4}(\n[\x80-\xff]{0,4}[\0-\x7f])?\n(\x02nn|\x0crecurrent_nn|\x08multi_nn)", re.DOTALL
)
_PARAMETERS = "Open it with paddle_model(config, parameters), or with load_params"
_OTHER_FILES = {
    rb"(?s).{257}ustar": f"a tar of parameters, which holds no config. {_PARAMETERS}",
    rb"[\0\1]\0{3}[\4\10]\0{3}": f"one parameter of a pass directory. {_PARAMETERS}",
    rb"PK\x03\x04": "a zip archive. Unpack it first",
}


def other_file(head: bytes) -> str | None:
    """What a file is and how to open it, if it is known to be no config."""
    return next((what for sign, what in _OTHER_FILES.items() if re.match(sign, head)), None)
