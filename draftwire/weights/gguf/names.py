"""Which files a model's name means, where it names GGUF ones."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

SPLIT = r"-\d{5}-of-(\d{5})(?=\.gguf$)"
NO_MODEL = r"mmproj|imatrix\.gguf$"
DRAFT = r"(^|[-/])(mtp|eagle3|dflash|dspark)-"  # these may lie beside their target


def split_name(name: str) -> tuple[str, str]:
    """The folder or hub name, and the file's name or tag, such as Q4_K_M, if there is one."""
    path = Path(name)
    if os.path.isdir(name):
        return name, ""
    if os.path.isfile(name):
        return str(path.parent), path.name
    place, _, tag = name.rpartition(":")
    return (place, tag) if place else (name, "")


def models_among(files: Iterable[str]) -> dict[str, list[str]]:
    """All the files of each, by its name with no ending. Some GGUF files hold no model."""
    found = (each for each in files if each.endswith(".gguf") and not re.search(NO_MODEL, each))
    return {
        re.sub(SPLIT, "", each).removesuffix(".gguf"): split_set(each) for each in sorted(found)
    }


def split_set(file: str) -> list[str]:
    """The files that were split from one model together with this one."""
    count = int(found[1]) if (found := re.search(SPLIT, file)) else 1
    return [re.sub(SPLIT, f"-{number + 1:05}-of-{count:05}", file) for number in range(count)]


def choose(files: Iterable[str], tag: str) -> list[str]:
    """The files of the one model that a tag names, or with no tag, of the only model."""
    models = models_among(files)
    found = tagged(models, tag)
    if len(found) == 1:
        return models[found[0]]
    if not models:
        raise ValueError(f"it has no GGUF file for {tag}")
    what = f"{len(found) or 'no'} GGUF models{f' for {tag}' * bool(tag)}"
    raise ValueError(
        f"it has {what}: after a colon, give the end of one of {', '.join(found or models)}"
    )


def tagged(models: Iterable[str], tag: str) -> list[str]:
    """Those that it fits best. Unsloth's UD-Q4_K_M serves for Q4_K_M only if that is missing."""
    stem = re.sub(SPLIT, "", tag).removesuffix(".gguf").lower()

    def distance(name: str) -> tuple[bool, ...]:
        return name != stem, bool(re.search(DRAFT, name)), name.endswith(f"ud-{stem}")

    ending = rf"(^|[-._/]){re.escape(stem)}$" if tag else ""
    found = {each: distance(each.lower()) for each in models if re.search(ending, each.lower())}
    return [each for each, own in found.items() if own == min(found.values())]
