"""A whole model in one GGUF file, or in a split set of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from draftwire.weights.gguf.architectures import config_of
from draftwire.weights.gguf.described import Described
from draftwire.weights.gguf.header import read_header
from draftwire.weights.gguf.tensors import parts_of
from draftwire.weights.gguf.tokenizer import end_tokens, tokenizer_of

SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


class GgufModel:
    """Raises ValueError for files that are damaged, or hold what we do not run."""

    def __init__(self, files: Sequence[Path]) -> None:
        headers = [read_header(each) for each in files]
        self.files, self._metadata = [*files], headers[0][0]
        if (count := self._metadata.get("split.count") or 1) != len(files):
            raise ValueError(
                f"{files[0].name} is one of {count} files, whose names must end as"
                f" -00001-of-{count:05}.gguf does"
            )
        if self._metadata.get("general.type") == "adapter":
            raise ValueError("it is a LoRA adapter: merge it first, with llama-export-lora")
        if "general.architecture" not in self._metadata:
            raise ValueError("its metadata lacks general.architecture")
        if any(key.startswith("prism.hadamard.") for key in self._metadata):
            raise ValueError("its weights are rotated by a Hadamard transform, which cannot run")
        described = Described(self._metadata, {k: v for _, own in headers for k, v in own.items()})
        # What it holds of the files of a checkpoint, by their names.
        self.json = {
            "config.json": config_of(described),
            "generation_config.json": self._sampling(),
        }
        self.parts = [*parts_of(described)]

    def tokenizer(self) -> tuple[Any, set[int]]:
        """With all of its end tokens."""
        tokenizer = tokenizer_of(self.files[0], self._metadata)
        return tokenizer, end_tokens(tokenizer, self._metadata)

    def _sampling(self) -> dict[str, Any]:
        """They are stored in fp32, in which 0.6 is 0.60000002."""
        keys = (key.rpartition(".") for key in self._metadata)
        own = {
            name: self._metadata[f"{at}.{name}"] for at, _, name in keys if at == "general.sampling"
        }
        return {SAMPLING.get(k, k): round(v, 6) for k, v in own.items() if not isinstance(v, str)}
