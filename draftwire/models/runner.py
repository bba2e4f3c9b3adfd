"""A loaded model with its KV pages, on any device: spans in, logits out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwire.backends.base import Capacity, Model, open_backend
from draftwire.cache.pages import Move, PagePool, PageTable
from draftwire.cache.span import PAGE_SIZE, Span
from draftwire.distributed.group import Group
from draftwire.distributed.mirror import Leader, follow
from draftwire.distributed.rank import Rank
from draftwire.distributed.sharding import shard
from draftwire.errors import StartupError
from draftwire.models.memory import plan_memory
from draftwire.models.skeleton import blueprint_of
from draftwire.sampling.settings import Sampling
from draftwire.sampling.tree import Tree
from draftwire.sampling.verification import Draw
from draftwire.settings import ModelSettings
from draftwire.weights.checkpoint import Checkpoint
from draftwire.weights.loader import Weights

log = logging.getLogger(__name__)


class ModelRunner:
    def __init__(
        self,
        settings: ModelSettings,
        progress: Callable[[str], None] = lambda _: None,
        *,
        draft: bool = False,
        rank: Rank | None = None,
    ) -> None:
        """A rank other than 0 never returns: once it has loaded, it follows rank 0."""
        self._settings, self._is_draft = settings, draft
        self.backend = open_backend(settings, rank.local_index if rank else 0)
        self._group = group = Group(rank, self.backend.where) if rank else None
        self.hardware = self.backend.hardware
        self.checkpoint = Checkpoint(settings.name, settings.revision)
        self.vocab_size: int = self.checkpoint.config.vocab_size
        self.prefill_chunk = settings.prefill_chunk or self.backend.prefill_chunk
        with self.checkpoint.reading():
            self.blueprint = blueprint_of(self.checkpoint.config)
            if group:
                self.blueprint = shard(self.blueprint, group.rank.index, group.rank.count)
                self.hardware = tuple(chain(*group.all_gather(self.hardware)))
                if len({*group.all_gather(repr(replace(settings, device="auto")))}) > 1:
                    raise StartupError("all ranks need the same model, with the same options")
            self.depth, self.width = len(self.blueprint.layers), self.blueprint.width
            self.model, self.dtype, context = self._load(progress)
            # Measured again, since the other service may have loaded onto this device meanwhile.
            pages, self.max_context = self._plan(self.dtype, context, parameters=0)
        if group and group.rank.index:
            follow(self.model, self.backend, group)
        elif group:
            self.model = Leader(self.model, group)
        with self.checkpoint.reading():
            self.model.allocate(Capacity(pages, settings.max_batch, self.prefill_chunk))
            self.pool = PagePool(pages, caching=settings.prefix_cache)
            self._warm_up()
        log.info(
            "loaded %s: %s, context of %d tokens, KV capacity of %d tokens",
            settings.name,
            self.backend.description,
            self.max_context,
            pages * PAGE_SIZE,
        )

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Runs the spans together. Returns a new tensor [sum of their logit_rows, vocab]."""
        logits = self.model.forward(spans)
        if not len(logits):  # with no result to wait for, prefills would pile up on a GPU
            self.backend.synchronize()
        return logits

    def set_aux_layers(self, taps: tuple[int, ...]) -> None:
        """Has later passes keep these hidden states, numbered as FeatureNeeds describes."""
        if taps != self.model.taps:
            self.model.tap(taps)

    def aux_states(self) -> NDArray[np.int16]:
        """The bits of the last pass's tapped states, in bf16: [taps, rows, width]."""
        return self.model.features.cpu().view(torch.int16).numpy()

    def move(self, paths: Sequence[Sequence[Move]]) -> None:
        """Makes the moves of several sequences, each as one `PageTable.keep` gave them."""
        if paths := [path for path in paths if path]:
            self.model.move(paths)

    def _load(self, progress: Callable[[str], None]) -> tuple[Model, torch.dtype, int]:
        """The model, the type of its weights, and the longest context that it is ready for."""
        blueprint, config, asked = self.blueprint, self.checkpoint.config, self._settings.dtype
        # What cannot fit is refused before the download, when only the config tells the type.
        self._plan(config.dtype, blueprint.context, parameters=blueprint.parameters)
        weights = Weights(self.checkpoint.weight_files(progress), config, asked, progress)
        _, context = self._plan(weights.stored, blueprint.context, parameters=blueprint.parameters)
        dtype, _ = self.backend.dtypes(asked, weights.stored)
        model = self.backend.load(blueprint, weights, dtype, context, self._group)
        weights.require_all_read()
        return model, dtype, context

    def _plan(
        self, stored: torch.dtype | None, context: int, *, parameters: int
    ) -> tuple[int, int]:
        """The KV pages and the context that fit, with so many parameters still to be loaded."""
        settings, device, blueprint = self._settings, self.backend, self.blueprint
        dtype, kv_dtype = device.dtypes(settings.dtype, stored)
        working = device.working_bytes(blueprint, dtype, settings.max_batch, self.prefill_chunk)
        return plan_memory(
            settings,
            model_context=context,
            needed=parameters * dtype.itemsize + working,
            page_bytes=blueprint.kv.page_bytes(kv_dtype),
            available=self._free_memory(),
            default_limit=device.draft_kv_bytes if self._is_draft else None,
        )

    def _free_memory(self) -> int:
        """The least that any rank has. A machine's CPU ranks share its memory."""
        free = self.backend.free_memory()
        if not (group := self._group):
            return free
        sharers = group.rank.local_count if self.backend.where.type == "cpu" else 1
        least: int = min(group.all_gather(free // sharers))
        return least

    def _warm_up(self) -> None:
        table = PageTable(self.pool)
        table.reserve(1)
        logits = self.forward([table.extend([0], logit_rows=1)])
        self.backend.sampler.verify(logits, [Tree()], [Draw(Sampling(), 1)])
        table.release()
