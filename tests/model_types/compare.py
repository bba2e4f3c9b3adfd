"""Runs one model type through a tree, a rollback, chunked prefill and a batch."""

from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from threading import Barrier
from typing import NamedTuple

import torch
from transformers import AutoConfig

from draftwire.backends.selection import open_backend
from draftwire.cache.pages import PageTable
from draftwire.distributed.rank import Rank
from draftwire.errors import StartupError, first_line
from draftwire.models.causal import CausalModel
from draftwire.models.fusion import FusedLayer
from draftwire.models.runner import ModelRunner, Runner
from draftwire.models.sharding import Shard
from draftwire.sampling.tree import Tree
from draftwire.settings import ModelSettings
from draftwire.weights.loader import Weights
from tests.model_types.tiny import HYBRIDS, NoTinyModelError, save_random, tiny_config
from tests.support.models import prefill

FIRST, SECOND = list(range(40, 51)), list(range(90, 125))
TREE = Tree((-1, -1, 1, 1, 3, 4, 0), (5, 6, 7, 8, 9, 10, 11))
KEPT = (1, 3, 4)
TOLERANCE = 1e-4  # of the largest logit
NEEDS_A_PACKAGE = "it needs timm or Pillow for its vision tower, and with them is untested"
SMALL = {"device": "cpu", "max_batch": 4, "max_context": 64}


class Status(Enum):
    MATCHES = auto()
    REFUSED = auto()
    UNTRIED = auto()  # it loads, but no tiny model of it could be made


class Outcome(NamedTuple):
    status: Status
    refusal: str = ""
    is_fused: bool = False
    is_batch_invariant: bool = False
    splits: bool = False


def outcome_of(model_type, folder):
    """Raises AssertionError if a type loads and is wrong."""
    if tiny := refusal_of(tiny_config, model_type):
        # Only a default config shows the reason where the tiny one is itself unsound.
        usual = refusal_of(AutoConfig.for_model, model_type)
        reasons = [each for each in (tiny, usual) if is_a_reason(each)]
        assert usual or not reasons or model_type in HYBRIDS, (
            f"only the tiny one is refused: {tiny}"
        )
        if reasons or usual:
            return Outcome(Status.REFUSED, [*reasons, usual][0])
        return Outcome(Status.UNTRIED)
    try:
        stock = save_random(tiny_config(model_type), folder)
    except NoTinyModelError:
        return Outcome(Status.UNTRIED)
    runner = ModelRunner(ModelSettings(str(folder), **SMALL))
    for tokens, row in rows_of(runner):
        with torch.inference_mode():
            assert_near(row, stock(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1])
        if runner.model.is_batch_invariant:
            assert torch.equal(row, prefill(runner, tokens)[0]), "its bits depend on the batch"
    is_fused = isinstance(runner.model.layers[0], FusedLayer)
    return Outcome(
        Status.MATCHES, "", is_fused, runner.model.is_batch_invariant, splits_rightly(runner)
    )


def refusal_of(make_config, model_type):
    try:
        CausalModel(make_config(model_type))
    except ImportError:
        return NEEDS_A_PACKAGE
    except Exception as error:  # start-up gives the first line of any error as the reason
        return first_line(error)
    return ""


def is_a_reason(refusal):
    """Whether it is one of our own sentences, and not the error of some other code."""
    return refusal.startswith(("it ", "its ")) and not refusal.startswith("its code fails")


def assert_near(ours, theirs):
    error = float((ours - theirs).abs().max() / theirs.abs().max())
    assert error < TOLERANCE, f"its logits are off by {error:.2g} of the largest"


def rows_of(runner):
    """Each row of logits, with the tokens that lead to it."""
    one, other = PageTable(runner.pool), PageTable(runner.pool)
    assert one.reserve(32)
    assert other.reserve(48)
    nodes = [*zip(TREE.parents, TREE.tokens, strict=True)]
    runner.forward([other.extend(SECOND[:17], logit_rows=0), one.extend(FIRST[:4], logit_rows=0)])
    tree = one.extend(FIRST[4:], nodes, logit_rows=1 + len(TREE))
    logits = runner.forward([other.extend(SECOND[17:30], logit_rows=1), tree])
    texts = [SECOND[:30], *([*FIRST, *path] for path in TREE.token_paths())]
    runner.move([one.keep(KEPT)])
    after = [one.extend([12], logit_rows=1), other.extend(SECOND[30:], logit_rows=1)]
    logits = torch.cat([logits, runner.forward(after)])
    texts += [[*FIRST, *(TREE.tokens[node] for node in KEPT), 12], SECOND]
    return zip(texts, logits, strict=True)


class Threads:
    """Stands for the group of one of two ranks, which are threads."""

    def __init__(self, index, barrier, shares):
        self.rank, self._barrier, self._shares = Rank(index, 2, index, 2), barrier, shares

    def all_gather(self, own):
        self._shares[self.rank.index] = own
        self._barrier.wait()
        shares = list(self._shares)
        self._barrier.wait()
        return shares

    gather = all_gather

    def all_reduce(self, share):
        share.copy_(sum(self.all_gather(share.clone())))


def splits_rightly(whole):
    """False if tensor parallelism is refused for it."""
    checkpoint, settings = whole.checkpoint, ModelSettings(**SMALL)
    try:
        models = [CausalModel(checkpoint.config, Shard(index, 2)) for index in range(2)]
    except StartupError:
        return False
    barrier, shares = Barrier(2, timeout=60), [None, None]

    @torch.inference_mode()
    def rank(index):
        model, group = models[index], Threads(index, barrier, shares)
        weights = Weights(lambda _: None).add(checkpoint, model.naming, model.needs)
        runner = Runner(
            model, lambda: weights, settings, open_backend(settings), draft=False, group=group
        )
        table = PageTable(runner.pool)
        table.reserve(len(SECOND))
        span = table.extend(SECOND, logit_rows=1)
        return model.logits(runner.executor.run(model.forward, [span]).states)

    with ThreadPoolExecutor(2) as threads:
        for logits in threads.map(rank, range(2)):
            assert_near(logits, prefill(whole, SECOND))
    return True
