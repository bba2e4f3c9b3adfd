"""A loaded model with its KV pages, on any device: spans in, logits out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NoReturn

import torch
from torch import Tensor

from draftwire.backends.base import Backend, Capacity, Forward
from draftwire.backends.selection import open_backend
from draftwire.cache.pages import Move, PageTable
from draftwire.cache.plan import CachePlan, Sizes
from draftwire.cache.span import PAGE_SIZE, Span
from draftwire.cache.window import STATES_PER_SEQUENCE
from draftwire.distributed.group import Group
from draftwire.distributed.mirror import Mirror
from draftwire.distributed.rank import Rank
from draftwire.errors import StartupError
from draftwire.models.causal import CausalModel
from draftwire.models.fusion import FusedLayer
from draftwire.models.memory import (
    FEATURES_HEADROOM,
    Neighbour,
    draft_room,
    host_room,
    plan_memory,
    target_room,
)
from draftwire.models.model import Model
from draftwire.models.operations import Loader
from draftwire.models.sharding import Shard
from draftwire.models.shortcut import Shortcut
from draftwire.protocol.speculation import KvFormat
from draftwire.sampling.settings import Sampling
from draftwire.sampling.tree import MAX_NODES, Tree
from draftwire.sampling.verification import Draw
from draftwire.settings import ModelSettings
from draftwire.weights.checkpoint import Checkpoint
from draftwire.weights.formats import Format
from draftwire.weights.loader import Weights
from draftwire.weights.repository import Progress

log = logging.getLogger(__name__)


class Runner:
    """Loads a target, a draft model or a head onto a backend, and gives it a KV cache."""

    def __init__(
        self,
        model: Model,
        fetch: Callable[[], Weights],
        settings: ModelSettings,
        backend: Backend,
        *,
        draft: bool,
        claimed: torch.dtype | None = None,
        group: Group | None = None,
        neighbour: Callable[[], Neighbour] = Neighbour,
    ) -> None:
        """Given the type `claimed` by the config, what cannot fit is refused before `fetch`.

        On a GPU, `neighbour` is asked between loading the weights and allocating the KV.
        """
        self.backend, self._model, self._settings = backend, model, settings
        self.max_batch = settings.max_batch
        self._is_draft, self._group = draft, group
        # A recurrent layer holds a whole chunk's inputs, and a draft has little memory for those.
        chunk = min(backend.prefill_chunk, MAX_NODES) if draft and model.recurrences else None
        self.prefill_chunk = settings.prefill_chunk or chunk or backend.prefill_chunk
        sizes = model.row_elements(), model.vocab_size, model.logit_copies
        self._capacity = Capacity(settings.max_batch, self.prefill_chunk, *sizes, draft)
        context = settings.max_context or model.context
        self.cache = CachePlan.of(model.attention, model.recurrences, context)
        self.logit_rows = backend.logit_rows(self._capacity)
        self.neighbour = Neighbour(has_loaded=True, is_only=True)  # the best case, for now
        if claimed:
            held = backend.format(settings.dtype, claimed)
            self._plan(held, model.held_bytes(held))
        weights = fetch()
        held = backend.format(settings.dtype, model.stored_dtype(weights))
        loader = Loader(weights, backend, settings.dtype, held, group)
        self.weight_bytes = sum(map(loader.held_bytes, model.matrices()))
        self._plan(held, self.weight_bytes)
        model.load(loader)
        weights.require_all_read()
        self.fingerprint = weights.fingerprint()
        self.dtype, dtype = held.dtype, backend.compute_dtype(held)
        backend.check_kernels(self.cache, dtype)
        self.neighbour = neighbour() if backend.gpu_memory else Neighbour()
        # Measured again, since the other service may have loaded onto this device meanwhile.
        pools, self.max_context = self._plan(held, self.weight_bytes, is_loaded=True)
        if group:  # ranks with unequal shares plan differently, and all use rank 0's addresses
            plans = group.all_gather([*pools, self.max_context])
            *least, self.max_context = map(min, zip(*plans, strict=True))
            pools = Sizes(*least)
        self.executor = backend.executor(self.cache, pools, dtype, self._capacity)
        self.pool = self.cache.pool(pools, caching=settings.prefix_cache)

    def prepare(self, forward: Forward, input_width: int = 0) -> Tensor:
        """Readies a kind of pass, before any sequence has pages. Gives the states of a trial."""
        self.executor.prepare(forward, input_width)
        table, inputs = PageTable(self.pool), torch.linspace(-1, 1, 2 * input_width)
        table.reserve(2)
        with torch.inference_mode():
            given = self.backend.upload(inputs.view(2, -1)) if input_width else None
            hidden = self.executor.warm_up(forward, table.extend([0, 1], logit_rows=1), given)
        table.release()
        return hidden.states

    def _plan(
        self, held: Format, weight_bytes: int, *, is_loaded: bool = False
    ) -> tuple[Sizes, int]:
        """The pools and the context that fit."""
        backend, model, dtype = self.backend, self._model, self.backend.compute_dtype(held)
        weights = 0 if is_loaded else weight_bytes
        settings = self._settings
        if settings.is_beside_target and backend.gpu_memory:
            settings = replace(settings, memory_fraction=None)
        # A GPU's default plan counts the hidden states that a head asks for, beside each page.
        features = 2 * len(self.neighbour.aux_layers) * model.width * PAGE_SIZE
        return plan_memory(
            settings,
            model_context=model.context,
            needed=weights + backend.working_bytes(self._capacity, dtype),
            share=partial(
                self.cache.share,
                itemsize=dtype.itemsize,
                max_batch=self.max_batch,
                prefill_chunk=self.prefill_chunk,
                extra=0 if settings.memory_fraction else features,
            ),
            available=self._free_memory(),
            default_room=partial(self._default_room, weight_bytes),
        )

    def _default_room(self, weight_bytes: int, left: int) -> int:
        total, other = self.backend.gpu_memory, self.neighbour
        if not total:
            return host_room(left)
        if self._is_draft:
            return draft_room(left, gpu_memory=total, target_bytes=other.target_bytes)
        room = target_room(left, gpu_memory=total, weight_bytes=weight_bytes, draft=other)
        return room - FEATURES_HEADROOM * bool(other.aux_layers)

    def _free_memory(self) -> int:
        """The least that any rank has. A machine's CPU ranks share its memory."""
        free = self.backend.free_memory()
        if not (group := self._group):
            return free
        sharers = group.rank.local_count if self.backend.device.type == "cpu" else 1
        least: int = min(group.all_gather(free // sharers))
        return least


class ModelRunner(Runner):
    """A checkpoint's causal language model."""

    def __init__(
        self,
        settings: ModelSettings,
        progress: Progress = lambda _: None,
        *,
        draft: bool = False,
        rank: Rank | None = None,
        neighbour: Callable[["ModelRunner"], Neighbour] = lambda _: Neighbour(),
    ) -> None:
        """A rank other than 0 never returns: once it has loaded, it follows rank 0."""
        backend = open_backend(settings, rank.local_index if rank else 0)
        group = Group(rank, backend.device) if rank else None
        shard = Shard(rank.index, rank.count) if rank else None
        self.hardware, self._mirror = backend.hardware, None
        self.checkpoint = checkpoint = Checkpoint(settings.name, settings.revision, progress)
        with checkpoint.reading():
            self.model = model = CausalModel(checkpoint.config, shard)
            self.vocab_size, self.width = model.vocab_size, model.width
            self.depth = len(model.layers)
            if group:
                self.hardware = tuple(chain(*group.all_gather(self.hardware)))
                if len({*group.all_gather(repr(replace(settings, device="auto")))}) > 1:
                    raise StartupError("all ranks need the same model, with the same options")
            super().__init__(
                model,
                lambda: Weights(progress).add(checkpoint, model.naming, model.needs),
                settings,
                backend,
                draft=draft,
                claimed=None if checkpoint.is_quantised else checkpoint.dtype,
                group=group,
                neighbour=lambda: _of_rank_0(neighbour(self), group),
            )
            model.set_aux_layers(self.neighbour.aux_layers)
            self.trial = self.prepare(model.forward)
            self._warm_up(self.trial)
            self.passes: CausalModel | Shortcut = model
            if draft and backend.device.type == "cpu" and Shortcut.may_suit(model):
                self._try(Shortcut(model))
        if group and group.rank.index:
            self._follow(Mirror(group))
        self._mirror = group and Mirror(group)
        rows = None if group else self.executor.kv_rows  # a rank has only some of the heads
        self.kv_format = KvFormat(self.fingerprint, 2 * rows.width) if rows else None
        self._announce()

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Tensor:
        """Runs the spans together. Returns a new tensor [sum of their logit_rows, vocab]."""
        if self._mirror:
            self._mirror.send("forward", spans)
        states = self.states(spans)
        return self.passes.logits(states) if len(states) else states.new_empty(0, self.vocab_size)

    @torch.inference_mode()
    def states(self, spans: Sequence[Span]) -> Tensor:
        """`forward` up to the LM head. It tells no other rank, so only a draft calls it alone."""
        states, self._aux = self.executor.run(self.passes.forward, spans)
        if not len(states):
            self.backend.synchronize()  # with no result to wait for, prefills would pile up
        return states

    def set_aux_layers(self, layers: tuple[int, ...]) -> None:
        """Has later passes keep these hidden states, numbered as FeatureNeeds describes."""
        if layers != self.model.aux_layers:
            if self._mirror:  # every rank has the same states, but a GPU's graphs take them all
                self._mirror.send("set_aux_layers", layers)
            self.model.set_aux_layers(layers)
            self.executor.prepare(self.model.forward)

    def aux_states(self) -> Tensor:
        """The last pass's auxiliary hidden states, in bf16 on its device: [layers, rows, width]."""
        assert self._aux is not None, "no layers were set"
        return self._aux

    def move(self, paths: Sequence[Sequence[Move]]) -> None:
        """Makes the moves of several sequences, each as one `PageTable.keep` gave them."""
        if paths := [path for path in paths if path]:
            if self._mirror:
                self._mirror.send("move", paths, now=False)
            self.executor.move(paths)

    def _follow(self, mirror: Mirror) -> NoReturn:
        for method, argument in mirror.calls():
            if method == "forward":
                self.forward([Span(*each) for each in argument])
                self.backend.synchronize()  # or this GPU's fault would only show as rank 0's hang
            elif method == "move":
                self.move(argument)
            else:
                self.set_aux_layers(argument)
        raise AssertionError("the calls never end")

    @torch.inference_mode()
    def _warm_up(self, states: Tensor) -> None:
        self.backend.sampler.verify(self.model.logits(states), [Tree()], [Draw(Sampling(), 1)])

    @torch.inference_mode()
    def _try(self, shortcut: Shortcut) -> None:
        ours, theirs = (e.logits(self.prepare(e.forward)) for e in (shortcut, self.model))
        if torch.equal(ours, theirs):
            self.passes = shortcut

    def _announce(self) -> None:
        name, layers = self._settings.name, self.model.layers
        log.info(
            "loaded %s: %s, %d of %d layers fused, context of %d tokens, KV capacity of %d tokens",
            name,
            self.backend.description,
            sum(isinstance(each, FusedLayer) for each in layers),
            len(layers),
            self.max_context,
            self.pool.size * PAGE_SIZE,
        )
        if (beside := self.pool.beside) and beside.states:
            log.info(
                "%s has room for %d recurrent states: a sequence that runs claims %d, and those"
                " that are not in use are snapshots for the prefix cache",
                name,
                beside.states.size,
                STATES_PER_SEQUENCE,
            )
        elif beside:
            tokens = beside.pages.size * PAGE_SIZE
            log.info("the windowed layers of %s have a KV capacity of %d tokens", name, tokens)
        if not (self._is_draft or self.model.is_batch_invariant):
            log.warning(
                "%s has layers that round differently with the batch, so two runs of a greedy or"
                " seeded request may part where two tokens are nearly tied",
                name,
            )


def _of_rank_0(own: Neighbour, group: Group | None) -> Neighbour:
    """Only that rank meets drafters, and all must make the same plan."""
    told = Neighbour(*group.broadcast(own)) if group else own
    return told._replace(aux_layers=tuple(told.aux_layers))
