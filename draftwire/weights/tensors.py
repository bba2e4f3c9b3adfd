"""The tensors in a checkpoint's files."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwire.weights.naming import Part
from draftwire.weights.prefetch import prefetch
from draftwire.weights.quantised import Quantised
from draftwire.weights.repository import Progress, Repository
from draftwire.weights.schemes import Scheme, scheme_of

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class _Piece(NamedTuple):
    read: Callable[[], Tensor]
    dtype: torch.dtype | str
    size: int  # in bytes


def stored_parts(
    repository: Repository,
    progress: Progress,
    wanted: Callable[[str], object],
    *,
    pickles: bool,
) -> Iterator[Part]:
    """Fetches the files with `wanted` tensors. Those of one quantised matrix make one part."""
    if repository.gguf:
        prefetch(repository.gguf.files)
        yield from repository.gguf.parts
        return
    scheme = scheme_of(repository.read_json)
    pieces: dict[str, dict[str, _Piece]] = defaultdict(dict)
    files = repository.weight_files(
        progress, wanted=lambda name: wanted(scheme.owner(name)[0]), pickles=pickles
    )
    prefetch(files)
    for file in files:
        try:
            contents = _pickled(file) if file.suffix == ".bin" else _contents(file)
        except SafetensorError as error:
            raise repository.damage(file.name, error) from error
        for name, piece in contents.items():
            owner, role = scheme.owner(name)
            if owner and wanted(owner):
                if role in pieces[owner]:
                    raise ValueError(f"it holds the tensor {name} twice")
                pieces[owner][role] = piece
    for name, own in pieces.items():
        if {*own} == {""}:
            yield Part(name, own[""].read, own[""].dtype)
        else:
            read, size = partial(_quantised, scheme, name, own), sum(e.size for e in own.values())
            yield Part(name, read, None, size, scheme.is_by_outputs)


def _quantised(scheme: Scheme, name: str, pieces: dict[str, _Piece]) -> Quantised:
    try:
        return scheme.read({role: each.read() for role, each in pieces.items()})
    except KeyError as error:
        raise ValueError(f"it lacks the {error.args[0] or 'values'} of {name}") from None
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be read: {error}") from error


def _contents(file: Path) -> dict[str, _Piece]:
    pieces = {}
    with safe_open(file, "pt") as opened:
        for name in opened.offset_keys():
            kind, shape = (own := opened.get_slice(name)).get_dtype(), own.get_shape()
            bits = int("".join(filter(str.isdigit, kind.split("_")[0])) or 8)  # as in F8_E4M3
            size = math.prod(shape) * bits // 8
            pieces[name] = _Piece(partial(_read, file, name), FLOATS.get(kind, kind), size)
    return pieces


def _pickled(file: Path) -> dict[str, _Piece]:
    try:
        tensors = torch.load(file, "cpu", weights_only=True)
    except UnpicklingError:
        raise ValueError(f"{file.name} holds more than weights, or is damaged") from None
    return {
        name: _Piece(e.detach, e.dtype if e.dtype in FLOATS.values() else str(e.dtype), e.nbytes)
        for name, e in tensors.items()
    }


def _read(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as opened:
        tensor: Tensor = opened.get_tensor(name)
    return tensor
