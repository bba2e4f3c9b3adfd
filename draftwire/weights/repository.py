"""A model's files, by hub name or folder."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, model_info
from huggingface_hub.errors import (
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)
from tqdm import tqdm

from draftwire.errors import DraftwireError, StartupError, first_line

SMALL_FILES = (
    *("generation_config.json", "model.safetensors.index.json", "chat_template.json", "*.jinja"),
    *("tokenizer*.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json"),
)
WEIGHTS, PICKLE = "model.safetensors", "pytorch_model.bin"


class Repository:
    """Its small files are fetched at once, and its weights only when asked for.

    They are fetched one by one, as transformers does: a mirror may not list a commit's tree.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.folder = name, Path(name)
        self._on_hub: set[str] = set()
        self._hub_failure: str | None = None  # why only the cache can be used
        if not self.folder.is_dir():
            with self.reading():
                self._open_on_hub(revision)
        if not (self.folder / "config.json").is_file():
            raise self.refusal("it has no config.json")

    def config_json(self) -> dict[str, Any]:
        return dict(json.loads((self.folder / "config.json").read_bytes()))

    def weight_files(
        self,
        progress: Callable[[str], None],
        *,
        wanted: Callable[[str], object] = bool,
        pickles: bool = False,
    ) -> list[Path]:
        """The files that may hold a `wanted` tensor. With `pickles`, pytorch_model.bin will do."""
        index = self.folder / "model.safetensors.index.json"
        if index.is_file() and not (self.folder / WEIGHTS).is_file():
            places = json.loads(index.read_bytes())["weight_map"]
            names = sorted({file for tensor, file in places.items() if wanted(tensor)})
        else:
            names = [
                PICKLE if pickles and self._has(PICKLE) and not self._has(WEIGHTS) else WEIGHTS
            ]
        for name in names:
            self._fetch(name, _bar(name, progress))
            if not self._has(name):
                raise self.refusal(
                    f"the hub did not give {name} ({self._hub_failure})"
                    if self._hub_failure
                    else f"it has no safetensors weights in {name}"
                )
        return [self.folder / name for name in names]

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

    def _open_on_hub(self, revision: str | None) -> None:
        try:  # with a time limit, which a download does not keep to
            info = model_info(self.name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            self._on_hub = {file.rfilename for file in info.siblings or ()}
        except RepositoryNotFoundError:
            raise
        except Exception as error:
            self._hub_failure = first_line(error)
        offline = self._hub_failure is not None
        if offline or "config.json" in self._on_hub:
            config = hf_hub_download(
                self.name, "config.json", revision=revision, local_files_only=offline
            )
            self.folder = Path(config).parent
            for name in self._on_hub:
                if any(fnmatch(name, pattern) for pattern in SMALL_FILES):
                    self._fetch(name)

    def _has(self, name: str) -> bool:
        return name in self._on_hub or (self.folder / name).is_file()

    def _fetch(self, name: str, bar: Any = None) -> None:
        """The cache names the folder after its commit, so a branch that moves cannot mix files."""
        if name in self._on_hub:
            hf_hub_download(self.name, name, revision=self.folder.name, tqdm_class=bar)


def _bar(name: str, progress: Callable[[str], None]) -> type:
    class Download(tqdm):  # type: ignore[type-arg]  # generic in its stubs only
        """Reports through `progress`. The hub's own subclass would obey its switch for bars."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs["file"] = io.StringIO()
            super().__init__(*args, **kwargs)

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.n and self.total:
                progress(f"downloading {name}, {self.n / 1e9:.1f} of {self.total / 1e9:.1f} GB")

    return Download
