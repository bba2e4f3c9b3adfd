"""A loaded model with its KV pages, on any device: spans in, logits out."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from draftwire.batch import Span
from draftwire.model.checkpoint import Checkpoint
from draftwire.model.device import Capacity, open_device
from draftwire.model.memory import plan_memory
from draftwire.model.skeleton import KvShape, skeleton
from draftwire.model.weights import Weights
from draftwire.ops.sampling import Draw
from draftwire.pages import PAGE_SIZE, Move, PagePool, PageTable
from draftwire.sampling import Sampling
from draftwire.settings import ModelSettings
from draftwire.tree import Tree

log = logging.getLogger(__name__)


class ModelRunner:
    def __init__(
        self,
        settings: ModelSettings,
        progress: Callable[[str], None] = lambda _: None,
        *,
        draft: bool = False,
    ) -> None:
        self.device = device = open_device(settings.device)
        self.checkpoint = checkpoint = Checkpoint(settings.name, settings.revision)
        config = checkpoint.config
        self.vocab_size: int = config.vocab_size
        self.prefill_chunk = settings.prefill_chunk or device.prefill_chunk
        with checkpoint.reading():
            model = skeleton(config, device.attention)
            self.dtype, kv_dtype = device.dtypes(settings.dtype, config.dtype)
            working = device.working_bytes(
                config, self.dtype, settings.max_batch, self.prefill_chunk
            )
            plan = partial(
                plan_memory,
                settings,
                page_bytes=KvShape.of(model).page_bytes(kv_dtype),
                default_limit=device.draft_kv_bytes if draft else None,
            )
            # What cannot fit is refused before the download.
            _, context = plan(
                model_context=config.max_position_embeddings,
                needed=model.num_parameters() * self.dtype.itemsize + working,
                available=device.free_memory(),
            )
            weights = Weights(checkpoint.weight_files(progress), model, settings.dtype, progress)
            self.model = device.load(model, weights, self.dtype, context)
            if weights.unread:
                raise ValueError(f"its tensor {min(weights.unread)} has no place in the model")
            # Measured again, since the other service may have loaded onto this device meanwhile.
            pages, self.max_context = plan(
                model_context=context, needed=working, available=device.free_memory()
            )
            self.model.allocate(Capacity(pages, settings.max_batch, self.prefill_chunk))
            self.pool = PagePool(pages, caching=settings.prefix_cache)
            self._warm_up()
        log.info(
            "loaded %s: %s, context of %d tokens, KV capacity of %d tokens",
            settings.name,
            device.description,
            self.max_context,
            pages * PAGE_SIZE,
        )

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Runs the spans together. Returns [sum of their logit_rows, vocab]."""
        logits = self.model.forward(spans)
        if not len(logits):  # with no result to wait for, prefills would pile up on a GPU
            self.device.synchronize()
        return logits

    def move(self, paths: Sequence[Sequence[Move]]) -> None:
        """Makes the moves of several sequences, each as one `PageTable.keep` gave them."""
        if paths := [path for path in paths if path]:
            self.model.move(paths)

    def _warm_up(self) -> None:
        table = PageTable(self.pool)
        table.reserve(1)
        logits = self.forward([table.extend([0], logit_rows=1)])
        self.device.sampler.verify(logits, [Tree()], [Draw(Sampling(), 1)])
        table.release()
