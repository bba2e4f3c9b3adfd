"""A model's files, by hub name or folder."""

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

from draftwire.errors import DraftwireError, StartupError, first_line


class Repository:
    """Its small files are fetched at once, and its weights only when asked for."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._revision = name, revision
        self._hub_failure = None if Path(name).is_dir() else _hub_failure(name, revision)
        with self.reading():
            self.folder = self._fetch(["*.json", "*.jinja", "merges.txt", "tokenizer.model"])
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

        class Download(tqdm):  # type: ignore[type-arg]  # generic in its stubs only
            """Reports through `progress`. The hub's own subclass would obey its switch for bars."""

            def __init__(self, *args: Any, **kwargs: Any) -> None:
                kwargs["file"] = io.StringIO()
                super().__init__(*args, **kwargs)

            def display(self, *_: Any, **__: Any) -> None:
                if self.unit == "B" and self.n and self.total:
                    progress(f"downloading, {self.n / 1e9:.1f} of {self.total / 1e9:.1f} GB")

        index = self.folder / "model.safetensors.index.json"
        if index.is_file() and not (self.folder / "model.safetensors").is_file():
            places = json.loads(index.read_bytes())["weight_map"]
            names = sorted({file for tensor, file in places.items() if wanted(tensor)})
            folder = self._fetch(names, Download) if names else self.folder
            return [folder / name for name in names]
        for name in ["model.safetensors", *["pytorch_model.bin"] * pickles]:
            if (file := self._fetch([name], Download) / name).is_file():
                return [file]
        raise self.refusal("it has no safetensors weights")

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
