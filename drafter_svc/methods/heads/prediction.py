"""Finds the prediction layer that a whole model's checkpoint may hold for MTP."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from drafter_svc.settings import DrafterSettings
from draftwire.errors import StartupError
from draftwire.models.skeleton import WITH_DELTA_NETS
from draftwire.settings import ModelSettings
from draftwire.weights.loader import Weights
from draftwire.weights.naming import Naming
from draftwire.weights.repository import INDEX, Progress, Repository

QWEN_PREFIX, QWEN_MARK = "mtp.", "mtp.fc.weight"
SIDE_FILE = r"[^/]*(mtp|nextn|extra)[^/]*\.safetensors"


class SideFiles(Repository):
    """Quantisers load a model without its prediction layer, and copy that into a file of its own.

    Such a file may lie beside model.safetensors, and may be missing from the index.
    """

    def weight_files(
        self, progress: Progress, *, wanted: Callable[[str], object] = bool, pickles: bool = False
    ) -> list[Path]:
        present = self._on_hub or {each.name for each in self.folder.iterdir()}
        places = self.read_json(INDEX).get("weight_map", {})
        names = {file for tensor, file in places.items() if wanted(tensor)} & present
        names = names or {each for each in present if re.fullmatch(SIDE_FILE, each)}
        for name in sorted(names):
            progress(f"fetching {name}")
            self._fetch(name)
        return [self.folder / name for name in sorted(names)]


def prediction_weights(
    settings: ModelSettings,
    repository: Repository,
    naming: Naming,
    wanted: Callable[[str], object],
    mark: str,
    progress: Progress,
) -> Weights | None:
    """The `wanted` tensors, or None if the checkpoint lacks `mark`, which is one of them."""
    weights = Weights(progress).add(repository, naming, wanted)
    if mark not in weights and not repository.gguf:
        weights = Weights(progress).add(SideFiles(settings.name, settings.revision), naming, wanted)
    return weights if mark in weights else None


def is_for_mtp(settings: DrafterSettings, repository: Repository, progress: Progress) -> bool:
    """A prediction layer reads its own model's states, so it cannot draft for another model."""
    config = repository.text_config()
    if config.get("model_type") in WITH_DELTA_NETS:
        # Its small models are plain drafts too, and its configs are no guide to what they hold.
        wanted = Naming(), QWEN_MARK.__eq__, QWEN_MARK
        return bool(
            _is_like_target(settings, config)
            and prediction_weights(settings.model, repository, *wanted, progress) is not None
        )
    claims = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers")
    return bool(claims) and _is_like_target(settings, config) is not False


def _is_like_target(settings: DrafterSettings, config: dict[str, Any]) -> bool | None:
    """Whether the target has this width and depth. None if the target is not known."""
    with suppress(StartupError):
        if target := settings.target:
            theirs = Repository(target.name, target.revision).text_config()
            return all(theirs.get(e) == config.get(e) for e in ("hidden_size", "num_hidden_layers"))
    return None
