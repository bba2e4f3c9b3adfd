"""Checks greedy answers against transformers. Both engines run in this thread, with no gRPC."""

import gc
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.setup import Setup
from benchmarks.gpu.weights import RandomWeights
from drafter_svc.engine.engine import Engine as DrafterEngine
from drafter_svc.methods.loading import load_drafter
from drafter_svc.settings import DrafterSettings, TreeLimits
from draftwire import Request, RequestError, Sampling
from draftwire.backends.cuda import gpu as hardware
from draftwire.models.runner import ModelRunner
from draftwire.protocol.speculation import Hello
from draftwire.settings import ModelSettings
from tests.support.llamas import tolerance
from verifier_svc.api.prompts import encode_prompt
from verifier_svc.engine.engine import Engine
from verifier_svc.engine.prompt import Prompt
from verifier_svc.engine.sequence import Sequence, StepOutput
from verifier_svc.loop import EngineLoop
from verifier_svc.settings import VerifierSettings
from verifier_svc.speculation.connection import Dismissal, DrafterConnection
from verifier_svc.speculation.handshake import welcome_of

PROMPTS = ["The three longest rivers are", "def quicksort(items):", "Dear committee,\n\nI write to"]

Answer = tuple[list[int], int]  # all of a sequence's tokens, and how many are its prompt


def measure(setup: Setup) -> Iterator[Figure]:
    target, draft = (
        ModelSettings(name, device="cuda", max_batch=8)
        for name in setup.pair or RandomWeights(setup).shallow_pair()
    )
    # A random draft is never confident, and by default would send a single node.
    limits = TreeLimits(4, 2, min_score=0, fixed_budget=True)
    greedy, tokens = Sampling(temperature=0), min(200, setup.scale.answer_tokens)
    long = tuple(range(1, 2 + setup.scale.context // 2))  # one that gets prefill tiles
    requests = [
        Request(prompt, max_tokens=tokens, sampling=greedy, plain=plain)
        for prompt in [*(PROMPTS if setup.pair else [(1,)]), long]
        for plain in (False, True)
    ]
    answers = generate(target, DrafterSettings(draft, target=target, limits=limits), requests)
    gc.collect()
    torch.cuda.empty_cache()
    worst = shortfall(target.name, answers, hardware.Gpu("cuda").device)
    yield Figure("worst token below transformers' best", [worst], "tolerances", below=1)
    if worst >= 1:
        raise RuntimeError("a greedy token is not transformers' best, within the tolerance")


def generate(
    settings: ModelSettings, draft: DrafterSettings, requests: list[Request]
) -> list[Answer]:
    """Answers the requests in one batch."""
    drafter = load_drafter(draft)
    target = ModelRunner(settings)
    verifier = VerifierSettings(settings, draft_timeout=3600)
    loop = EngineLoop(engine := Engine(target, verifier, Random(0)), verifier)
    inbox: list[Any] = []
    sizes = drafter.max_context, len(requests), draft.limits.nodes
    hello = Hello("", *sizes, features=drafter.features, fixed_budget=True)
    connection = DrafterConnection(
        "in process", hello, inbox.append, engine.scheduler, is_in_process=True
    )
    send = partial(loop.drafters.receive, connection)
    drafting = DrafterEngine(drafter, hello, None)
    session = drafting.new_session(welcome_of(target), send, np.random.default_rng(0))
    drafting.attach(session)
    loop.drafters.attach(connection)

    sequences: list[Sequence] = []
    steps: list[StepOutput | RequestError] = []
    limits = {"vocab_size": target.vocab_size, "max_context": target.max_context}
    for request in requests:
        prompt = encode_prompt(request.prompt, target.checkpoint.tokenizer, **limits)
        sequences.append(engine.new_sequence(Prompt(prompt), request, steps.append))
        engine.scheduler.add(sequences[-1])
    while loop.step() is not None:
        while inbox:
            if isinstance(events := inbox.pop(0), Dismissal):
                raise RuntimeError(events.reason)
            session.receive(events)
        while drafting.work():
            pass
    if failures := [each for each in steps if isinstance(each, RequestError)]:
        raise RuntimeError(failures[0])
    if not any(each.usage.drafted_steps for each in sequences):
        raise RuntimeError("no step had a draft")
    return [(each.tokens, each.usage.prompt_tokens) for each in sequences]


@torch.inference_mode()
def shortfall(name: str, answers: list[Answer], device: torch.device) -> float:
    """How far the answers' tokens fall below transformers' best at worst, in tolerances."""
    factory: Any = AutoModelForCausalLM
    # Only eager attention applies Gemma 2's soft cap.
    model = factory.from_pretrained(name, dtype="auto", attn_implementation="eager").to(device)
    worst = []
    for sequence, prompt_length in answers:
        tokens = torch.tensor([sequence], device=device)
        logits = model(tokens[:, :-1]).logits[0, prompt_length - 1 :].float()
        gaps = logits.amax(1) - logits.gather(1, tokens[0, prompt_length:, None])[:, 0]
        worst.append((gaps / logits.abs().amax(1)).max())
    return float(torch.stack(worst).max()) / tolerance(model.dtype)
