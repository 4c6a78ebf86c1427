"""Text to tokens, through Hugging Face's `tokenizers`, before and since its version 1."""

import json
import os
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from headrace.errors import HeadraceError, brief
from headrace.formats.common.faults import BadFileError
from headrace.formats.native.tokens import Tokens
from headrace.prepare.stages.work import summary


@dataclass(frozen=True)
class Tokenizer:
    definition: str
    """The text of a tokenizer.json. Workers get this, so that only one process asks the Hub."""
    field: str
    end: tuple[int, ...]

    @staticmethod
    def load(name: str, field: str, end_token: str | None) -> "Tokenizer":
        try:
            import tokenizers
        except ImportError:
            raise HeadraceError("--tokenizer needs Hugging Face's tokenizers: pip install tokenizers") from None
        path = os.path.expanduser(name)
        path = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
        try:
            is_file = os.path.exists(path) or path.lower().endswith(".json")
            loaded = tokenizers.Tokenizer.from_file(path) if is_file else tokenizers.Tokenizer.from_pretrained(name)
            # Some files ask for every text to be cut or padded to one length.
            definition = json.dumps(json.loads(loaded.to_str()) | {"truncation": None, "padding": None}, sort_keys=True)
            encoder = _encoder(definition)
        except Exception as error:
            raise HeadraceError(
                f"Can't load the tokenizer {brief(name)}: {brief(summary(error))}. Give the path of a tokenizer.json, "
                "or the name of a model on the Hugging Face Hub."
            ) from None
        if end_token is None:
            return Tokenizer(definition, field, ())
        if (end := encoder.token_to_id(end_token)) is None:
            special = [token["content"] for token in json.loads(definition).get("added_tokens") or ()]
            raise HeadraceError(f"The tokenizer has no token {brief(end_token)}. It has {brief(special)}, for example.")
        return Tokenizer(definition, field, (end,))

    def decode(self, tokens: list[int]) -> str:
        return str(_encoder(self.definition).decode(tokens, skip_special_tokens=False))

    def __call__(self, row: dict[str, Any]) -> Tokens:
        if self.field not in row:
            raise BadFileError(f"it has no field {brief(self.field)}. Give --text-field one of {brief(list(row))}.")
        if not isinstance(text := row[self.field], str):
            raise BadFileError(f"its field {brief(self.field)} is {brief(text)}, where text is needed.")
        try:
            text.encode()
        except UnicodeError:
            raise BadFileError("its text holds half of a surrogate pair, which is no character. Remove it.") from None
        return np.array([*_encoder(self.definition).encode(text).ids, *self.end], np.int64)


@lru_cache(maxsize=1)
def _encoder(definition: str) -> Any:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(definition)
    if not hasattr(loaded, "compile"):
        return loaded
    tokenizers.set_max_threads(1)  # The workers fill the cores between them.
    return loaded.compile()
