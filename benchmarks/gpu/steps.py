"""Times the verifier's step, from spans to verdicts, against the time to read the weights."""

import time
from collections.abc import Callable, Iterator

import torch

from benchmarks.gpu.figures import Figure, microseconds, ratios
from benchmarks.gpu.sampling import TREE
from benchmarks.gpu.setup import Setup
from benchmarks.gpu.weights import RandomWeights
from draftwire.backends.cuda import gpu as hardware
from draftwire.cache.pages import PageTable
from draftwire.models.runner import ModelRunner
from draftwire.sampling.settings import Sampling
from draftwire.sampling.tree import Tree
from draftwire.sampling.verification import Draw
from draftwire.settings import ModelSettings
from draftwire.weights.formats import Format


def measure(setup: Setup) -> Iterator[Figure]:
    name = setup.pair[0] if setup.pair else RandomWeights(setup).counting_target()
    gpu, context, repeats = hardware.Gpu("cuda"), setup.scale.context, setup.scale.repeats
    start, runner = (
        time.perf_counter(),
        ModelRunner(ModelSettings(name, device="cuda", memory_fraction=0.3)),
    )
    yield Figure(
        "loading the target, with its checks and graphs", [time.perf_counter() - start], "s"
    )
    draws = [Draw(Sampling(temperature=0), context)]

    def step(runner: ModelRunner, tree: Tree) -> Callable[[], None]:
        """One step that can be made again and again, after the same context."""
        table = PageTable(runner.pool)
        table.reserve(context + 1 + len(tree))
        runner.forward([table.extend(torch.randint(100, (context,)).tolist(), logit_rows=0)])
        nodes = zip(tree.parents, tree.tokens, strict=True)
        span = table.extend([1], nodes, logit_rows=1 + len(tree))
        moves = table.keep(tree.path_to(len(tree) - 1))

        def run() -> None:
            runner.backend.sampler.verify(runner.forward([span]), [tree], draws)
            runner.move([moves])

        return run

    # A step reads one row of an embedding table that is not also the head, and all else whole.
    # That overstates what an MoE model reads.
    model, held = runner.model, Format(runner.dtype)
    table = model.embedding.stored
    unread = 0 if model.config.tie_word_embeddings else held.held_bytes(table.shape)
    weight_bytes = runner.weight_bytes - unread
    sample = torch.rand(min(weight_bytes, 2**31) // 4, device=gpu.device)
    copy = ModelRunner(ModelSettings(name, device="cuda", memory_fraction=0.1, bits=4))
    steps = step(runner, Tree()), step(runner, TREE), step(copy, Tree())
    reading, plain, verifying, rounded = microseconds(gpu, repeats, sample.sum, *steps)
    floor = [each * weight_bytes / sample.nbytes for each in reading]
    yield Figure("reading the weights, at the rate of a sum", floor, "us")
    yield Figure(f"plain step, after {context} tokens", plain, "us")
    yield Figure("  over reading the weights", ratios(plain, floor), "x", below=1.4)
    yield Figure(f"verify step, {len(TREE)} nodes", verifying, "us")
    yield Figure("  over a plain step", ratios(verifying, plain), "x", below=1.15)
    yield Figure("plain step in 4 bits, as --method self has them", rounded, "us")
    yield Figure("  over a plain step", ratios(rounded, plain), "x")
