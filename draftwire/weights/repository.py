"""A model's files, by hub name or folder."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import constants, hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # its __all__ is computed
    hf_raise_for_status,
    http_backoff,
)
from tqdm import tqdm

from draftwire.errors import DraftwireError, StartupError, first_line
from draftwire.weights.gguf.names import choose, models_among, split_name, split_set, tagged
from draftwire.weights.prefetch import AT_ONCE

if TYPE_CHECKING:
    from draftwire.weights.gguf.model import GgufModel

Progress = Callable[[str], None]  # is told what is being fetched or loaded

CONFIG, ADAPTER = "config.json", "adapter_config.json"
WEIGHTS, INDEX, PICKLE = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
SMALL_FILES = (
    *(ADAPTER, INDEX, "generation_config.json", "chat_template.json", "*.jinja"),
    *("tokenizer*.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *(
        "special_tokens_map.json",
        "added_tokens.json",
        "quantize_config.json",
        "hf_quant_config.json",
    ),
)


class Repository:
    """Its small files are fetched at once, and its weights only when asked for.

    They are fetched one by one, as transformers does: a mirror may not list a commit's tree.
    GGUF files are fetched at once, since they hold the config and the tokenizer too.
    """

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        progress: Progress = lambda _: None,
    ) -> None:
        (self._place, self._tag), self.name = split_name(name), name
        self.folder, self._revision = Path(self._place), revision
        self.gguf: GgufModel | None = None
        self._on_hub: set[str] = set()
        self._hub_failure: Exception | None = None  # why only the cache is used
        with self.reading():
            if not self.folder.is_dir():
                self._open_on_hub()
            if self._tag or (not any(map(self._has, (WEIGHTS, INDEX, PICKLE))) and self._ggufs()):
                self.gguf = self._open_gguf(progress)
            else:
                self._require_whole_model()

    def has(self, *names: str) -> bool:
        """Whether it has any of these. The hub is waited for only if the cache has none."""
        if self._hub_failure and not any(map(self._has, names)):
            self._ask_again(self._hub_failure, names[0])
        return any(map(self._has, names))

    def config_json(self) -> dict[str, Any]:
        return self.read_json(CONFIG)

    def text_config(self) -> dict[str, Any]:
        config = self.config_json()
        return config.get("text_config") or config

    def read_json(self, name: str) -> dict[str, Any]:
        """The fields of a small file, or none if there is no such file."""
        if self.gguf:
            return self.gguf.json.get(name, {})
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise self.damage(name, error) from error

    def weight_files(
        self,
        progress: Progress,
        *,
        wanted: Callable[[str], object] = bool,
        pickles: bool = False,
    ) -> list[Path]:
        """The files that may hold a `wanted` tensor. With `pickles`, pytorch_model.bin will do."""
        with self.reading():
            names = [WEIGHTS]
            if self.has(WEIGHTS, INDEX, PICKLE) and not (self.folder / WEIGHTS).is_file():
                if self._has(INDEX):
                    places = self.read_json(INDEX)["weight_map"]
                    names = sorted({file for tensor, file in places.items() if wanted(tensor)})
                elif pickles and not self._has(WEIGHTS):
                    names = [PICKLE]
            for name in names:
                if not self.has(name):
                    raise self.refusal(f"it has no safetensors weights in {name}")
            return self._fetch_all(names, progress)

    def refusal(self, reason: str) -> StartupError:
        return StartupError(f"cannot load {self.name}: {reason}")

    def damage(self, name: str, error: Exception) -> StartupError:
        cause = first_line(error)
        return self.refusal(f"{name} cannot be read ({cause}): put a good copy in {self.folder}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Names the model in any failure: its readers raise errors of many unrelated types."""
        try:
            yield
        except DraftwireError:
            raise
        except GatedRepoError as error:
            raise self.refusal(
                f"it is gated: accept its licence at {constants.ENDPOINT}/{self._place},"
                " and set HF_TOKEN to a token of the account that did"
            ) from error
        except RevisionNotFoundError as error:
            raise self.refusal(f"it has no revision {self._revision or 'main'}") from error
        except (HFValidationError, RepositoryNotFoundError) as error:
            if self._place.endswith(".gguf"):
                raise self.refusal("no such file; one on the hub is REPOSITORY:FILE") from error
            raise self.refusal(
                "no such folder, and no such model open to you on the hub"
            ) from error
        except LocalEntryNotFoundError as error:
            raise self._not_given("a file", error.__cause__ or error) from error
        except Exception as error:
            raise self.refusal(first_line(error)) from error

    def _require_whole_model(self) -> None:
        has_config = self.has(CONFIG)
        if self._has(ADAPTER) and not (has_config and self.has(WEIGHTS, INDEX, PICKLE)):
            base = self.read_json(ADAPTER).get("base_model_name_or_path") or "its base model"
            raise self.refusal(
                f"it is a LoRA or other PEFT adapter, not a whole model: merge it into {base}"
                " with PEFT's merge_and_unload(), and give the folder that you save that in"
            )
        if not has_config:
            raise self.refusal("it has no config.json")

    def _ggufs(self) -> set[str]:
        here = (*self.folder.glob("*.gguf"), *self.folder.glob("*/*.gguf"))
        names = self._on_hub or {str(each.relative_to(self.folder)) for each in here}
        return {name for name in names if name.endswith(".gguf")}

    def _open_gguf(self, progress: Progress) -> "GgufModel":
        from draftwire.weights.gguf.model import GgufModel  # gpu-check may run without gguf

        if Path(self.name).is_file():
            names = split_set(self._tag)
        else:
            if self._hub_failure and not tagged(models_among(self._ggufs()), self._tag):
                self._ask_again(self._hub_failure, self._tag)
            names = choose(self._ggufs(), self._tag)
        for name in names:
            if not self.has(name):
                raise self.refusal(f"it lacks the file {name}")
        return GgufModel(self._fetch_all(names, progress))

    def _fetch_all(self, names: list[str], progress: Progress) -> list[Path]:
        bar, rest = _bar(names[0] if len(names) == 1 else f"{len(names)} files", progress), names
        if not self.folder.is_dir():  # the first file settles the commit
            self._fetch(names[0], bar)
            rest = names[1:]
        with ThreadPool(AT_ONCE) as threads:
            threads.map(partial(self._fetch, bar=bar), rest, 1)
        return [self.folder / name for name in names]

    def _not_given(self, name: str, cause: BaseException) -> StartupError:
        if self.folder.is_dir():
            return self.refusal(f"the hub did not give {name} ({first_line(cause)})")
        what = f"its revision {self._revision}" if self._revision else "it"
        return self.refusal(
            f"no such folder, and the hub did not give {what} ({first_line(cause)})"
        )

    def _open_on_hub(self) -> None:
        try:  # with a time limit, which a download does not keep to
            limit = constants.HF_HUB_ETAG_TIMEOUT
            info = model_info(self._place, revision=self._revision, timeout=limit)
        except (HFValidationError, RepositoryNotFoundError):
            raise
        except Exception as error:
            self._hub_failure = error
            with suppress(LocalEntryNotFoundError):
                options: Any = {"local_files_only": True, "ignore_patterns": "*"}
                self.folder = Path(
                    snapshot_download(self._place, revision=self._revision, **options)
                )
        else:
            self._fetch_small({file.rfilename for file in info.siblings or ()})

    def _ask_again(self, failure: Exception, name: str) -> None:
        """Repeats the request for the list of files, with the retries that a download gets."""
        if not isinstance(failure, HfHubHTTPError):  # a hub that gave no answer is not waited for
            raise self._not_given(name, failure) from failure
        request, limit = failure.response.request, constants.HF_HUB_ETAG_TIMEOUT
        try:
            reply = http_backoff("GET", str(request.url), headers=request.headers, timeout=limit)
            hf_raise_for_status(reply)
        except (RepositoryNotFoundError, RevisionNotFoundError):
            raise
        except Exception as error:
            raise self._not_given(name, error) from error
        self._fetch_small({file["rfilename"] for file in reply.json()["siblings"]})

    def _fetch_small(self, on_hub: set[str]) -> None:
        self._on_hub, self._hub_failure = on_hub, None
        if not self._tag and (first := next(filter(self._has, (CONFIG, ADAPTER)), None)):
            if not self.folder.is_dir():
                self._fetch(first)
            for name in on_hub:
                if any(fnmatch(name, pattern) for pattern in SMALL_FILES):
                    self._fetch(name)

    def _has(self, name: str) -> bool:
        return name in self._on_hub or (self.folder / name).is_file()

    def _fetch(self, name: str, bar: Any = None) -> None:
        """The cache names the folder after its commit, so a branch that moves cannot mix files."""
        if name in self._on_hub:
            revision = self.folder.name if self.folder.is_dir() else self._revision
            path = hf_hub_download(self._place, name, revision=revision, tqdm_class=bar)
            self.folder = Path(path).parents[name.count("/")]


def _bar(name: str, progress: Progress) -> type:
    """It reports the sum of all the downloads that have begun."""
    sizes: dict[object, tuple[float, float]] = {}

    class Download(tqdm):  # type: ignore[type-arg]  # generic in its stubs only
        """Reports through `progress`. The hub's own subclass would obey its switch for bars."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs["file"], self._key = io.StringIO(), object()
            super().__init__(*args, **kwargs)

        def display(self, *_: Any, **__: Any) -> None:
            if self.unit == "B" and self.n and self.total:
                sizes[self._key] = self.n / 1e9, self.total / 1e9
                done, total = map(sum, zip(*sizes.copy().values(), strict=True))
                progress(f"downloading {name}, {done:.1f} of {total:.1f} GB")

    return Download
