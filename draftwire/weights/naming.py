"""From the tensors that a checkpoint stores to those of its model, by transformers' own tables."""

import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key


class Part(NamedTuple):
    """A stored tensor that a conversion reads."""

    name: str
    read: Callable[[], Tensor]


class Naming:
    """This one takes every tensor as it is stored."""

    def names(self, stored: str) -> tuple[str, ...]:
        """The model's tensors that a stored one goes into, which may be none."""
        return (stored,)

    def convert(self, name: str, parts: Sequence[Part]) -> Tensor:
        if len(parts) > 1:
            raise ValueError(f"it holds the tensor {name} twice")
        return parts[0].read()


class TransformersNaming(Naming):
    """Renames tensors, and stacks or splits them, as `from_pretrained` would for this model."""

    def __init__(self, model: Any) -> None:
        """The model must still have its own parameters, which may be on the meta device."""
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings: Any = [each for each in transforms if each not in self._converters]
        self.tensors, self._prefix = model.state_dict(), model.base_model_prefix
        self._model = SimpleNamespace(config=model.config, get_parameter=self.tensors.__getitem__)

    def names(self, stored: str) -> tuple[str, ...]:
        name, pattern = self._rename(stored)
        first, *others = self._converter(pattern).target_patterns if pattern else [""]
        return (name, *(name.replace(first, other) for other in others))

    def convert(self, name: str, parts: Sequence[Part]) -> Tensor:
        renamed = {part: self._rename(part.name) for part in parts}
        if not all(pattern for _, pattern in renamed.values()):
            return super().convert(name, parts)
        first, pattern = renamed[parts[0]]
        converter = deepcopy(self._converter(pattern))
        _require_no_gap([part.name for part in parts])
        for part in sorted(parts, key=lambda part: dot_natural_key(part.name)):
            converter.add_tensor(first, part.name, renamed[part][1], part.read)
        converted: Tensor = converter.convert(first, self._model, self._model.config)[name]
        return converted

    def _rename(self, stored: str) -> tuple[str, str | None]:
        """The name, and the pattern of the converter that applies, if one does."""
        tables = self._renamings, self._converters, self._prefix, self.tensors
        name, pattern = rename_source_key(stored, *tables)
        # A text model may have been saved under the names that it had inside a multimodal one.
        for other in (name, stored, re.sub(r"^(model\.)?language_model\.", r"\1", stored)):
            if other in self.tensors:
                return other, pattern if other == name else None
        return name, pattern

    def _converter(self, pattern: str | None) -> Any:
        return next(each for each in self._converters if pattern in each.source_patterns)


def _require_no_gap(names: list[str]) -> None:
    """A conversion stacks experts in the order of their numbers, whatever those are."""
    for name in names:
        if found := re.fullmatch(r"(.*\bexperts\.)([1-9]\d*)(\..*)", name):
            before = f"{found[1]}{int(found[2]) - 1}{found[3]}"
            if before not in names:
                raise ValueError(f"it lacks the tensor {before}")
