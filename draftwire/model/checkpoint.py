"""Finds a model by hub name or folder, and refuses one that we cannot run exactly."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import constants, model_info, snapshot_download
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from tqdm import tqdm
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from draftwire.errors import DraftwireError, StartupError, first_line
from draftwire.model.families import text_config

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Checkpoint:
    """A model's configuration and tokenizer. Its weights are fetched only when asked for."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._revision = name, revision
        self._hub_failure = None if Path(name).is_dir() else _hub_failure(name, revision)
        with self.reading():
            folder = self._fetch(["*.json", "*.jinja", "merges.txt", "tokenizer.model"])
            if not (folder / "config.json").is_file():
                raise self.refusal("it has no config.json")
            if not any((folder / file).is_file() for file in TOKENIZER_FILES):
                raise self.refusal(f"it has no tokenizer ({', '.join(TOKENIZER_FILES)})")
            self.config = text_config(AutoConfig.from_pretrained(folder, trust_remote_code=False))
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            has_own = (folder / "generation_config.json").is_file()
            ends = (
                GenerationConfig.from_pretrained(folder) if has_own else self.config
            ).eos_token_id
        self.eos_tokens = frozenset([ends] if isinstance(ends, int) else ends or ())
        pairs = json.dumps(sorted(self.tokenizer.get_vocab().items()), separators=(",", ":"))
        self.tokenizer_fingerprint = hashlib.sha256(pairs.encode()).hexdigest()

    def weight_files(self, progress: Callable[[str], None]) -> list[Path]:
        class Download(tqdm):  # type: ignore[type-arg]  # generic in its stubs only
            """Reports through `progress`. The hub's own subclass would obey its switch for bars."""

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                kwargs["file"] = io.StringIO()
                super().__init__(*args, **kwargs)

            def display(self, *_: Any, **__: Any) -> None:
                if self.unit == "B" and self.n and self.total:
                    progress(f"downloading, {self.n / 1e9:.1f} of {self.total / 1e9:.1f} GB")

        folder = self._fetch(["model*.safetensors"], Download)
        index = folder / "model.safetensors.index.json"
        if (folder / "model.safetensors").is_file():
            return [folder / "model.safetensors"]
        if not index.is_file():
            raise self.refusal("it has no safetensors weights")
        return [
            folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())
        ]

    def refusal(self, reason: str) -> StartupError:
        return StartupError(f"cannot load {self.name}: {reason}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Names the model in any failure: its readers raise errors of many unrelated types."""
        try:
            yield
        except DraftwireError:
            raise
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise self.refusal(
                "no such folder, and no such model open to you on the hub"
            ) from error
        except LocalEntryNotFoundError as error:
            cause = self._hub_failure or first_line(error.__cause__ or error)
            raise self.refusal(f"no such folder, and the hub did not give it ({cause})") from error
        except Exception as error:
            raise self.refusal(first_line(error)) from error

    def _fetch(self, patterns: list[str], bar: Any = None) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        return Path(
            snapshot_download(
                self.name,
                revision=self._revision,
                allow_patterns=patterns,
                tqdm_class=bar,
                local_files_only=self._hub_failure is not None,
            )
        )


def _hub_failure(name: str, revision: str | None) -> str | None:
    """Why only the cache can be used, if so. A download's own first request has no time limit."""
    try:
        model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        return None if isinstance(error, RepositoryNotFoundError) else first_line(error)
    return None
