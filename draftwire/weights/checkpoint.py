"""A model's configuration and tokenizer. One that we cannot run exactly is refused."""

import hashlib
import json
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from draftwire.weights.repository import Repository

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Checkpoint(Repository):
    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__(name, revision)
        folder = self.folder
        with self.reading():
            if not any((folder / file).is_file() for file in TOKENIZER_FILES):
                raise self.refusal(f"it has no tokenizer ({', '.join(TOKENIZER_FILES)})")
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            has_own = (folder / "generation_config.json").is_file()
            ends = (
                GenerationConfig.from_pretrained(folder) if has_own else self.config
            ).eos_token_id
        self.eos_tokens = frozenset([ends] if isinstance(ends, int) else ends or ())
        pairs = json.dumps(sorted(self.tokenizer.get_vocab().items()), separators=(",", ":"))
        self.tokenizer_fingerprint = hashlib.sha256(pairs.encode()).hexdigest()
