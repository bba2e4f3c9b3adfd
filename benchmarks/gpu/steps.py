"""Times the verifier's step, from spans to verdicts, against the time to read the weights."""

from collections.abc import Iterator

import torch

from benchmarks.gpu.figures import Figure, microseconds, ratios
from benchmarks.gpu.sampling import TREE
from draftwire.cuda.gpu import Gpu
from draftwire.model.runner import ModelRunner
from draftwire.model.skeleton import skeleton
from draftwire.ops.sampling import Draw
from draftwire.pages import PageTable
from draftwire.sampling import Sampling
from draftwire.settings import ModelSettings
from draftwire.tree import Tree


def measure(gpu: Gpu, settings: ModelSettings, context: int, repeats: int) -> Iterator[Figure]:
    runner = ModelRunner(settings)
    table, draws = PageTable(runner.pool), [Draw(Sampling(temperature=0), context)]
    table.reserve(context)
    runner.forward([table.extend(torch.randint(100, (context,)).tolist(), logit_rows=0)])

    def step(tree: Tree) -> None:
        table.reserve(context + 1 + len(tree))
        nodes = zip(tree.parents, tree.tokens, strict=True)
        logits = runner.forward([table.extend([1], nodes, logit_rows=1 + len(tree))])
        runner.device.sampler.verify(logits, [tree], draws)
        runner.move([table.keep(tree.path_to(len(tree) - 1))])
        table.length = context  # so that every step sees the same context

    # A step reads one row of an embedding table that is not also the head, and all else whole.
    model = skeleton(runner.checkpoint.config, "eager")
    unread = 0 if model.config.tie_word_embeddings else model.model.embed_tokens.weight.numel()
    weight_bytes = (model.num_parameters() - unread) * runner.dtype.itemsize
    sample = torch.rand(min(weight_bytes, 2**31) // 4, device=gpu.device)
    reading, plain, verifying = microseconds(
        gpu, repeats, sample.sum, lambda: step(Tree()), lambda: step(TREE)
    )
    floor = [each * weight_bytes / sample.nbytes for each in reading]
    yield Figure("reading the weights, at the rate of a sum", floor, "us")
    yield Figure(f"plain step, after {context} tokens", plain, "us")
    yield Figure("  over reading the weights", ratios(plain, floor), "x", below=1.4)
    yield Figure(f"verify step, {len(TREE)} nodes", verifying, "us")
    yield Figure("  over a plain step", ratios(verifying, plain), "x", below=1.15)
