"""Checks greedy answers against transformers. Both engines run in this thread, with no gRPC."""

from functools import partial
from random import Random
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from drafter_svc.engine.engine import Engine as DrafterEngine
from drafter_svc.methods.model import ModelDrafter
from drafter_svc.settings import DrafterSettings
from draftwire import Request, RequestError
from draftwire.models.runner import ModelRunner
from draftwire.protocol.speculation import Hello
from draftwire.settings import ModelSettings
from tests.support.llamas import tolerance
from verifier_svc.api.prompts import encode_prompt
from verifier_svc.engine.engine import Engine
from verifier_svc.engine.sequence import Sequence, StepOutput
from verifier_svc.loop import EngineLoop
from verifier_svc.settings import VerifierSettings
from verifier_svc.speculation.connection import Dismissal, DrafterConnection
from verifier_svc.speculation.handshake import welcome_of

Answer = tuple[list[int], int]  # all of a sequence's tokens, and how many are its prompt


def generate(
    settings: ModelSettings, draft: DrafterSettings, requests: list[Request]
) -> list[Answer]:
    """Answers the requests in one batch."""
    target = ModelRunner(settings)
    verifier = VerifierSettings(settings, draft_timeout=3600)
    loop = EngineLoop(engine := Engine(target, verifier, Random(0)), verifier)
    drafter = ModelDrafter(ModelRunner(draft.model, draft=True), draft.limits)
    inbox: list[Any] = []
    hello = Hello("", drafter.max_context, len(requests), draft.limits.nodes, fixed_budget=True)
    connection = DrafterConnection("in process", hello, inbox.append, engine.scheduler)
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
        sequences.append(engine.new_sequence(prompt, request, steps.append))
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
