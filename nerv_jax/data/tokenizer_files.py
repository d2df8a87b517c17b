"""The files of `tokenizers` and SentencePiece, each run by its own library."""

import base64
import json
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from nerv_jax.errors import DataError
from nerv_jax.late_names import optional

# A `tokenizer.json` does not say which of its special tokens ends a text.
_ENDS = ("<eos>", "</s>", "<|endoftext|>", "<|end_of_text|>", "[EOS]", "[SEP]")
_UNKNOWN = "<unk>"


class SentencePiece:
    """A SentencePiece model. `end` and `unknown` are its own marks, if it has them."""

    kind = "sentencepiece"
    file_name = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        library = optional("sentencepiece", "subwords", "This tokenizer")
        try:
            # A file that is cut between two pieces would load, without its later settings.
            fields: Any = UnknownFieldSet(Empty.FromString(content))
            if all(field.field_number == 1 for field in fields):
                raise ValueError("its settings are missing")
            own = self._own = library.SentencePieceProcessor(model_proto=content)
            self.tokens: list[str] = own.id_to_piece(list(range(own.get_piece_size())))
        except (DecodeError, RuntimeError, ValueError) as error:
            raise DataError(
                f"This SentencePiece model is damaged or cut short ({error}). Copy it again."
            ) from None
        self.content = content
        self.end = self.tokens[own.eos_id()] if own.eos_id() >= 0 else None
        self.unknown: str | None = self.tokens[own.unk_id()]

    @staticmethod
    def begins(head: bytes) -> bool:
        """Whether these are the tags of a first piece, its text and its score."""
        return len(head) > 4 and head[:4:2] == b"\n\n" and head[4 + head[3] :][:1] == b"\x15"

    def stored(self) -> Any:
        return base64.b64encode(self.content).decode()

    def encode(self, line: str) -> list[int]:
        return self._own.encode(line)

    def decode(self, ids: list[int]) -> str:
        return self._own.decode(ids)


class Tokenizers:
    """A `tokenizer.json` of Hugging Face's library, with the members of `SentencePiece`."""

    kind = "tokenizers"
    file_name = "tokenizer.json"

    def __init__(self, spec: dict[str, Any]) -> None:
        library = optional("tokenizers", "subwords", "This tokenizer")
        self.content = json.dumps(spec).encode()
        try:
            plain = _for_whole_lines(spec)
            own = library.Tokenizer.from_str(json.dumps(plain))
            self._own = own.compile() if hasattr(own, "compile") else own  # from 1.0 on
            self.tokens = _by_id(self._own.get_vocab())
            added = {token["content"] for token in spec.get("added_tokens") or ()}
            model = plain["model"]
            number = model.get("unk_id")
            self.unknown = model.get("unk_token") if number is None else self.tokens[number]
        except Exception as error:  # before 1.0, the library raises nothing narrower
            raise DataError(
                f"tokenizers {library.__version__} cannot read it ({error}). Copy it again, or "
                "upgrade that library."
            ) from None
        self.end = next((end for end in _ENDS if end in added and end != self.unknown), None)

    @staticmethod
    def is_spec(data: Any) -> bool:
        return isinstance(data, dict) and isinstance(data.get("model"), dict)

    def stored(self) -> Any:
        return json.loads(self.content)

    def encode(self, line: str) -> list[int]:
        try:
            return self._own.encode(line, add_special_tokens=False).ids
        except Exception as error:
            raise DataError(
                f"The tokenizer cannot encode {line!r:.60} ({error}). Give it an unknown token."
            ) from None

    def decode(self, ids: list[int]) -> str:
        return self._own.decode(ids, skip_special_tokens=False)


Tokenizer = SentencePiece | Tokenizers


def from_stored(kind: str, stored: Any) -> Tokenizer:
    """The tokenizer of that `kind` whose `stored()` this is."""
    if kind == Tokenizers.kind:
        return Tokenizers(stored)
    return SentencePiece(base64.b64decode(stored, validate=True))


def _for_whole_lines(spec: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that cut, pad or vary a line's tokens, or drop some of its text."""
    model = dict(spec["model"])
    if "merges" in model:
        model["dropout"] = None
        if not model.get("unk_token"):
            # The added tokens go in first, or the library would number them after the new one.
            added = {token["content"]: token["id"] for token in spec.get("added_tokens") or ()}
            ids = added | model["vocab"]
            model["vocab"] = {_UNKNOWN: max(ids.values()) + 1} | ids
            model["unk_token"] = _UNKNOWN
    return spec | {"model": model, "truncation": None, "padding": None}


def _by_id(ids: dict[str, int]) -> list[str]:
    tokens = {id: token for token, id in ids.items()}
    if max(tokens) >= 2 * len(tokens):
        raise ValueError(f"it has {len(tokens)} tokens, and ids up to {max(tokens)}")
    return [tokens.get(id, f"<no token {id}>") for id in range(max(tokens) + 1)]
