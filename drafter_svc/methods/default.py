"""`--method auto`: what speaks against each way of drafting that needs only the target.

Imports here are late: torch takes seconds, and a small model is left to lookup without it.
"""

import math
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from drafter_svc.settings import DrafterSettings, Method
from draftwire.cache.plan import CachePlan
from draftwire.cache.span import pages_for
from draftwire.errors import StartupError
from draftwire.models.memory import HOST_OVERHEAD, PAIR_OVERHEAD
from draftwire.serving.cgroups import available_memory
from draftwire.settings import MEMORY_FRACTION, ModelSettings, gpu_index
from draftwire.weights.repository import INDEX, WEIGHTS, Progress, Repository

if TYPE_CHECKING:
    from drafter_svc.methods.heads.target import Target
    from draftwire.backends.cuda.gpu import Card

LEAST_BYTES = 2 * 10**9  # with less, a pass is too much overhead, and 4 bits lose too much
LEAST_CONTEXT = 8192  # that a draft must leave the target, if --max-context does not say
MOST_FRACTION, LEAST_FRACTION = 0.9, 0.1  # of a CPU's memory, for both caches and for the draft's
GPU_FRACTION = 0.8  # about what a target's cache takes by default, beside a draft

REASONS = {
    Method.MTP: "the checkpoint has a prediction layer",
    Method.SELF: "a rounded copy of the target fits in memory, and is much quicker to run",
}


class Chooser:
    """Make it before anything else loads, since it notes how much memory is free."""

    def __init__(self, settings: DrafterSettings, progress: Progress) -> None:
        assert settings.target, "the settings require one"
        self._settings, self._target_settings = settings, settings.target
        self._progress = progress
        self._free_on_host = available_memory()

    def settings_for(self, method: Method) -> DrafterSettings:
        """Raises StartupError with the reason, if the method does not suit the target."""
        with self._repository.reading():
            if objection := self._against_mtp() if method == Method.MTP else self._against_self():
                raise StartupError(objection)
        draft, fraction = self._settings.model, self._target_settings.memory_fraction
        if fraction and not self._card(draft):
            if (own := min(fraction, MOST_FRACTION - fraction)) < LEAST_FRACTION / 2 < fraction:
                raise StartupError("--memory-fraction leaves no room for a draft's KV")
            draft = replace(draft, memory_fraction=own)
        return replace(self._settings, method=method, model=draft)

    def _against_mtp(self) -> str | None:
        config = self._repository.text_config()
        claims = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers")
        if not (claims or str(config.get("model_type")).startswith("qwen3_")):
            return "the checkpoint has no prediction layer"
        from drafter_svc.methods.heads.prediction import is_for_mtp

        if not is_for_mtp(self._settings, self._repository, self._progress):
            return "the checkpoint has no prediction layer"
        model, held = self._target.model, self._target.held(self._target_settings.dtype)
        tables = 2 * held.held_bytes(model.embedding.held_shape)
        return self._against_holding(tables + model.held_bytes(held) // len(model.layers))

    def _against_self(self) -> str | None:
        too_small = f"a target of under {LEAST_BYTES / 1e9:g} GB is too small to gain by a copy"
        if self._stored_bytes() < LEAST_BYTES:
            return too_small
        from draftwire.models.operations import Experts
        from draftwire.weights.formats import ROUNDED

        model, held = self._target.model, self._target.held(self._target_settings.dtype)
        own, targets = self._card(self._settings.model), self._card(self._target_settings)
        objections = {
            "the target is quantised already": self._target.is_quantised(),
            too_small: model.held_bytes(held) < LEAST_BYTES,
            "each node of a tree would read more of the target's experts": any(
                isinstance(each, Experts) for each in model.operations
            ),
            "a copy on a CPU is slower than its target on a GPU": targets and not own,
            "a copy on one GPU is too slow for a target on several": own
            and self._settings.target_ranks > 1,
            "this GPU's memory is so fast that 4 bits save too little": own and own.has_hbm,
            "a GPU rounds only to 4 bits": own and self._settings.bits not in (None, 4),
            "--fixed-budget would run a copy even at a loss": self._settings.limits.fixed_budget,
        }
        found = next((text for text, holds in objections.items() if holds), None)
        rounded = ROUNDED[self._settings.bits_for(Method.SELF)](held.dtype)
        return found or self._against_holding(model.held_bytes(rounded))

    def _against_holding(self, size: int) -> str | None:
        """The draft may take half of what the target's weights leave."""
        draft, target, model = self._settings.model, self._target_settings, self._target.model
        card = self._card(draft)
        is_beside = bool(card) == bool(self._card(target)) and (
            not card or gpu_index(draft.device) == gpu_index(target.device)
        )
        to_load = self._target.held_bytes(target.dtype) * (
            is_beside and not self._settings.follows_target
        )
        context = target.max_context or min(model.context, LEAST_CONTEXT)
        plan = CachePlan.of(model.attention, model.recurrences, context)
        itemsize = self._target.held(target.dtype).dtype.itemsize if card else 4

        def fits(free: int) -> bool:
            left = free - to_load - (PAIR_OVERHEAD if card else HOST_OVERHEAD) - size
            fraction = target.memory_fraction or (GPU_FRACTION if card else MEMORY_FRACTION)
            sizes = {"max_batch": target.max_batch, "prefill_chunk": target.prefill_chunk or 1024}
            pools = plan.share(int(fraction * max(0, left)), context, itemsize=itemsize, **sizes)
            return left >= size and (not is_beside or pools.pages >= pages_for(context))

        # Asking a GPU what is free takes some of that, which a cramped target could not spare.
        if (
            fits(card.total_memory) and fits(card.free_memory())
            if card
            else fits(self._free_on_host)
        ):
            return None
        return f"its {size / 1e9:.1f} GB would leave too little memory, if the target is here too"

    def _stored_bytes(self) -> float:
        """Infinite if only a download would tell."""
        if (file := self._repository.folder / WEIGHTS).is_file():
            return file.stat().st_size
        size: float = (
            self._repository.read_json(INDEX).get("metadata", {}).get("total_size", math.inf)
        )
        return size

    @staticmethod
    def _card(settings: ModelSettings) -> "Card | None":
        from draftwire.backends.cuda.gpu import Card

        return Card.named(settings.device)

    @cached_property
    def _repository(self) -> Repository:
        return Repository(
            self._target_settings.name, self._target_settings.revision, self._progress
        )

    @cached_property
    def _target(self) -> "Target":
        from drafter_svc.methods.heads.target import Target

        return Target.of(self._target_settings)
