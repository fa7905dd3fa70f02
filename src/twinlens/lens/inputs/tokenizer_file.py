"""What a tokeniser's own `tokenizer.json` declares.

transformers builds some tokenisers anew from their vocabulary, and may leave out a step that the
file declares, such as SmolLM2's splitting of digits. Other engines follow the file.
"""

import json
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from twinlens.support.extras import require

NAME = "tokenizer.json"


@dataclass(frozen=True)
class TokenizerFile:
    path: Path
    splitting: tuple[Any, Any]
    """Its normaliser and its pre-tokeniser, as they are written."""
    truncation: int | None
    """The length at which an engine that reads the file cuts every text."""
    added_tokens: frozenset[str]

    @staticmethod
    def of(tokenizer: Any) -> "TokenizerFile | None":
        if (path := path_of(tokenizer)) is None:
            return None
        declared = json.loads(path.read_bytes())
        splitting = declared.get("normalizer"), declared.get("pre_tokenizer")
        truncation = (declared.get("truncation") or {}).get("max_length")
        added = frozenset(token["content"] for token in declared.get("added_tokens") or ())
        return TokenizerFile(path, splitting, truncation, added)

    def applied_to(self, tokenizer: Any) -> Any:
        """A copy of the tokeniser that splits text as the file says."""
        written = require("tokenizers", "torch", self.path).Tokenizer.from_file(str(self.path))
        copy = deepcopy(tokenizer)
        copy.backend_tokenizer.normalizer = written.normalizer
        copy.backend_tokenizer.pre_tokenizer = written.pre_tokenizer
        return copy


def path_of(tokenizer: Any) -> Path | None:
    """The file that it was loaded from, if that is on this machine."""
    home = getattr(tokenizer, "name_or_path", "")
    if not home or not hasattr(tokenizer, "backend_tokenizer"):
        return None
    if Path(home).is_dir():
        found = Path(home, NAME)
    elif vocabulary := tokenizer.init_kwargs.get("vocab_file"):  # in the revision that was loaded
        found = Path(vocabulary).with_name(NAME)
    elif home.count("/") <= 1:
        found = Path(
            str(require("huggingface_hub", "torch", home).try_to_load_from_cache(home, NAME))
        )
    else:
        return None
    return found if found.is_file() else None
