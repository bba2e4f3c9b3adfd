"""The metadata of one GGUF file, and where its tensors lie."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch

# Its public functions refuse some of our types, and all but the first of a split set. The reader
# in the gguf package takes seconds over a vocabulary.
from transformers.integrations.gguf.reader import _read_string, _read_tensor_table, _read_value

from draftwire.weights.gguf.blocks import BLOCKS, FLOATS, PLAIN
from draftwire.weights.quantised import Matrix

Metadata = dict[str, Any]  # an array of strings is given by its length


class GgufTensor(NamedTuple):
    file: Path
    start: int
    shape: tuple[int, ...]
    kind: str

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """[..., blocks, bytes]"""
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.kind]]
        return *self.shape[:-1], self.shape[-1] // weights, size

    @property
    def size(self) -> int:
        return math.prod(self.stored_shape)

    def read(self) -> Matrix:
        mapped = np.memmap(self.file, np.uint8, "c", self.start, self.stored_shape)
        if self.kind in PLAIN:
            return torch.from_numpy(mapped).flatten(-2).view(PLAIN[self.kind])
        return BLOCKS[self.kind](torch.from_numpy(mapped))


def read_header(file: Path) -> tuple[Metadata, dict[str, GgufTensor]]:
    """Raises ValueError for a file that is damaged, or has a type that we do not run."""
    size = file.stat().st_size
    try:
        metadata, table, end = _parse(file)
    except (struct.error, OverflowError, UnicodeDecodeError) as error:
        raise ValueError(f"{file.name} is cut short or damaged, within its header") from error
    alignment, tensors = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT), {}
    kinds = {each.value: each.name for each in gguf.GGMLQuantizationType}
    for name, shape, number, offset in table:
        if (kind := kinds.get(number, f"type {number}")) not in PLAIN | BLOCKS:
            known = ", ".join(FLOATS | BLOCKS)
            raise ValueError(f"its tensor {name} is stored as {kind}, and only these run: {known}")
        tensors[name] = GgufTensor(file, end + -end % alignment + offset, shape, kind)
    if (needed := max((each.start + each.size for each in tensors.values()), default=0)) > size:
        raise ValueError(f"{file.name} is cut short: it has {size:,} of its {needed:,} bytes")
    return metadata, tensors


def _parse(file: Path) -> tuple[Metadata, list[Any], int]:
    with file.open("rb") as opened:
        if opened.read(4) != b"GGUF":
            raise ValueError(f"{file.name} is no GGUF file")
    data: Any = np.memmap(file, np.uint8, "r").view(np.ndarray)
    version, tensors, keys = struct.unpack_from("<IQQ", data, 4)
    if version not in (2, 3):
        raise ValueError(f"{file.name} is not in version 2 or 3 of GGUF, little-endian")
    metadata, at = {}, 24
    for _ in range(keys):
        key, at = _read_string(data, at)
        metadata[key], at = _read_value(data, at + 4, *struct.unpack_from("<I", data, at))
    return metadata, *_read_tensor_table(data, tensors, at)
