"""A loaded model with its KV cache: spans in, logits out."""

import logging
from collections.abc import Callable, Sequence

import psutil
import torch
from torch import Tensor

from draftwire.batch import Layout, Span
from draftwire.errors import StartupError
from draftwire.model.assembly import assemble, skeleton
from draftwire.model.checkpoint import Checkpoint
from draftwire.model.weights import Weights
from draftwire.ops import native
from draftwire.ops.attention import KvCache, PagedBatch
from draftwire.pages import PAGE_SIZE, PagePool, PageTable, pages_for
from draftwire.settings import Dtype, ModelSettings

log = logging.getLogger(__name__)


class ModelRunner:
    def __init__(
        self, settings: ModelSettings, progress: Callable[[str], None] = lambda _: None
    ) -> None:
        # The kernels have their own threads, which torch's would fight by spinning while idle.
        torch.set_num_threads(1)
        self.checkpoint = checkpoint = Checkpoint(settings.name, settings.revision)
        config = checkpoint.config
        self.vocab_size: int = config.vocab_size
        with checkpoint.reading():
            self._model = skeleton(config)
            shape = {
                "layers": config.num_hidden_layers,
                "kv_heads": config.num_key_value_heads,
                "head_dim": self._model.model.layers[0].self_attn.head_dim,
            }
            as_bf16 = settings.dtype == Dtype.BFLOAT16 or (
                settings.dtype == Dtype.AUTO and config.dtype == torch.bfloat16
            )
            pages, self.max_context = plan_memory(
                settings,
                model_context=config.max_position_embeddings,
                weight_bytes=self._model.num_parameters() * (2 if as_bf16 else 4),
                page_bytes=KvCache.page_bytes(**shape),
                available=psutil.virtual_memory().available,
            )
            weights = Weights(checkpoint.weight_files(progress), settings.dtype, progress)
            assemble(self._model, weights, positions=self.max_context)
            self.cache = KvCache(pages=pages, **shape)
            self.pool = PagePool(pages)
            self._warm_up()
        log.info(
            "loaded %s: %s kernels on %d threads, context of %d tokens, KV capacity of %d tokens",
            settings.name,
            native.INSTRUCTION_SETS[0],
            native.THREADS,
            self.max_context,
            pages * PAGE_SIZE,
        )

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Runs all the spans as one packed row. Returns [sum of their logit_rows, vocab]."""
        layout = Layout.of(spans)
        hidden = self._model.model(
            input_ids=torch.tensor([[token for span in spans for token in span.tokens]]),
            position_ids=torch.from_numpy(layout.positions).long()[None],
            use_cache=False,
            paged=PagedBatch(self.cache, layout),
        ).last_hidden_state[0]
        ends = zip(spans, layout.row_starts[1:].tolist(), strict=True)
        rows = [row for span, end in ends for row in range(end - span.logit_rows, end)]
        logits: Tensor = self._model.lm_head(hidden[rows])
        return logits

    def _warm_up(self) -> None:
        table = PageTable(self.pool)
        table.reserve(1)
        self.forward([table.extend([0], logit_rows=1)])
        table.release()


def plan_memory(
    settings: ModelSettings,
    *,
    model_context: int,
    weight_bytes: int,
    page_bytes: int,
    available: int,
) -> tuple[int, int]:
    """The number of KV pages, and the context limit. One sequence of that length always fits."""
    context = settings.max_context or model_context
    if context > model_context:
        raise StartupError(
            f"--max-context {context} is beyond the {model_context} tokens of {settings.name}"
        )
    if weight_bytes > available:
        raise StartupError(
            f"{settings.name} needs {weight_bytes / 1e9:.1f} GB at --dtype {settings.dtype},"
            f" and {available / 1e9:.1f} GB are free"
        )
    pages = int((available - weight_bytes) * settings.memory_fraction) // page_bytes
    if pages < pages_for(settings.max_context or 1):
        raise StartupError(
            f"--memory-fraction {settings.memory_fraction} holds the KV of {pages * PAGE_SIZE}"
            f" tokens, and a sequence may have {context}: raise it, or lower --max-context"
        )
    return min(pages, settings.max_batch * pages_for(context)), min(context, pages * PAGE_SIZE)
